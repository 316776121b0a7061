"""Clips of the lengths and kinds that the samples may lack, and the check of their transcripts."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from narrowgauge.data.passages import Passage, ReadRecording
from narrowgauge.execution.run_folder import Cache
from narrowgauge.generation.passage_runner import Models, PassageRunner
from narrowgauge.graph.tensor import Array
from narrowgauge.measure import divergence
from narrowgauge.measure.language import plain_words

_SECONDS = (0.5, 1, 2, 3, 4.5, 6, 8, 11, 14, 18, 24)
_QUIET, _NOISY, _HISS = 0.01, 0.3, 0.001
"""The amplitudes: of quiet speech and of added noise, beside the clip's, and of noise alone."""
_FEW_CHARACTERS, _FEW_OF_THE_CHARACTERS = 24, 0.2
"""A cut word or a guess at noise changes a few characters. A loop or a lost ending changes more."""
_SEVERAL_WORDS = 3
_WITHOUT_WORDS = _SILENCE, _NOISE = "silence", "noise alone"


class HeardClip(NamedTuple):
    """A clip whose reply is the float model's transcript."""

    passage: Passage
    seconds: float


def made_up_clips(
    runner: PassageRunner, waveforms: Sequence[Array], reference: Models, cache: Cache
) -> list[HeardClip]:
    """Make clips from these, but for any on which the float model itself never stops."""
    features, decoding = runner.model.features, runner.model.decoding
    sounds = {
        name: sound
        for name, sound in _variations(waveforms, features.rate)
        if len(sound) / features.rate <= (features.most_seconds or 0)
    }
    passages = [
        Passage(name, decoding.start, None, ReadRecording(features(sound.astype(np.float32))))
        for name, sound in sounds.items()
    ]
    return [
        HeardClip(passage, len(sounds[passage.name]) / features.rate)
        for passage in runner.with_replies(passages, reference, cache)
        if passage.reply and passage.reply[-1] in decoding.ends
    ]


def _variations(waveforms: Sequence[Array], rate: int) -> Iterator[tuple[str, Array]]:
    """Cut and join the clips to many lengths, and make quiet, noisy and silent ones."""
    clips, random = cycle(waveforms), np.random.default_rng(0)
    for seconds in _SECONDS:
        joined = next(clips)
        while len(joined) < seconds * rate:
            joined = np.concatenate([joined, next(clips)])
        yield f"a clip of {seconds:g} s", joined[: round(seconds * rate)]
    yield "a quiet clip", _QUIET * next(clips)
    clean = next(clips)
    yield "a noisy clip", clean + _NOISY * clean.std() * random.normal(size=len(clean))
    yield _SILENCE, np.zeros(3 * rate)
    yield _NOISE, _HISS * random.normal(size=3 * rate)


def first_ruined(
    runner: PassageRunner, model: Models, cache: Cache, clips: Sequence[HeardClip]
) -> HeardClip | None:
    """Return the first clip whose transcript strays far from the float model's, if any does."""
    for clip in clips:
        reply = clip.passage.reply or ()
        most = min(2 * len(reply) + _FEW_CHARACTERS, divergence.LONGEST_TRANSCRIPT)
        ((_, heard),) = runner.once(divergence.replies, model, cache, [clip.passage], most)
        expected, actual = (
            plain_words(runner.model.tokenizer.decode(tokens)) for tokens in (reply, heard)
        )
        never_stops = len(heard) == most > len(reply)
        if never_stops or _strays(clip, expected, actual):
            return clip
    return None


def _strays(clip: HeardClip, expected: str, actual: str) -> bool:
    """Say whether a transcript differs in many characters, or lacks half of what was said."""
    # Where less than a word is said, whatever the float model hears is a guess.
    has_words = clip.seconds >= 1 and clip.passage.name not in _WITHOUT_WORDS
    if has_words and len(expected.split()) >= _SEVERAL_WORDS and 2 * len(actual) < len(expected):
        return True
    allowed = _FEW_CHARACTERS + _FEW_OF_THE_CHARACTERS * len(expected)
    return Levenshtein.distance(expected, actual) > allowed
