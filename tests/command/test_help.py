import re

import pytest
import typer
from typer.testing import CliRunner

from narrowgauge.cli.app import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_is_listed_once_and_whole(name):
    text = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"}).output
    assert max(map(len, text.splitlines())) <= 80
    terms = " ".join(re.findall(r"^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)", text, re.MULTILINE))
    terms = terms.replace(",", "").replace("/", "")
    declared = [
        flag
        for each in COMMANDS[name].params
        for flag in (*each.opts, *each.secondary_opts)
        if flag.startswith("-") and "_" not in flag and not each.hidden
    ]
    assert sorted(terms.split()) == sorted([*declared, "-h", "--help"])


def test_the_commands_are_described_in_full():
    text = " ".join(CliRunner().invoke(app, ["--help"], env={"COLUMNS": "80"}).output.split())
    assert all(f"{name} {each.help}" in text for name, each in COMMANDS.items())


def test_underscores_still_work(tmp_path):
    done = CliRunner().invoke(app, ["clear-runs", "--run_dir", str(tmp_path)])
    assert done.exit_code == 0
    assert str(tmp_path) in done.output
