"""How narrowgauge knows its own outputs again: by the hashes that it noted when it wrote them.

A calibrated model's receipt is the last key of its plan, so that it travels with the pair. Other
outputs have no such companion, and theirs is kept in the user's state folder.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from narrowgauge.delivery.output import Output, files_at

_KEY = b',"receipt":'


def fingerprint(file: Path, top: Path) -> str:
    """Return the SHA-256 of a file, followed by its name if it lies within the folder `top`.

    `top` itself goes by no name, so that a model and its plan can be renamed together.
    """
    if file.is_symlink() or not file.is_file():
        return "not a plain file"
    with file.open("rb") as handle:
        digest = hashlib.file_digest(handle, "sha256").hexdigest()
    return digest if file == top else f"{digest} {file.relative_to(top).as_posix()}"


def fingerprints_of(paths: Iterable[Path]) -> list[str]:
    """Return the fingerprint of every file at these paths."""
    return sorted(fingerprint(file, path) for path in paths for file in files_at(path))


def plan_with_receipt(plan_json: str, output: Output, fingerprints: list[str]) -> bytes:
    """Return the plan's JSON with a last key that vouches for the model and for the plan itself."""
    body = plan_json.encode().removesuffix(b"}")
    receipt = {
        "origin": output.origin,
        "files": fingerprints,
        "plan_sha256": hashlib.sha256(body).hexdigest(),
    }
    return body + _KEY + json.dumps(receipt).encode() + b"}"


def keep_receipt(output: Output, origin: str, fingerprints: list[str]) -> None:
    """Note an output that has no plan. If that fails, replacing it later only takes --force."""
    receipt = {"origin": origin, "files": fingerprints}
    with suppress(OSError):
        file = _kept_receipt(output)
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_text(json.dumps(receipt), encoding="ascii")


def written_before(output: Output) -> dict[str, str]:
    """Map each fingerprint that was noted for this output to what its file was made from."""
    models: dict[str, str] = {}
    unreadable = (OSError, ValueError, LookupError, TypeError)  # then nothing is known to be ours
    with suppress(*unreadable):
        receipt = json.loads(_kept_receipt(output).read_bytes())
        models |= dict.fromkeys(receipt["files"], receipt["origin"])
    if output.origin and output.plan.is_file():
        with suppress(*unreadable):
            text = output.plan.read_bytes()
            body, _, ending = text.rpartition(_KEY)
            receipt = json.loads(ending.removesuffix(b"}"))
            models |= dict.fromkeys(receipt["files"], receipt["origin"])
            if hashlib.sha256(body).hexdigest() == receipt["plan_sha256"]:
                models[hashlib.sha256(text).hexdigest()] = receipt["origin"]
    return models


def _kept_receipt(output: Output) -> Path:
    name = hashlib.sha256(os.fsencode(output.path.resolve())).hexdigest()
    return platformdirs.user_state_path("narrowgauge") / "receipts" / name
