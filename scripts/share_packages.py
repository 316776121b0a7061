"""Let the virtual environment in the given folder import this Python's packages, after its own."""

import sys
import sysconfig
from pathlib import Path


def main(environment: str) -> None:
    our_packages = sysconfig.get_path("purelib")
    their_packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    # Unlike a bare path, addsitedir follows the .pth file of the editable install too.
    line = f"import site; site.addsitedir({our_packages!r})\n"
    (their_packages / "shared-packages.pth").write_text(line, encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
