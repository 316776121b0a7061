"""The entry point of the `narrowgauge` command."""

from narrowgauge.cli import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
