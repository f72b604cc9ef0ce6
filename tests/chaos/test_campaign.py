"""The campaign's short form. `make chaos` runs the long one."""

import re
import subprocess
import sys

import pytest

from tests.conformance.site import ROOT

pytestmark = [pytest.mark.servers, pytest.mark.timeout(600)]


def counts_after(*options, code):
    command = [sys.executable, "-m", "tests.chaos", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "ledger problems" in done.stdout) == (code, True), (
        done.stdout + done.stderr
    )
    found = re.findall(r"(?:^  |, )([a-z_ ]+):? (\d+)", done.stdout, re.MULTILINE)
    return {name: int(n) for name, n in found}


@pytest.mark.parametrize("engine", ["local", "temporal"])
def test_random_kills_lose_double_and_leave_nothing(engine):
    counts = counts_after("--engine", engine, "--kills", "40", code=0)
    assert counts["crashed"] and counts["compensated"] and counts["completed"]
    assert counts["forked"] and (counts["unlocked"] or engine == "temporal")


def test_every_count_finds_the_fault_that_was_planted_for_it():
    counts = counts_after("--engine", "local", "--kills", "120", "--planted", code=1)
    names = list(counts)
    faults = names[names.index("runs lost") : names.index("ledger problems")]
    assert len(faults) == 10
    assert [name for name in faults if not counts[name]] == []
