"""What every command shares: help, exit codes and safe output."""

import os
import re

from podwall.cli import output
from podwall.cli.commands import COMMANDS, GROUPS
from tests.cli.shell import finish


def test_help_lists_every_command_and_loads_no_database(podwall):
    result = podwall("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert all(f"  {name} " in result.out for name in COMMANDS)
    assert "typer" in result.err and "sqlalchemy" not in result.err


def test_help_groups_the_commands_by_job(podwall):
    sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", podwall("--help").out, re.M))
    listed = {heading: re.findall(r"^  (\S+)", text, re.M) for heading, text in sections.items()}
    del listed["Options"]
    assert listed == {heading: list(commands) for heading, commands in GROUPS.items()}


def test_a_mistyped_command_is_bad_usage_and_gets_a_suggestion(podwall):
    assert "'new'" in podwall("neww", code=2).err


def test_an_error_leaves_standard_output_empty(podwall):
    result = podwall("new", "nothing", "d", "--json", code=2)
    assert result.out == "" and "loans" in result.err


def test_text_cannot_steer_the_terminal_or_forge_a_row(capsys):
    output.table(["text"], [["[red]a[/x]\x1b[2J\r\nb\u202e\x9b"]])
    assert capsys.readouterr().out == "TEXT\n[red]a[/x]\\x1b[2J\\r\\nb\\u202e\\x9b\n"


def test_a_terminal_that_lacks_a_character_gets_its_escape(podwall):
    assert "\\u65e5" in podwall("new", "loans", "日", env={"PYTHONIOENCODING": "ascii"}).out


def test_a_closed_pipe_is_no_error(podwall):
    reader, writer = os.pipe()
    os.close(reader)
    process = podwall.start("new", "loans", "d", stdout=writer)
    os.close(writer)
    assert finish(process).err == ""


def test_new_overwrites_nothing(podwall):
    app = podwall.write("d/app.py", "mine")
    assert "app.py" in podwall("new", "loans", "d", code=2).err
    assert app.read_text() == "mine" and os.listdir(app.parent) == ["app.py"]
