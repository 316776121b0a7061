"""The move that lets a speech encoder skip the silence that pads a clip to its window.

A setting is chosen on the float model, by real transcripts, before anything is quantized. Too
tight a setting fails suddenly, with a transcript that repeats without end, so one such clip turns
it down.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from narrowgauge.calibration.generative.workbench import FolderWorkbench
from narrowgauge.data.corpus import recording_of
from narrowgauge.data.passages import Passage
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.execution.generators import WorkerGenerator
from narrowgauge.generation.made_up_clips import HeardClip, first_ruined, made_up_clips
from narrowgauge.generation.passage_runner import Models
from narrowgauge.measure import divergence
from narrowgauge.measure.generation import ENCODER
from narrowgauge.measure.language import mean_kl
from narrowgauge.options.calibrate import CalibrateOptions
from narrowgauge.quantize.folder_plan import AudioTrim
from narrowgauge.search.candidates import Candidate, Candidates
from narrowgauge.search.moves import Move
from narrowgauge.search.recipes import Choice, Offer, Recipe

_MARGINS, _TAILS, _FLOORS = (1, 2, 4), (1, 2, 4), (8, 12, 16)
"""The seconds to try. With half of the least margin and tail, Whisper loses a tenth of the words,
and under the least floor it loops on short clips that are hard to understand.
"""
_STRIDE = 2
"""Whisper's convolutions make one position of this many frames."""
_NEXT_KEEPS = 1.15
"""After a failure, only a setting that keeps this much more of the failed clips is worth a try."""
_MOST_CLIPS, _CLIPS_FOR_KL = 32, 12


