"""Races faster-whisper's engine, whisper.cpp and llama.cpp. docs/benchmarks.md has the method.

Name speech models or language models, but not both: each ggml engine brings its own libggml.
"""

import argparse
import ctypes
import time
from functools import partial

import numpy as np

from benchmarks.generative import bare, ggml_files, tasks
from benchmarks.generative.contest import ALLOWED, FLOAT, MODELS, OURS, TIGHT, Contest, ratio
from benchmarks.peers.bare import ROUNDS

_THREADS = 2
_AUDIO_CONTEXTS = (512, 768, 1500)
_LLAMA_TYPES = ("Q4_0", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0")


class FasterWhisper:
    def __init__(self, repository, folder):
        import ctranslate2

        if not (path := folder / "model").exists():
            converter = ctranslate2.converters.TransformersConverter(repository)
            converter.convert(str(path), quantization="int8")
        self._model = ctranslate2.models.Whisper(
            str(path), compute_type="int8", intra_threads=_THREADS
        )
        self._storage = ctranslate2.StorageView.from_array

    def heard(self, clip):
        most = 2 * bare.LONGEST_TRANSCRIPT
        features = self._storage(clip.features)
        (result,) = self._model.generate(features, [bare.ENGLISH], beam_size=1, max_length=most)
        return result.sequences_ids[0]


class WhisperCpp:
    """Greedy, with no second tries. Its features are made once, since no other tool's are timed."""

    def __init__(self, repository, folder, kind, audio_context):
        import _pywhispercpp as engine

        if not (path := folder / f"{kind}.bin").exists():
            ggml_files.write_whisper(repository, path, kind)
        engine.whisper_log_set(lambda level, text: None)
        usual = engine.whisper_context_default_params()
        self._context = engine.whisper_init_from_file_with_params(str(path), usual)
        self._engine = engine
        greedy = engine.whisper_sampling_strategy.WHISPER_SAMPLING_GREEDY
        own = self._settings = engine.whisper_full_default_params(greedy)
        own.n_threads, own.audio_ctx, own.temperature_inc = _THREADS, audio_context, 0
        own.no_timestamps = own.single_segment = own.no_context = True
        own.print_progress = False

    def prepare(self, clip):
        self._engine.whisper_pcm_to_mel(self._context, clip.sound, len(clip.sound), _THREADS)

    def heard(self, clip, is_prepared=False):
        engine, context = self._engine, self._context
        engine.whisper_full(
            context, self._settings, clip.sound, 0 if is_prepared else len(clip.sound)
        )
        tokens = (
            engine.whisper_full_get_token_id(context, segment, position)
            for segment in range(engine.whisper_full_n_segments(context))
            for position in range(engine.whisper_full_n_tokens(context, segment))
        )
        return [token for token in tokens if token < bare.END_OF_TRANSCRIPT]

    def __del__(self):
        self._engine.whisper_free(self._context)


class LlamaCpp:
    """It gives logits for the prompt's last token alone, as its own programs do."""

    def __init__(self, repository, folder, kind):
        import llama_cpp as engine

        engine._logger.set_verbose(False)
        engine.llama_backend_init()
        if not (whole := folder / "F32.gguf").exists():
            ggml_files.write_llama(repository, whole)
        if not (path := folder / f"{kind}.gguf").exists():
            how = engine.llama_model_quantize_default_params()
            how.ftype = getattr(engine, f"LLAMA_FTYPE_MOSTLY_{kind}")
            engine.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(how))
        model = engine.llama_model_load_from_file(bytes(path), engine.llama_model_default_params())
        how = engine.llama_context_default_params()
        how.n_ctx, how.n_threads, how.n_threads_batch = 512, _THREADS, _THREADS
        self._engine, self._context = engine, engine.llama_init_from_model(model, how)
        self._model, self._batch = model, engine.llama_batch_init(512, 0, 1)
        self._vocabulary = engine.llama_vocab_n_tokens(engine.llama_model_get_vocab(model))

    def logits(self, tokens, seen=0, only_last=False):
        engine, batch = self._engine, self._batch
        if not seen:
            engine.llama_memory_clear(engine.llama_get_memory(self._context), True)
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at], batch.pos[at], batch.n_seq_id[at] = token, seen + at, 1
            batch.seq_id[at][0], batch.logits[at] = 0, not only_last or at == len(tokens) - 1
        engine.llama_decode(self._context, batch)
        shape = 1 if only_last else len(tokens), self._vocabulary
        return np.ctypeslib.as_array(engine.llama_get_logits(self._context), shape)

    def greedy(self, tokens):
        seen = 0
        while True:
            best = int(self.logits(tokens, seen, only_last=True)[-1].argmax())
            seen, tokens = seen + len(tokens), [best]
            yield best

    timed = bare.Model.timed

    def __del__(self):
        self._engine.llama_free(self._context)
        self._engine.llama_model_free(self._model)


