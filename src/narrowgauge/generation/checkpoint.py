"""A generative model's folder: how it is loaded, how its samples are read, and its metrics."""

import logging
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.data import audio
from narrowgauge.data.audio_features import AudioFeatures
from narrowgauge.data.audio_spec import chosen_features
from narrowgauge.data.chat import ChatTokenizer
from narrowgauge.data.companions import locate_tokenizer
from narrowgauge.data.corpus import Corpus, clip_corpus, recording_of
from narrowgauge.data.decoding import DETECTED, Decoding
from narrowgauge.data.generation_config import read_decoding
from narrowgauge.data.passages import Passage
from narrowgauge.data.text_corpus import TextReader
from narrowgauge.data.text_records import field_name
from narrowgauge.data.tokenizer import load_tokenizer
from narrowgauge.errors import DataError, ModelError, OptionError
from narrowgauge.execution.client import Client
from narrowgauge.execution.generators import WorkerGenerator
from narrowgauge.files import locate
from narrowgauge.formats.folder_source import FolderSource
from narrowgauge.measure import language
from narrowgauge.measure.generation import ENCODER, TimedRequest, batch_of, source_of
from narrowgauge.measure.language import LanguageGate
from narrowgauge.measure.metric import Metric
from narrowgauge.measure.transcripts import lacks_spaces
from narrowgauge.options.base import flag_of
from narrowgauge.options.groups import ModelOptions
from narrowgauge.options.metrics import requested
from narrowgauge.options.parsing import positive
from narrowgauge.options.samples import holds_arrays
from narrowgauge.options.target import Target
from narrowgauge.scratch import scratch_folder
from narrowgauge.terminal import some

WINDOW, _TIMED_TOKENS, _TIMED_TRANSCRIPT = 256, 128, 32


