"""Builds the keys of saved work from all that it depends on."""

from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec

from narrowgauge.data.dataset import Dataset, hash_arrays
from narrowgauge.execution.machine import Machine
from narrowgauge.execution.run_folder import Cache, RunFolder, key_of, own_code
from narrowgauge.files import sha256_of
from narrowgauge.measure.gate import TensorGate
from narrowgauge.measure.metric import Preview
from narrowgauge.measure.paired import LARGEST_KEPT, ScoreCaches
from narrowgauge.runtimes.contract import LoadOptions, Runtime


def model_cache(folder: RunFolder, model: object, setting: object) -> Cache:
    """Return the cache for all that this code learns about a model in one setting."""
    # Hashing our code takes time, which a run without a folder can spare.
    code = folder.path and (own_code(), version("numpy"))
    return folder.cache(code, model, setting)


def setting_of(machine: Machine, runtime: Runtime, options: LoadOptions) -> tuple[object, ...]:
    """Return everything but the model that results and times depend on."""
    libraries = [sha256_of(path) for path in (*options.extensions, *options.gpu_extensions)]
    own = runtime.name, runtime.version, options.device, libraries
    other_scorer = micro_version() if runtime.name == "litert" else None
    return own, machine.identity(options.threads), other_scorer


def micro_version() -> str | None:
    """Return TFLite Micro's version, which scores a microcontroller's candidates if present."""
    return version("tflite-micro") if find_spec("tflite_micro") else None


def statistics_cache(cache: Cache, samples: Dataset, indices: Sequence[int]) -> Cache:
    """Return the cache for the statistics of these samples, as they reach the model."""
    if cache.key is None:
        return cache
    return cache.within(_as_prepared(samples, indices))


def score_caches(
    cache: Cache,
    samples: Dataset,
    indices: Sequence[int],
    gate: TensorGate,
    preview: Preview,
    batch: int,
) -> ScoreCaches:
    """Return where to save these samples' records or, if the user's code makes those, the outputs.

    Thresholds change no score, so are no part of the key.
    """
    nowhere = Cache(cache.folder, None)
    if cache.key is None:
        return ScoreCaches(nowhere, nowhere)
    cache = cache.within(_as_prepared(samples, indices), batch)
    previewed = [(sample.inputs, sample.details.get("geometry")) for sample, _ in preview]
    if gate.key is not None:
        records = cache.within(samples.digest(indices), gate.key, previewed)
        if records.key is not None:
            return ScoreCaches(records, nowhere)
    outputs = [by_name.values() for _, by_name in preview]
    are_small = all(sum(value.nbytes for value in output) <= LARGEST_KEPT for output in outputs)
    return ScoreCaches(nowhere, cache.within("outputs") if are_small else nowhere)


def _as_prepared(samples: Dataset, indices: Sequence[int]) -> list[str | None]:
    """Hash what the model really gets, since the user's preprocessing can depend on anything."""
    return [
        key_of(
            hash_arrays(sample.inputs),
            sample.second and hash_arrays(sample.second.inputs),
            sample.details.get("geometry"),
            sample.stream and (sample.stream.state, list(map(hash_arrays, sample.stream.steps))),
        )
        for sample in samples.read(indices)
    ]
