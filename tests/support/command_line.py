"""The command line, without a process of its own."""

import json
import sys

import pytest

from narrowgauge.cli import main


class CommandLine:
    """The real entry point, in this process: importing a runtime anew would take most of a test."""

    def __init__(self, monkeypatch, capfd):
        self._monkeypatch, self._capfd = monkeypatch, capfd

    def __call__(self, *arguments, status=0):
        self._capfd.readouterr()
        self._monkeypatch.setattr(sys, "argv", ["narrowgauge", *map(str, arguments)])
        self._monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as exit:
            main()
        shown = self._capfd.readouterr()
        assert exit.value.code == status, shown.err
        return shown

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).out)

    def refusal(self, *arguments):
        shown = self(*arguments, status=2)
        assert shown.out == ""
        return shown.err
