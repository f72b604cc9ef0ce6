"""The runbook, typed as it is written. Times, keys and workers' names may differ."""

import re
import shlex
import sys
from subprocess import PIPE, Popen

import pytest
from markdown_it import MarkdownIt

from tests.cli.shell import ROOT, Shell, finish
from tests.cli.warm import WarmShell

RUNBOOK = ROOT / "docs" / "runbook.md"
VARIABLE = re.compile(
    r"\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d|[\d.]+ m?s\b|worker \S+,|\b[0-9a-f]{12,}\b|File \".*"
    r"|\bv\d+\b|line \d+|\d+ of \d+ trials"
)


def steady(text):
    """Parallel stages end in any order, so the order of lines and of reused steps may differ."""
    text = re.sub(r"(?<=reuses: ).*", lambda steps: str(sorted(steps[0].split(", "))), text)
    return {" ".join(VARIABLE.sub("_", line).split()) for line in text.splitlines()}


def follow(page, shell):
    """Gives each command of the page's console blocks, with what the page and what it says."""
    for block in MarkdownIt().parse(page):
        language, *name = block.info.split() or [""]
        if name and "." in name[-1]:  # a block that names a file is that file
            shell.write(name[-1], block.content)
        for entry in re.split(r"^\$ ", block.content, flags=re.M)[1:] * (language == "console"):
            command, _, shown = entry.partition("\n")
            words = shlex.split(command, comments=True)
            if words[0] == "sed":
                old, new = words[2].split("/")[1:3]
                file = shell.folder / words[3]
                assert old in file.read_text()
                file.write_text(file.read_text().replace(old, new))
                continue
            if words[0] == "python":
                script = [sys.executable, *words[1:]]
                pipes = {"stdout": PIPE, "stderr": PIPE, "text": True}
                yield (
                    command,
                    shown,
                    finish(Popen(script, cwd=shell.folder, env=shell.env, **pipes)),
                )
                continue
            start = words.index("podwall")
            env = dict(word.split("=") for word in words[:start])
            yield command, shown, shell(*words[start + 1 :], code=None, env=env)


@pytest.mark.servers  # it is slow
@pytest.mark.timeout(600)
def test_the_runbook_shows_what_the_commands_print(tmp_path):
    # Python would take an edit of the same size, in the same second, for no edit.
    commands, shell = 0, Shell(tmp_path, PYTHONDONTWRITEBYTECODE="1")
    for command, shown, result in follow(RUNBOOK.read_text(encoding="utf-8"), shell):
        missing = steady(shown) - steady(result.out + result.err) - {"...", ""}
        assert not missing, f"{command}\n{result.out}{result.err}"
        commands += 1
    assert commands >= 10


APP = """
    from podwall import Ref, pipeline, stage

    @stage(irreversible=True)
    def pay(amount: int) -> int:
        print("noise")
        return amount

    @stage
    def mail(amount: int) -> str:
        print("noise")
        return "\\x1b[2J"

    @pipeline(owner="desk")
    def payout(amount: Ref[int]) -> Ref[str]:
        return mail(pay(amount))

    def is_unpaid(history):
        print("noise")
        assert len(history) < 2
        return True

    def careless(history):
        return history[0]["data"]["amount"]

    def forgetful(history):
        len(history) < 2
"""


@pytest.fixture(scope="module")
def podwall(tmp_path_factory):
    shell = WarmShell(tmp_path_factory.mktemp("payout"))
    shell.write("app.py", APP)
    shell("run", "app.py", "5", "--id", "r")
    return shell


def test_an_agent_loop_in_words(tmp_path):
    podwall = WarmShell(tmp_path)
    podwall.write("app.py", (ROOT / "tests/compatibility/agents.py").read_text())
    for run in ("t-1", "t-2"):
        podwall("run", "app.py", '"Help"', "--id", run)
    assert "fails or times out: completed; the model is told" in podwall("drill", "app.py").out
    assert "ended alike" in podwall("diff", "t-1", "t-2").out
    refused = podwall("fork", "app.py", "t-1", "--from", "support", code=2).out
    assert re.search(r"add_note \S+ +MAY BE REPEATED +called in run 't-1'", refused)
    advice = podwall("bisect", "t-1", "--check", "app.py:has_no_reply").out
    assert "--stage" not in advice and "--set" not in advice
    podwall.write("later", "")
    shown = RUNBOOK.read_text().partition("$ podwall replay support.py t-1\n")[2].split("```")[0]
    assert shown and podwall("replay", "app.py", "t-1").out.startswith(shown)
    backtest = podwall("replay", "app.py", "--last", "100").out
    assert "the agent would act differently in 2 of 2 loops" in backtest
    assert "t-2  support  now refused refund(amount=50): That is too much. (and 1 more)" in backtest
    assert "A check sees today's world" in backtest


def test_json_is_all_that_is_printed_and_exit_codes_tell_ci(podwall):
    assert podwall("drill", "app.py", "--json", code=1).json["ok"] is False
    found = podwall("bisect", "r", "--check", "app.py:is_unpaid", "--json").json
    assert found["first"]["stage"] == "pay"
    replayed = podwall("replay", "app.py", "r", "--stage", "mail", "--json").json
    assert [step["verdict"] for step in replayed["steps"]] == ["same"]
    refused = podwall("fork", "app.py", "r", "--from", "pay", "--json", code=2).json
    assert (refused["started"], refused["effects"][0]["fate"]) == (False, "repeated")
    forked = podwall("fork", "app.py", "r", "--from", "mail", "--json").json
    assert (forked["id"], forked["status"]) == ("r-fork-1", "completed")


def test_a_check_that_raises_or_gives_nothing_is_named_and_blames_no_version(podwall):
    result = podwall("bisect", "r", "--check", "app.py:careless", code=2)
    assert "TypeError" in result.err and "app.py, line 23" in result.err
    assert result.out == ""
    assert "it gave None" in podwall("bisect", "r", "--check", "app.py:forgetful", code=2).err


def test_offered_commands_name_the_ledger_and_refusals_the_mend(podwall):
    ledger = ("--ledger", ".podwall/ledger.db")
    found = podwall("bisect", "r", "--check", "app.py:is_unpaid", *ledger)
    assert found.out.count(" ".join(ledger)) == 2
    assert (
        "no plain function 'gone'" in podwall("bisect", "r", "--check", "app.py:gone", code=2).err
    )
    assert "from a later stage" in podwall("fork", "app.py", "r", "--from", "pay", code=2).err