@dataclass
class Checkpoint:
    """A generative model's folder, with its configs, its tokenizer and the user's options."""

    name: str
    source: FolderSource
    options: ModelOptions
    target: Target

    def __post_init__(self) -> None:
        layout, root = self.source.layout, self.source.root
        self.decoding: Decoding = read_decoding(root, ENCODER in layout.parts)
        ports = self.source.parts[layout.parts[ENCODER]].port_names if self.decoding.start else ()
        self.is_speech = "input_features" in ports or "input_values" in ports
        if ports and not self.is_speech and "input_ids" not in ports:
            raise ModelError(
                f"The encoder in {self.name} takes neither text nor audio, so its folder is not "
                "supported. Name one of its files, and give that file's inputs as --data."
            )
        unsuited = ("max_length", "text_column", "prompt_length")
        given = self.options.given()
        for key in unsuited if self.is_speech else ("labels", "label_column", "preprocess"):
            if key in given:
                kind = "speech" if self.is_speech else "text"
                raise OptionError(f"Leave out {flag_of(key)}: this model reads {kind}.")

    def load(
        self,
        client: Client,
        folder: Path | None = None,
        route: Mapping[str, str] | None = None,
        trusted: bool = False,
        default_precision: bool = False,
    ) -> WorkerGenerator:
        """Load this model in the client's worker, or else the copy of it in `folder`."""
        place, files = folder or self.source.root, route or self.source.layout.routes[0]
        is_narrower = default_precision and self.target.has_narrower_default
        options = replace(self.target.load_options, default_precision=is_narrower)
        if self.target.machine.address and not client.is_remote:
            options = options.on_the_cpu()
        return WorkerGenerator(client, place, files, options, self.decoding, trusted)

    @cached_property
    def tokenizer(self) -> ChatTokenizer:
        given, root = self.options.tokenizer, self.source.root
        place = locate_tokenizer(None, given) if given else None
        return ChatTokenizer(load_tokenizer(place or root, root))

    @cached_property
    def features(self) -> AudioFeatures:
        return chosen_features(self.options.preprocess, self.source.root / "config.json")[0]

    @property
    def conventions(self) -> tuple[object, ...]:
        """Return everything but the weights that turns a sample into a reply."""
        return self.decoding, self.tokenizer.conventions, self.is_speech and self.features

    def read(self, data: Any) -> Corpus:
        """Read the data as passages, with a warning of whatever had to be skipped."""
        if isinstance(data, str | os.PathLike):
            is_folder = Path(data).expanduser().is_dir()
            data = Path(data).expanduser() if is_folder else locate(data, "data", DataError)
        if self.is_speech != (isinstance(data, Path) and audio.is_audio(data)) or holds_arrays(
            data
        ):
            wanted = "WAV or FLAC files" if self.is_speech else "running text, prompts or chats"
            raise DataError(f"The model in {self.name} takes {wanted}. Give those with --data.")
        corpus = self._clips(data) if self.is_speech else self._texts(data)
        skipped = some((f"{sample.name} ({sample.reason})" for sample in corpus.skipped), 3)
        if not corpus.passages or len(corpus.skipped) > len(corpus.passages):
            amount = "too few samples" if corpus.passages else "no sample"
            raise DataError(f"The data holds {amount} to use: {skipped or 'it is empty'}.")
        if skipped:
            logging.getLogger(__name__).warning("Skipped %d: %s.", len(corpus.skipped), skipped)
        texts = (
            passage.source if isinstance(passage.source, tuple) else ()
            for passage in corpus.passages
        )
        own = ((*passage.prompt, *(passage.reply or ())) for passage in corpus.passages)
        if max(map(max, filter(None, chain(texts, own)))) >= (self.decoding.vocabulary or math.inf):
            raise DataError("The tokenizer has tokens that the model lacks. Use the model's own.")
        return corpus

    def _clips(self, data: Path) -> Corpus:
        if not isinstance(labels := self.options.labels, str | os.PathLike | None):
            raise OptionError("Give a speech model's transcripts as a file, in `labels`.")
        clips = audio.list_clips(data, self._scratch_folder, labels, self.options.label_column)
        return clip_corpus(clips, self.features, self.decoding)

    def _scratch_folder(self) -> Path:
        """Make a folder for unpacked clips, which lasts as long as this object."""
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        return stack.enter_context(scratch_folder())

    def _texts(self, data: Any) -> Corpus:
        window = self._length("max_length", WINDOW, self.decoding.positions)
        named = self.options.text_column
        column = field_name(str(named)) if named else None
        return TextReader(self.tokenizer, self.decoding, window, column).read(data)

    def _length(self, key: str, usual: int, room: int) -> int:
        """Return a length option, or its usual value, after checking that the model has room for
        it.
        """
        if (given := getattr(self.options, key)) is None:
            return min(usual, room)
        if (length := positive(given, flag := flag_of(key))) > room:
            most = self.decoding.positions
            cause = (
                f"over {most:,} tokens in all, the model's logits or attention exceed 2 GiB"
                if self.decoding.is_limited_by_memory
                else f"the model has {most:,} positions in all"
            )
            raise OptionError(f"{flag} is {length:,}, but {cause}. Give at most {room:,}.")
        return length

    def gate(
        self, passages: Sequence[Passage], labelled: bool, threshold: float | None
    ) -> LanguageGate:
        """Build the Gate: the metrics that were asked for or the usual one, and others to show."""
        main = self._error_rates(passages)[0] if self.is_speech else "perplexity"
        usual = main, *language.BESIDE_THE_MAIN_METRIC
        asked = requested(self.options.metric or ())
        metrics, limits = [], []
        for name, own in asked or [(usual[0], None)]:
            metrics.append(language.language_metric(str(name), self.is_speech, labelled))
            limits.append(metrics[-1].limit(threshold) if own is None else own)
        for name in (
            usual_name for usual_name in usual if usual_name not in [m.name for m in metrics]
        ):
            metrics.append(language.language_metric(name, self.is_speech, labelled))
            metrics[-1].is_further = True
            is_guard = name == "kl" and not asked
            limits.append(language.KL_ALLOWANCE * limits[0] if is_guard else math.inf)
        return self._gate_with(metrics, limits)

    def _error_rates(self, passages: Sequence[Passage]) -> tuple[str, str]:
        """Name the error rates, with the one that suits the speech's script first."""
        decode = self.tokenizer.decode
        texts = (passage.transcript or decode(passage.reply or ()) for passage in passages)
        return ("cer", "wer") if lacks_spaces(texts) else ("wer", "cer")

    @property
    def has_own_thresholds(self) -> bool:
        return any(own is not None for _, own in requested(self.options.metric or ()))

    def scored_metrics(self, corpus: Corpus) -> LanguageGate:
        """Build a Gate of the metrics that one model has by itself, without a reference."""
        able = self._error_rates(corpus.passages) if self.is_speech else ("perplexity",)
        names = [str(name) for name, _ in requested(self.options.metric or ())] or able
        metrics = [language.language_metric(name, self.is_speech, True) for name in names]
        for name in {metric.name for metric in metrics} - {*able, "perplexity"}:
            raise OptionError(
                f"{name} is measured against the float model. Use `narrowgauge compare`."
            )
        if not (corpus.labelled or all(passage.reply for passage in corpus.passages)):
            truth = "transcripts" if self.is_speech else "replies"
            raise DataError(
                f"Not all of the samples have {truth} to score against. Add them, or measure the "
                "model against its float original with `narrowgauge compare`."
            )
        return self._gate_with(metrics, [math.inf] * len(metrics))

    def _gate_with(self, metrics: Sequence[Metric], limits: Sequence[float]) -> LanguageGate:
        pairs = zip(metrics, limits, strict=True)
        limited = [metric.renamed(metric.name, limit) for metric, limit in pairs]
        return LanguageGate(limited, self.tokenizer.decode)

    def timed_request(
        self, passages: Sequence[Passage] = (), like: Sequence[Passage] = ()
    ) -> TimedRequest:
        """Make a request from the passages, or else from arbitrary tokens or from silence.

        Unless the user gave lengths, it has the mean ones of any prompts and replies in `like`.
        """
        decoding, start = self.decoding, self.decoding.start
        start = tuple(decoding.languages[0] if token == DETECTED else token for token in start)
        if self.is_speech:
            lengths = [len(passage.reply) for passage in passages if passage.reply] or [
                _TIMED_TRANSCRIPT
            ]
            room, silence = decoding.positions - len(start), np.zeros(5 * self.features.rate, "f")
            clips = sorted(like or passages, key=lambda passage: recording_of(passage).seconds)
            sound = source_of(clips[len(clips) // 2]) if clips else self.features(silence)[None]
            return TimedRequest(
                sound, start, self._length("reply_length", round(np.mean(lengths)), room)
            )
        texts = (
            passage.source if isinstance(passage.source, tuple) else passage.tokens
            for passage in passages
        )
        known = list(islice(chain.from_iterable(texts), 2**16))
        exchanges = [passage for passage in like if not passage.is_window]
        prompts = [len(p.source if isinstance(p.source, tuple) else p.prompt) for p in exchanges]
        replies = [len(passage.reply) for passage in exchanges if passage.reply]
        usual = round(np.mean(prompts)) if prompts else min(_TIMED_TOKENS, decoding.positions // 2)
        count = self._length("prompt_length", usual, decoding.positions - 1)
        prompt = tuple(islice(cycle(known or range(min(decoding.vocabulary or 2, 1000))), count))
        room = decoding.positions - (len(start) or count)
        reply = self._length("reply_length", round(np.mean(replies or [_TIMED_TOKENS])), room)
        return (
            TimedRequest(batch_of(prompt), start, reply)
            if start
            else TimedRequest(None, prompt, reply)
        )
