"""Finds onnxruntime-web, and talks to the Node process that runs it."""

import json
import os
import shutil
import subprocess
import weakref
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from narrowgauge.errors import MissingExtraError, RuntimeLostError
from narrowgauge.measure.disturbance import OWN_HELPERS

PACKAGE = "onnxruntime-web"

_OLDEST = (1, 22)
"""Earlier releases do not tell the types and shapes of a model's ports."""
_INSTALL = f"Install it, in this folder or one above it, with: npm install {PACKAGE}"
_idle: "deque[NodeProcess]" = deque(maxlen=2)
"""Only a few are kept, since WebAssembly gives no memory back."""


def find_package() -> tuple[Path, str]:
    """Return the package's folder and version. It is sought where Node would, and then globally."""
    if (node := shutil.which("node")) is None:
        raise MissingExtraError(
            f"{PACKAGE} needs Node.js 20 or later. Install that, and then: npm install {PACKAGE}"
        )
    places = [folder / "node_modules" for folder in (Path.cwd(), *Path.cwd().parents)]
    places += map(Path, filter(None, os.environ.get("NODE_PATH", "").split(os.pathsep)))
    places.append(Path(node).resolve().parents[1] / "lib" / "node_modules")
    for manifest in (place / PACKAGE / "package.json" for place in places):
        if manifest.is_file():
            version = json.loads(manifest.read_bytes())["version"]
            if tuple(map(int, version.split(".")[:2])) >= _OLDEST:
                return manifest.parent.absolute(), version
    raise MissingExtraError(f"{PACKAGE} 1.22 or later was not found. {_INSTALL}")


class NodeProcess:
    """A Node process that holds one session at a time. It ends when this object is dropped."""

    def __init__(self, package: Path) -> None:
        # A browser compiles hot code again, in the background. That would end in mid-timing, so
        # here all code is optimized from the start.
        program = Path(__file__).with_name("session.cjs")
        self._process = subprocess.Popen(
            ["node", "--no-liftoff", program, package / "dist" / "ort.node.min.js"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the command to handle
        )
        self.is_ready = True
        """False in the middle of a request, and after one that failed."""
        OWN_HELPERS.add(self._process.pid)
        weakref.finalize(self, _end, self._process)

    def call(
        self, method: str, blobs: Sequence[Any] = (), **fields: object
    ) -> tuple[dict[str, Any], list[bytearray]]:
        """Send a request with these buffers of bytes, and return the answer with its own."""
        header = json.dumps({"method": method, "sizes": list(map(len, blobs)), **fields}).encode()
        requests = self._process.stdin
        assert requests is not None
        self.is_ready = False
        try:
            requests.writelines([len(header).to_bytes(4, "little"), header, *blobs])
            requests.flush()
            answer = json.loads(self._read(int.from_bytes(self._read(4), "little")))
            results = list(map(self._read, answer["sizes"]))
        except (EOFError, BrokenPipeError) as cause:
            raise RuntimeLostError(f"{PACKAGE} crashed, perhaps for lack of memory.") from cause
        if "error" in answer:
            raise RuntimeError(answer["error"])
        self.is_ready = True
        return answer, results

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        if self._process.stdout.readinto(data) < size:  # type: ignore[union-attr]
            raise EOFError
        return data


def process_for(owner: object, package: Path) -> NodeProcess:
    """Lend a process for as long as the owner lives. A new one takes seconds to compile."""
    process = _idle.pop() if _idle else NodeProcess(package)
    weakref.finalize(owner, _take_back, process)
    return process


def _take_back(process: NodeProcess) -> None:
    if process.is_ready:
        _idle.append(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    OWN_HELPERS.discard(process.pid)
    process.kill()
    process.communicate()
