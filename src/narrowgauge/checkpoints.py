"""Tells a model from a PyTorch checkpoint, and gives the command that exports a checkpoint."""

import json
import re
import shlex
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

MODEL_SUFFIXES = (".onnx", ".tflite", ".circle", ".xml")
UNKNOWN_TASK = "TASK"
"""Stands in a command for a task that the user must fill in."""

_PRETRAINED = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")
_IN_SUBFOLDERS = {"onnx": "onnx/model.onnx", "openvino": "openvino/openvino_model.xml"}
"""Where sentence-transformers and transformers.js keep a model, by its format."""
_PICKLE_HEAD = 2**20
# Optimum asks the Hub for a model's task, so a folder needs it told: by its class's name.
# Without `-with-past`, a model that generates gets no KV cache.
_TASKS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMultipleChoice": "multiple-choice",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
    "MTModel": "text2text-generation-with-past",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "ForCTC": "automatic-speech-recognition",
    "ForAudioClassification": "audio-classification",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForDepthEstimation": "depth-estimation",
    "Model": "feature-extraction",
}


def is_model(name: str, others: Collection[str]) -> bool:
    """Say whether the name is that of a model that can be read. An IR needs its .bin."""
    stem, dot, suffix = name.rpartition(".")
    return dot + suffix.lower() in MODEL_SUFFIXES and (suffix != "xml" or f"{stem}.bin" in others)


def is_checkpoint(name: str) -> bool:
    """Say whether the name is that of a PyTorch checkpoint."""
    suffix = PurePath(name).suffix.lower()
    return suffix in (".pt", ".pth", ".pt2", ".safetensors") or is_pretrained(name)


def is_pretrained(name: str) -> bool:
    """Say whether `save_pretrained` gives weights this name."""
    return bool(_PRETRAINED.fullmatch(PurePath(name).name))


def names_a_file(name: str) -> bool:
    """Say whether the name ends as that of a model or of a checkpoint does."""
    return PurePath(name).suffix.lower() in MODEL_SUFFIXES or is_checkpoint(name)


def needs_export(names: Collection[str]) -> bool:
    """Say whether a folder with these files is from `save_pretrained`, with no readable model."""
    return any(map(is_pretrained, names)) and not any(is_model(name, names) for name in names)


def is_ultralytics(file: Path) -> bool:
    """Say whether a file is a checkpoint of Ultralytics. Nothing in it is unpickled."""
    return is_checkpoint(file.name) and b"ultralytics.nn" in _contents(file)[1]


def export_steps(checkpoint: Path) -> str:
    """Say how to get an ONNX file from this checkpoint. Nothing in it is unpickled."""
    if is_pretrained(checkpoint.name) and (steps := optimum_steps(checkpoint.parent)):
        return steps
    members, pickle = _contents(checkpoint)
    file, exported = repr(str(checkpoint)), repr(f"{checkpoint.stem}.onnx")
    if is_ultralytics(checkpoint):
        command = f"yolo export {shlex.quote(f'model={checkpoint}')} format=onnx"
        return _listed("Export it to ONNX with:", "pip install ultralytics", command)
    if "archive_format" in members:
        export = f"torch.onnx.export(torch.export.load({file}), f={exported})"
        return _listed("Export it to ONNX in Python:", "import torch", export)
    fill_in, options = "the shape of its input", ""
    if "constants.pkl" in members:
        load, options = [f'model = torch.jit.load({file}, "cpu")'], ", dynamo=False"
    elif b"_forward_hooks" in pickle:
        load = [f'model = torch.load({file}, "cpu", weights_only=False)  # runs the file\'s code']
    else:
        fill_in = f"the model's class (the file has only weights) and {fill_in}"
        load = ["model = YourModel()", f'model.load_state_dict(torch.load({file}, "cpu"))']
        if checkpoint.suffix.lower() == ".safetensors":
            load = ["import safetensors.torch", load[0]]
            load.append(f"safetensors.torch.load_model(model, {file})")
    return _listed(
        f"Export it to ONNX in Python, with {fill_in}:",
        "import torch  # pip install torch onnxscript",
        *load,
        f"torch.onnx.export(model.eval(), (torch.zeros(1, 3, 224, 224),), {exported}{options})",
        "# or, in place of the last line: narrowgauge.calibrate(model, data)",
    )


