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
    assert done.returncode == code, done.stdout + done.stderr
    return {name: int(n) for name, n in re.findall(r"(\w[a-z_ ]*):? (\d+)", done.stdout)}


@pytest.mark.parametrize("engine", ["local", "temporal"])
def test_random_kills_lose_double_and_leave_nothing(engine):
    counts = counts_after("--engine", engine, "--kills", "40", code=0)
    assert counts["crashed"] and counts["compensated"] and counts["completed"]
    assert counts["forked"] and (counts["unlocked"] or engine == "temporal")


def test_every_count_finds_the_fault_that_was_planted_for_it():
    counts = counts_after("--engine", "local", "--kills", "40", "--planted", code=1)
    assert counts["runs lost"]
    assert counts["sealed stages run again"]
    assert counts["effects doubled"]
    assert counts["effects left or missing"]
    assert counts["budgets exceeded"]
