"""Runs a generative model: its KV cache, masks and positions, a greedy reply, and its timing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

from narrowgauge.data.decoding import DETECTED, Decoding
from narrowgauge.data.passages import Passage
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array, Port
from narrowgauge.measure.inference import Outputs, Runnable, resumed
from narrowgauge.measure.timing import Clock, TimingMethod, Timings, time_interleaved

ENCODER, DECODER, WITH_PAST = "encoder", "decoder", "with-past"
TAP, OFFSET = "narrowgauge_tap_", "narrowgauge_offset_"
"""The extra ports of a probed model have names that begin with these."""

_PAST, _PRESENT = "past_key_values", "present"
_SIGNALS = ("input_features", "input_values")


class Generator:
    """Generates for one sequence or one batch at a time: `start` it, and then `step` on."""

    def __init__(self, sessions: Mapping[str, Runnable], decoding: Decoding) -> None:
        self.sessions, self.decoding = sessions, decoding
        self.taps: Outputs = {}
        self.offsets: Outputs = {}
        self.fed: Outputs = {}
        """The inputs of the last run."""
        self._later = sessions.get(WITH_PAST, sessions[DECODER])
        names = [port.name for port in self._later.inputs]
        self._has_kv_cache = "beam_idx" in names or any(name.startswith(_PAST) for name in names)
        self._known: Outputs = {}

    def encode(self, source: Array | None, mask: Array | None = None) -> Outputs:
        """Return what the decoder needs of a batch of tokens or features. Padding has mask 0."""
        if source is None:
            return {}
        if mask is None:
            mask = np.ones((len(source), source.shape[-1]), np.int64)
        names = _SIGNALS if source.dtype.kind == "f" else ("input_ids",)
        known = {**dict.fromkeys(names, source), "attention_mask": mask}
        outputs = self._run(self.sessions[ENCODER], known, goes_on=False)
        states = outputs.get("last_hidden_state", next(iter(outputs.values())))
        if mask.shape != states.shape[:2]:  # a speech encoder has fewer positions than its input
            mask = np.ones(states.shape[:2], np.int64)
        return {"encoder_hidden_states": states, "encoder_attention_mask": mask.copy()}

    def start(self, tokens: Array, context: Outputs, mask: Array | None = None) -> Array:
        """Return the logits after each of (batch, tokens).

        The mask is 0 for padding on the left.
        """
        self._known = {**context, "beam_idx": np.arange(len(tokens))}
        self._tokens, self._mask = tokens, np.ones_like(tokens) if mask is None else mask
        return self._decode(self.sessions[DECODER], tokens.shape[1], goes_on=False)

    def step(self, tokens: Array) -> Array:
        """Feed one more token to each sequence, and return the logits."""
        self._tokens = np.concatenate([self._tokens, tokens.reshape(-1, 1)], axis=1)
        self._mask = np.concatenate([self._mask, np.ones((len(self._mask), 1), np.int64)], axis=1)
        count = 1 if self._has_kv_cache else self._tokens.shape[1]
        return self._decode(self._later, count, self._has_kv_cache)[:, -1]

    def logits(self, passage: Passage, context: Outputs | None = None) -> Array:
        """Return the logits for each token of the reply, from one pass."""
        context = self.encode(source_of(passage)) if context is None else context
        return self.start(batch_of(passage.tokens), context)[0, len(passage.prompt) - 1 :]

    def answered(self, passage: Passage, most: int) -> tuple[list[int], list[int]]:
        """Return the prompt with its language settled, and a greedy reply with its end token."""
        context, prompt = self.encode(source_of(passage)), list(passage.prompt)
        if DETECTED in prompt:
            position, languages = prompt.index(DETECTED), list(self.decoding.languages)
            scores = self.start(batch_of(prompt[:position]), context)[0, -1, languages]
            prompt[position] = languages[scores.argmax()]
        reply = []
        for token in islice(
            self.greedy(prompt, context), min(most, self.decoding.positions - len(prompt))
        ):
            reply.append(token)
            if token in self.decoding.ends:
                break
        return prompt, reply

    def greedy(self, prompt: Sequence[int], context: Outputs) -> Iterator[int]:
        """Yield greedy tokens until the caller stops."""
        scores = self.start(batch_of(prompt), context)[0, -1].copy()
        suppressed, first = (
            np.array([token_id for token_id in tokens if 0 <= token_id < len(scores)], np.intp)
            for tokens in (self.decoding.suppressed, self.decoding.suppressed_first)
        )
        scores[first] = -np.inf
        while True:
            scores[suppressed] = -np.inf
            yield int(token := scores.argmax())
            scores = self.step(np.array([token], np.int64))[0]

    def _decode(self, session: Runnable, count: int, goes_on: bool) -> Array:
        """Run the decoder on the last `count` tokens, and keep its KV cache."""
        positions = np.maximum(self._mask.cumsum(axis=1) - 1, 0)
        tokens = np.ascontiguousarray(self._tokens[:, -count:])
        self._known.update(
            input_ids=tokens,
            decoder_input_ids=tokens,
            attention_mask=self._mask,
            decoder_attention_mask=self._mask,
            position_ids=np.ascontiguousarray(positions[:, -count:]),
            cache_position=np.arange(self._mask.shape[1])[-count:],
            token_type_ids=np.zeros_like(tokens),
            use_cache_branch=np.array([goes_on]),
            num_logits_to_keep=np.array(0),
        )
        outputs = self._run(session, self._known, goes_on)
        for name, value in outputs.items():
            # After the first step, a merged decoder gives the encoder's part of the KV cache empty.
            if name.startswith(_PRESENT) and not (goes_on and ".encoder." in name):
                self._known[_PAST + name.removeprefix(_PRESENT)] = value
        return outputs["logits"]

    def _run(self, session: Runnable, known: Outputs, goes_on: bool) -> Outputs:
        inputs = {
            port.name: known[port.name].astype(port.dtype, copy=False)
            if port.name in known
            else self._filler(port)
            for port in session.inputs
        }
        self.fed = inputs
        outputs = (resumed(session) if goes_on else session.run)(inputs)
        if not goes_on:
            self.taps |= {name: output for name, output in outputs.items() if name.startswith(TAP)}
        return outputs

    def _filler(self, port: Port) -> Array:
        """Return a value for a port that the data does not fill: a zero offset or an empty KV
        cache.
        """
        if port.name.startswith(OFFSET) and port.shape:
            return self.offsets.get(
                port.name, np.zeros([size or 1 for size in port.shape], port.dtype)
            )
        if port.name.startswith(_PAST) and port.shape:
            sizes = [size or 0 for size in port.shape[1:]]
            if len(sizes) == 3:  # heads, positions, and the width of a head
                sizes[2] = sizes[2] or self.decoding.head_size
            return np.zeros((len(self._tokens), *sizes), port.dtype)
        raise ModelError(
            f"The model's input {port.name!r} cannot be filled in from this data. A folder must "
            "hold a model that writes text from text or from audio, as Optimum exports it."
        )


def batch_of(tokens: Sequence[int]) -> Array:
    """Make a batch of one sequence."""
    return np.array([tokens], np.int64)


def source_of(passage: Passage) -> Array | None:
    """Return the encoder's input, as a batch of one."""
    if isinstance(passage.source, tuple):
        return batch_of(passage.source)
    return None if passage.source is None else passage.source.read()[None]


