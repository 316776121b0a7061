"""`demo`: a real calibration that needs nothing from the user."""

import re
from pathlib import Path
from pydoc_data.topics import topics

from narrowgauge.api.calibrate import calibrate
from narrowgauge.files import PathLike
from narrowgauge.report.calibration import CalibrationResult

MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
TOKENIZER = "hf://Xenova/all-MiniLM-L6-v2/tokenizer.json"

_SENTENCES = 600
_TOKENS = 64


def demo(
    output_dir: PathLike = "narrowgauge-demo",
    *,
    threads: int | None = None,
    force: bool = False,
    progress: str | bool | None = None,
) -> CalibrationResult:
    """Download a sentence encoder (90 MB) and calibrate it on Python's own documentation."""
    return calibrate(
        MODEL,
        _sentences(),
        tokenizer=TOKENIZER,
        max_length=_TOKENS,
        time_budget=100,
        output=Path(output_dir) / "all-MiniLM-L6-v2_i8.onnx",
        threads=threads,
        force=force,
        progress=progress,
    )


def _sentences() -> list[str]:
    prose = " ".join(" ".join(topics.values()).split())
    sentences = re.findall(r"(?<=\. )[A-Z][\w ,;:'’()\"-]{40,300}\.(?= )", prose)  # noqa: RUF001
    return list(dict.fromkeys(sentences))[:_SENTENCES]
