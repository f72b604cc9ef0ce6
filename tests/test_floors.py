"""The oldest versions that pyproject.toml allows are the ones that `make test-floors` tests."""

import os
import signal
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.cli.shell import ROOT
from tests.cli.warm import WarmShell

POOLED = """
    import multiprocessing, os, signal
    from concurrent.futures import ProcessPoolExecutor
    from pathlib import Path
    from podwall import Ref, pipeline, stage

    @stage
    def double(n: int) -> int:
        if not Path("orphan").exists():
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
            Path("orphan").write_text(str(pool.submit(os.getpid).result()))
            os.kill(os.getpid(), signal.SIGKILL)
        return 2 * n

    @pipeline
    def doubled(n: Ref[int]) -> Ref[int]:
        return double(n)
"""


def versions(lines, operator):
    """Each package's name, with the version after this operator, or None."""
    for requirement in map(Requirement, lines):
        found = [Version(s.version) for s in requirement.specifier if s.operator == operator]
        yield canonicalize_name(requirement.name), found[0] if found else None


def test_every_requirement_has_a_floor_and_is_pinned_at_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    floors = {pair for lines in lists for pair in versions(lines, ">=") if pair[0] != "podwall"}
    pins = set(versions((ROOT / "constraints-floors.txt").read_text().splitlines(), "=="))
    assert floors <= pins, "Run `make pin-floors`, and raise any floor that its pin is above."


@pytest.mark.timeout(60)
def test_a_killed_workers_run_is_taken_over_although_its_process_pool_lives_on(tmp_path):
    """Before filelock 3.30, a forked child kept its parent's lock, and so seemed to be the worker.

    This must stay a quick test, since only those run at the floors.
    """
    podwall = WarmShell(tmp_path)
    podwall.write("app.py", POOLED)
    run = ("run", "app.py", "21", "--id=r", "--json")
    podwall(*run, code=-signal.SIGKILL)
    orphan = int((tmp_path / "orphan").read_text())
    try:
        assert podwall(*run).json["output"] == 42
    finally:
        os.kill(orphan, signal.SIGKILL)  # it raises if the child did not outlive the worker