@dataclass
class TrimAudio(Move):
    """Holds the chosen setting. The search starts with it, and drops it if its finalists fail."""

    name = "trim-audio"

    workbench: FolderWorkbench
    setting: AudioTrim | None = None
    made_up: Sequence[HeardClip] = field(default_factory=list)
    obstacle: str = ""
    """Why there is no setting."""

    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> list[Offer]:
        return []

    def is_suspect(self, choice: Choice) -> bool:
        return True

    def applied_to(self, recipe: Recipe) -> Recipe:
        """Return the Recipe with the setting, if there is one."""
        return recipe.choosing([Choice(self.name, "window", True)] if self.setting else [])

    def of(self, recipe: Recipe) -> AudioTrim | None:
        """Return the setting, if the Recipe has it."""
        return self.setting if recipe.of(self.name) else None

    def choose(
        self, passages: Sequence[Passage], most_kl: float, is_late: Callable[[], bool]
    ) -> None:
        """Find the tightest setting that ruins no clip, and stays within this KL divergence."""
        workbench, features = self.workbench, self.workbench.model.features
        if not (features.length and features.most_seconds) or features.shape()[-1] is not None:
            self.obstacle = "Its encoder has no fixed window of frames."
            return
        own = [HeardClip(passage, recording_of(passage).seconds) for passage in passages]
        own = own[:_MOST_CLIPS]
        waveforms = [recording_of(clip.passage).waveform() for clip in own]
        self.made_up = made_up_clips(
            workbench.runner, waveforms, lambda: [workbench.replica], workbench.cache
        )
        clips = [*own, *self.made_up]
        settings = self._settings(max(clip.seconds for clip in self.made_up or own))
        settings.sort(key=lambda setting: self._kept(setting, own))
        self.obstacle = "No setting would save much on clips as long as these."
        settings = [s for s in settings if self._kept(s, own) * _NEXT_KEEPS < s.positions]
        with workbench.runner.progress.step("Trying shorter windows of audio"):
            some = [clip.passage for clip in own[:_CLIPS_FOR_KL]]
            sketches = workbench.runner.once(
                divergence.sketches, lambda: [workbench.replica], workbench.cache, some
            )
            sketched = list(zip(some, sketches, strict=True))
            while settings:
                try:
                    failed = self._failed_on(tried := settings[0], clips, own, sketched, most_kl)
                except ModelError as cause:
                    self.obstacle = str(cause)
                    return
                if not failed:
                    self.setting = tried
                    return
                self.obstacle = "Each setting ruined a transcript, or changed the outputs too much."
                least = _NEXT_KEEPS * self._kept(tried, failed)
                settings = [s for s in settings if self._kept(s, failed) >= least and not is_late()]

    @contextmanager
    def in_float(self, setting: AudioTrim) -> Iterator[Models]:
        """Yield what loads the float model with this setting. Only its encoder is written."""
        workbench, loaded = self.workbench, list[WorkerGenerator]()
        built, name = workbench.built({}, (), setting), workbench.model.source.layout.parts[ENCODER]

        def load() -> list[WorkerGenerator]:
            if not loaded:
                loaded.append(workbench.replica.with_encoder(built.written([name]) / name))
            return loaded

        try:
            yield load
        finally:
            for model in loaded:
                model.client.unload(model.sessions[ENCODER])
            built.discard()

    def in_words(self, setting: AudioTrim) -> str:
        """Describe a setting for the result."""
        margin, tail, floor, longest = (
            f"{count / self._per_second:.3g} s"
            for count in (setting.margin, setting.tail, setting.floor, setting.longest)
        )
        return (
            f"clips of up to {longest} encoded with {margin} more, at least {floor}, "
            f"and the window's last {tail}"
        )

    def _failed_on(
        self,
        setting: AudioTrim,
        clips: Sequence[HeardClip],
        own: Sequence[HeardClip],
        sketched: Sequence[tuple[Passage, divergence.Sketch]],
        most_kl: float,
    ) -> Sequence[HeardClip]:
        """Return the clips that turn the setting down: the samples together, or one of `clips`."""
        workbench, cache = self.workbench, self.workbench.cache.within(setting)
        with self.in_float(setting) as trimmed:
            divergences = workbench.runner.once(divergence.unheard, trimmed, cache, sketched)
            if mean_kl(divergences) > most_kl:
                return own
            ruined = first_ruined(workbench.runner, trimmed, cache, clips)
        return [ruined] if ruined else []

    def _settings(self, longest: float) -> list[AudioTrim]:
        """List every setting, for sounds of up to this many seconds."""
        per_second = self._per_second
        return [
            AudioTrim(
                positions=(self.workbench.model.features.length or 0) // _STRIDE,
                stride=_STRIDE,
                margin=round(margin * per_second),
                tail=round(tail * per_second),
                floor=round(floor * per_second),
                longest=math.ceil(longest * per_second) + 1,  # the last frame reaches past its end
            )
            for margin, tail, floor in product(_MARGINS, _TAILS, _FLOORS)
        ]

    def _kept(self, setting: AudioTrim, clips: Sequence[HeardClip]) -> float:
        """Return the mean number of positions that a setting keeps of these clips."""
        ends = np.array([clip.seconds for clip in clips]) * self._per_second
        kept = np.maximum(ends + setting.margin, setting.floor) + setting.tail
        kept[ends > setting.longest] = setting.positions
        return float(np.minimum(kept, setting.positions).mean())

    @property
    def _per_second(self) -> float:
        features = self.workbench.model.features
        return features.steps(features.rate) / _STRIDE


def allows_trimming(options: CalibrateOptions, is_speech: bool) -> bool:
    """Say whether --allow names the move, which is the only one for a folder.

    It saves no bytes, so `all` leaves it out where size is the objective.
    """
    names = options.allowed_names
    for name in sorted({*names} - {"all", *([TrimAudio.name] if is_speech else [])}):
        raise OptionError(
            f"Cannot allow {name!r} in this model. A generative model's folder takes only "
            f"{TrimAudio.name}, and only for speech. Leave it out, or give --allow all."
        )
    is_implied = "all" in names and options.objective == "latency"
    return is_speech and (is_implied or TrimAudio.name in names)