def only_model(folder: Path, runtime: str | None = None) -> str | None:
    """Name the model in a library's folder. Of two formats, take the runtime's own."""
    names = [path.name for path in folder.glob("*")]
    models = [name for name in names if is_model(name, names) and "tokenizer" not in name]
    settings = {"config.json", "modules.json", "metadata.yaml", *(f"{m}.json" for m in models)}
    if not settings.intersection(names):
        return None
    if models:
        return models[0] if len(models) == 1 else None
    formats = sorted(_IN_SUBFOLDERS, key=lambda format: format != runtime)
    places = [*(_IN_SUBFOLDERS[format] for format in formats), "onnx/model_quantized.onnx"]
    return next((place for place in places if (folder / place).exists()), None)


def folder_around(model: Path) -> Path:
    """Return the folder of a model's configs, which is one level up from onnx/ or openvino/."""
    folder = model.absolute().parent
    return folder.parent if folder.name in _IN_SUBFOLDERS else folder


def folder_export_steps(folder: Path) -> str | None:
    """Say how to export a folder from `save_pretrained`, unless it holds a readable model."""
    names = [str(file) for pattern in ("*", "*/*") for file in folder.glob(pattern)]
    return optimum_steps(folder) if needs_export(names) else None


def optimum_steps(
    folder: Path, repository: str | None = None, revision: str | None = None
) -> str | None:
    """Say how to export the folder, or the repository whose configs it holds, if Optimum can."""
    name = repository.partition("/")[2] if repository else folder.absolute().name
    source, downloads = repository or str(folder), []
    if repository and revision:  # the exporter takes no revision
        download = ["hf", "download", repository, "--revision", revision, "--local-dir", name]
        source, downloads = name, [shlex.join(download)]
    if (command := export_command(folder, source, f"{name}-onnx")) is None:
        return None
    if source == repository and UNKNOWN_TASK in command:  # the Hub knows it
        command = [word for word in command if word not in ("--task", UNKNOWN_TASK)]
    packages = '"optimum-onnx[onnxruntime]"'
    if command[0] == "python":
        packages = '"sentence-transformers[onnx]"'
    elif "pretrained_cfg" in _settings(folder / "config.json"):
        packages += " timm"
    steps = f"pip install {packages}", *downloads, shlex.join(command)
    return _listed("Export it to ONNX with:", *steps)


def export_command(folder: Path, source: str, output: str) -> list[str] | None:
    """Build the command that exports `source`, whose configs lie in the folder, to `output`."""
    if (folder / "modules.json").exists():  # Optimum alone would drop the pooling and the rest
        stated = _settings(folder / "config_sentence_transformers.json").get("model_type")
        kind = stated if stated in ("CrossEncoder", "SparseEncoder") else "SentenceTransformer"
        source, output = (json.dumps(name, ensure_ascii=False) for name in (source, output))
        load = f'from sentence_transformers import {kind}; {kind}({source}, backend="onnx")'
        return ["python", "-c", f"{load}.save_pretrained({output})"]
    settings = _settings(folder / "config.json")
    words = ["optimum-cli", "export", "onnx", "--model", source, "--task"]
    if "pretrained_cfg" in settings:  # timm's
        return [*words, "image-classification", output]
    if "model_type" not in settings:
        return None
    architectures = settings.get("architectures")
    kind = str(architectures[0]) if architectures and isinstance(architectures, list) else "Model"
    if task := next((task for end, task in _TASKS.items() if kind.endswith(end)), None):
        return [*words, task, "--library", "transformers", output]
    return [*words, UNKNOWN_TASK, output]


def _settings(file: Path) -> dict[str, Any]:
    """Read a config, which is empty if it is absent or some other program's."""
    with suppress(OSError, ValueError):
        if isinstance(settings := json.loads(file.read_bytes()), dict):
            return settings
    return {}


def _contents(checkpoint: Path) -> tuple[set[str], bytes]:
    """Return the names in the archive that `torch.save` writes, and the start of its pickle."""
    with suppress(Exception), zipfile.ZipFile(checkpoint) as archive:  # damage takes many forms
        members = {PurePath(name).name: name for name in archive.namelist()}
        if "data.pkl" not in members:
            return set(members), b""
        with archive.open(members["data.pkl"]) as pickle:
            return set(members), pickle.read(_PICKLE_HEAD)
    return set(), b""


def _listed(lead: str, *lines: str) -> str:
    return "\n  ".join([lead, *lines])
