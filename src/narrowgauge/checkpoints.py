"""Gives the command that exports a PyTorch checkpoint to ONNX, since none is read here."""

import json
import re
import shlex
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePath

MODEL_SUFFIXES = (".onnx", ".tflite", ".circle", ".xml")

_PRETRAINED = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")
_PICKLE_HEAD = 2**20
# Optimum asks the Hub for a model's task, so a folder needs it told: by its class's name.
_TASKS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMultipleChoice": "multiple-choice",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "WhisperForConditionalGeneration": "automatic-speech-recognition",
    "ForConditionalGeneration": "text2text-generation",
    "MTModel": "text2text-generation",
    "VisionEncoderDecoderModel": "image-to-text",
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
    stem, _, suffix = name.rpartition(".")
    return f".{suffix.lower()}" in MODEL_SUFFIXES and (suffix != "xml" or f"{stem}.bin" in others)


def is_checkpoint(name: str) -> bool:
    """Say whether the name is that of a PyTorch checkpoint."""
    suffix = PurePath(name).suffix.lower()
    return suffix in (".pt", ".pth", ".pt2", ".safetensors") or is_pretrained(name)


def is_pretrained(name: str) -> bool:
    """Say whether `save_pretrained` gives weights this name."""
    return bool(_PRETRAINED.fullmatch(PurePath(name).name))


def export_steps(checkpoint: Path) -> str:
    """Say how to get an ONNX file from this checkpoint. Nothing in it is unpickled."""
    config = checkpoint.with_name("config.json")
    if is_pretrained(checkpoint.name) and (steps := optimum_steps(config)):
        return steps
    members, pickle = _contents(checkpoint)
    file, exported = repr(str(checkpoint)), repr(f"{checkpoint.stem}.onnx")
    if b"ultralytics.nn" in pickle:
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


def only_model(folder: Path) -> str | None:
    """Name the model in a folder that holds just one, beside a config.json."""
    names = [path.name for path in folder.glob("*")]
    models = [name for name in names if is_model(name, names) and "tokenizer" not in name]
    return models[0] if len(models) == 1 and "config.json" in names else None


def folder_export_steps(folder: Path) -> str | None:
    """Say how to export a folder from `save_pretrained`, unless it holds a readable model."""
    names = [str(file) for pattern in ("*", "*/*") for file in folder.glob(pattern)]
    if any(is_model(name, names) for name in names) or not any(map(is_pretrained, names)):
        return None
    return optimum_steps(folder / "config.json")


def optimum_steps(
    config: Path, repository: str | None = None, revision: str | None = None
) -> str | None:
    """Say how Optimum exports the folder or repository with this config.json, if it can."""
    try:
        settings = json.loads(config.read_bytes())
        timm = "pretrained_cfg" in settings
        if not timm and "model_type" not in settings:
            return None
        kind = str((settings.get("architectures") or ["Model"])[0])
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return None  # some other program's config.json
    name = repository.partition("/")[2] if repository else config.absolute().parent.name
    steps = [f'pip install "optimum-onnx[onnxruntime]"{" timm" if timm else ""}']
    source = repository or str(config.parent)
    if repository and revision:  # the exporter takes no revision
        download = ["hf", "download", repository, "--revision", revision, "--local-dir", name]
        steps.append(shlex.join(download))
        source = name
    words = ["optimum-cli", "export", "onnx", "--model", source]
    if timm:
        words += ["--task", "image-classification"]
    elif task := next((task for end, task in _TASKS.items() if kind.endswith(end)), None):
        words += ["--task", task, "--library", "transformers"]
    elif source != repository:
        words += ["--task", "TASK"]
    return _listed("Export it to ONNX with:", *steps, shlex.join([*words, f"{name}-onnx"]))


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