def engines_for(contest):
    """Return what loads each of the engines' settings, by the engine and then by the setting."""
    repository, folder = MODELS[contest.name][0], contest.place("engines")
    if isinstance(contest.task, tasks.Text):
        return {"llama.cpp": {k: partial(LlamaCpp, repository, folder, k) for k in _LLAMA_TYPES}}
    return {
        "faster-whisper": {"int8": partial(FasterWhisper, repository, folder)},
        "whisper.cpp": {
            f"{kind}, audio_ctx {count}": partial(WhisperCpp, repository, folder, kind, count)
            for kind in ("Q4_0", "Q8_0")
            for count in _AUDIO_CONTEXTS
        },
    }


def _seconds_to_hear(model, clips):
    total = 0
    for clip in clips:
        hear = model.heard
        if isinstance(model, WhisperCpp):
            model.prepare(clip)
            hear = partial(hear, is_prepared=True)
        started = time.perf_counter()
        hear(clip)
        total += time.perf_counter() - started
    return total / len(clips)


def _rounds(loaders, seconds_of):
    """Time each in turn, freshly loaded and after a run to warm it up."""
    rounds, random = {tool: [] for tool in loaders}, np.random.default_rng(0)
    for tool in (tool for _ in range(ROUNDS) for tool in random.permutation(list(loaders))):
        rounds[tool].append(seconds_of(loaders[tool]()))
    return {tool: np.array(times) for tool, times in rounds.items()}


def race(contest, ours, timed_clips):
    """Print each tool's loss, and its speed if it holds."""
    task, entries = contest.task, {tool: contest.entry(tool) for tool in (FLOAT, *ours)}
    loaders = {tool: partial(bare.Model, entries[tool]["model"]) for tool in entries}
    for engine, settings in engines_for(contest).items():
        held = set()
        for setting, load in settings.items():
            if (kind := setting.partition(",")[0]) not in held:  # a longer context is only slower
                tool = f"{engine} {setting}"
                entry = entries[tool] = contest.scored(tool, load)
                if contest.holds(entry):
                    loaders[tool] = load
                    held.add(kind)

    def seconds_of(model, clips=None):
        if isinstance(task, tasks.Text):
            model.timed(task.request[0], 4)
            return sum(model.timed(*task.request))
        model.heard(min(task.clips, key=lambda clip: len(clip.sound)))
        return _seconds_to_hear(model, clips or task.clips[:timed_clips])

    times = _rounds(loaders, seconds_of)
    print(f"\n### {contest.name}, {contest.runtime}\n")
    print(f"| tool | rise | ms | {' | '.join(f'{tool} ÷ it' for tool in ours)} |")
    print("| --- " * (3 + len(ours)) + "|")
    for tool, entry in entries.items():
        cells = [tool, f"{entry['rise']:.2f} ± {entry['error']:.2f}"]
        if tool in times:
            cells.append(f"{1000 * np.median(times[tool]):.0f}")
            cells += [ratio(times[tool], times[own]) for own in ours]
        print(f"| {' | '.join(cells)} |")
    if {OURS, ALLOWED} <= set(ours):
        pair = {tool: loaders[tool] for tool in ours}
        times = _rounds(pair, partial(seconds_of, clips=[task.full_window] * 3))
        print(
            f"\nOn 30 s of speech, with the move ÷ without: {ratio(times[OURS], times[ALLOWED])}."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=list(MODELS))
    parser.add_argument("--runtime", default="onnxruntime")
    parser.add_argument("--only-one", action="store_true", help="calibrate with one setting")
    parser.add_argument("--timed-clips", type=int, help="time on so many of the scored clips")
    chosen = parser.parse_args()
    for name in chosen.models:
        own = Contest(name, chosen.runtime)
        tools = [OURS, TIGHT] if isinstance(own.task, tasks.Text) else [ALLOWED, OURS]
        race(own, tools[: 1 if chosen.only_one else None], chosen.timed_clips)
