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
from typing import NamedTuple, Self

import platformdirs

from narrowgauge.delivery.output import Output, files_at

_KEY = b',"receipt":'


class Maker(NamedTuple):
    """What a receipt says of how its files came to be."""

    command: str
    model_sha256: str
    model_path_sha256: str
    """The hash of the float model's path, as seen from the output. Plans are shared, so they hold
    no path itself."""

    @classmethod
    def of(cls, output: Output, model_path: Path | None) -> Self:
        """Describe the making of this output from the model at that path."""
        path = os.path.relpath(model_path, output.path.parent.resolve()) if model_path else ""
        command, model_sha256 = output.origin or ("", "")
        return cls(command, model_sha256, hashlib.sha256(os.fsencode(path)).hexdigest())

    def may_replace(self, earlier: "Maker") -> bool:
        """Say whether both are one command on one model, which may be moved or trained again."""
        has_same_bytes = bool(self.model_sha256) and self.model_sha256 == earlier.model_sha256
        has_same_path = self.model_path_sha256 == earlier.model_path_sha256
        return self.command == earlier.command and (has_same_bytes or has_same_path)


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


def plan_with_receipt(plan_json: str, maker: Maker, fingerprints: list[str]) -> bytes:
    """Return the plan's JSON with a last key that vouches for the model and for the plan itself."""
    body = plan_json.encode().removesuffix(b"}")
    receipt = {
        "made_by": maker._asdict(),
        "files": fingerprints,
        "plan_sha256": hashlib.sha256(body).hexdigest(),
    }
    return body + _KEY + json.dumps(receipt).encode() + b"}"


def keep_receipt(output: Output, maker: Maker, fingerprints: list[str]) -> None:
    """Note an output that has no plan. If that fails, replacing it later only takes --force."""
    receipt = {"made_by": maker._asdict(), "files": fingerprints}
    with suppress(OSError):
        file = _kept_receipt(output)
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_text(json.dumps(receipt), encoding="ascii")


def written_before(output: Output) -> dict[str, Maker]:
    """Map each fingerprint that was noted for this output to how its file was made."""
    makers: dict[str, Maker] = {}
    unreadable = (OSError, ValueError, LookupError, TypeError)  # then nothing is known to be ours
    with suppress(*unreadable):
        receipt = json.loads(_kept_receipt(output).read_bytes())
        makers |= dict.fromkeys(receipt["files"], Maker(**receipt["made_by"]))
    if output.origin and output.plan.is_file():
        with suppress(*unreadable):
            text = output.plan.read_bytes()
            body, _, ending = text.rpartition(_KEY)
            receipt = json.loads(ending.removesuffix(b"}"))
            makers |= dict.fromkeys(receipt["files"], Maker(**receipt["made_by"]))
            if hashlib.sha256(body).hexdigest() == receipt["plan_sha256"]:
                makers[hashlib.sha256(text).hexdigest()] = Maker(**receipt["made_by"])
    return makers


def _kept_receipt(output: Output) -> Path:
    name = hashlib.sha256(os.fsencode(output.path.resolve())).hexdigest()
    return platformdirs.user_state_path("narrowgauge") / "receipts" / name
