"""Lists the files that go with a model into its output folder. No other file is ever copied.

An output folder is often published, and the original may hold samples, logs or links to anything.
"""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from narrowgauge.errors import ModelError
from narrowgauge.hub import TOKENIZER_FILES
from narrowgauge.terminal import some

_SETTINGS = (
    *("config.json", "generation_config.json", "genai_config.json", "quantize_config.json"),
    *("ort_config.json", "openvino_config.json", "preprocessor_config.json"),
    *("processor_config.json", "video_preprocessor_config.json", "feature_extractor_config.json"),
    "metadata.yaml",
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("[0-9]_*/config.json", "[0-9]_dense/model.safetensors", "[0-9]_dense/pytorch_model.bin"),
)
_TOKENIZERS = (
    *TOKENIZER_FILES,
    *("additional_chat_templates/*.jinja", "tokens.txt"),
    *("openvino_tokenizer.xml", "openvino_tokenizer.bin"),
    *("openvino_detokenizer.xml", "openvino_detokenizer.bin"),
)
_CODE = (
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "processing_*.py"),
    *("image_processing_*.py", "feature_extraction_*.py"),
)
"""The names under which transformers saves the classes that a config refers to."""
_LICENCES = ("license-apache", "license-mit", "license-model", "model_license")
_PAPERS = tuple(
    f"{name}{suffix}"
    for name in ("readme", "license", "licence", "notice", "copying", "use_policy", *_LICENCES)
    for suffix in ("", ".md", ".txt", ".rst")
)


def is_companion(name: str) -> bool:
    """Say whether a file of this name, within a model's folder, is one that goes with it."""
    patterns = (*_SETTINGS, *_TOKENIZERS, *_CODE, *_PAPERS)
    return any(
        fnmatchcase(name.lower(), pattern) and name.count("/") == pattern.count("/")
        for pattern in patterns
    )


def companion_files(
    root: Path, names: Iterable[str], model: Path, samples: Iterable[object] = ()
) -> dict[str, Path]:
    """Choose what to copy from the files of these names in `root`, which holds `model`.

    `samples` are the paths of the user's data, which stay out whatever they are called.
    """
    private = {
        Path(path).expanduser().resolve() for path in samples if isinstance(path, str | os.PathLike)
    }
    files = {name: root / name for name in names if is_companion(name)}
    files |= _imported_by(files, root)
    files = {name: file for name, file in files.items() if file.resolve() not in private}
    strays = [name for name, file in files.items() if not _belongs(file, name, root, model)]
    if "config.json" in strays:
        raise ModelError(
            f"{root / 'config.json'} is a link to a file outside the model's folder, and such "
            "files are not copied to the output. Put the file itself in the link's place."
        )
    if strays:
        logging.getLogger(__name__).warning(
            "Links that lead out of the model's folder are not copied to the output: %s.",
            some(strays),
        )
    return {name: file for name, file in files.items() if name not in strays}


def _imported_by(files: Mapping[str, Path], root: Path) -> dict[str, Path]:
    """Find the modules in the folder that the model's own code imports."""
    imported: dict[str, Path] = {}
    unread = [file for file in files.values() if file.suffix == ".py" and file.is_file()]
    while unread:
        for module in re.findall(rb"^\s*from \.(\w+) import", unread.pop().read_bytes(), re.M):
            file = root / f"{module.decode()}.py"
            if file.is_file() and file.name not in imported:
                imported[file.name] = file
                unread.append(file)
    return imported


def _belongs(file: Path, name: str, root: Path, model: Path) -> bool:
    """Say whether a file is the model's own, even if it is reached through a link."""
    real = file.resolve()
    if real.is_relative_to(root.resolve()):
        return real.name == file.name or is_companion(real.relative_to(root.resolve()).as_posix())
    # In the Hugging Face cache every file is a link into one folder of blobs.
    is_beside_weights = real.parent.name == "blobs" and real.parent == model.resolve().parent
    # A fine-tune may link to its base model's tokenizer. The other names are too common to trust.
    is_shared = real.name == file.name and name != "config.json" and name.lower() not in _PAPERS
    is_of_a_model = name == "tokenizer.json" or any(real.parent.glob("*config.json"))
    return is_beside_weights or (is_shared and is_of_a_model)