class TimedRequest(NamedTuple):
    """The request that generative models are timed on."""

    source: Array | None
    prompt: tuple[int, ...]
    reply_length: int
    """It is always this long, whatever the model says, so that all models do the same work."""

    @property
    def prompt_length(self) -> int:
        """Return the prompt's tokens, whether the encoder reads them or the decoder."""
        is_text = self.source is not None and self.source.dtype.kind != "f"
        return self.source.shape[1] if self.source is not None and is_text else len(self.prompt)


class Phases(NamedTuple):
    """The median milliseconds of each phase of a request."""

    encoder: float
    prompt: float
    token: float
    """The time for each token after the first."""

    @property
    def first_token(self) -> float:
        return self.encoder + self.prompt

    @property
    def tokens_per_second(self) -> float | None:
        """Return the rate of decoding, or None for a reply of one token."""
        return 1000 / self.token if self.token else None


def answer_timed(
    generator: Generator, request: TimedRequest, clock: Clock = perf_counter
) -> Phases:
    """Answer one whole request, and return the time that each phase took."""
    started = clock()
    context = generator.encode(request.source)
    encoded, tokens = clock(), generator.greedy(request.prompt, context)
    next(tokens)
    first = clock()
    later = sum(1 for _ in islice(tokens, request.reply_length - 1))
    per_token = (clock() - first) / later if later else 0
    return Phases(1000 * (encoded - started), 1000 * (first - encoded), 1000 * per_token)


def time_requests(
    generators: Sequence[Generator],
    names: Sequence[str],
    requests: Sequence[TimedRequest],
    method: TimingMethod,
) -> Timings:
    """Time whole requests in turns. Each Timing holds its `Phases` too."""
    phases: dict[str, list[Phases]] = {name: [] for name in names}

    def run(name: str, generator: Generator, request: TimedRequest) -> None:
        phases[name].append(answer_timed(generator, request, method.clock))

    runners = {row[0]: partial(run, *row) for row in zip(names, generators, requests)}
    timings = time_interleaved(runners, method._replace(exhaust=True))
    for name, runs in phases.items():
        medians = tuple(map(median, zip(*(runs[1:] or runs))))  # the first is cold
        timings[name] = replace(timings[name], phases=medians)
    return timings
