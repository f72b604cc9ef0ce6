"""Processes that fork, as pre-forking web servers and process pools do."""

import subprocess
import sys

import pytest

PRELUDE = """
import faulthandler, multiprocessing, os, signal, sys
from concurrent.futures import ProcessPoolExecutor
from podwall import PodwallError, Ref, Runtime, pipeline, stage

LEDGER, ENGINE = sys.argv[1:]

@stage(timeout=20)
def double(number: int) -> int:
    return number * 2

@pipeline(owner="ops")
def doubling(number: Ref[int]) -> Ref[int]:
    return double(number)

def run(runtime, number):
    print(runtime.run_sync(doubling, number, id=str(number)).output, flush=True)

def run_apart(number, ledger=LEDGER):
    with Runtime(ledger, engine=ENGINE) as runtime:
        run(runtime, number)

def in_child(work):
    if os.fork():
        assert (code := os.waitstatus_to_exitcode(os.wait()[1])) == 0, f"the child gave {code}"
        return
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)  # so a child that hangs says where
    signal.alarm(30)
    try:
        work()
    except PodwallError as error:
        print(error, flush=True)
    sys.exit()  # through the parent's `with` blocks, and through every finalizer
"""


@pytest.fixture
def lines_of(tmp_path):
    def run(program, ledger="ledger.db", engine="local"):
        (tmp_path / "program.py").write_text(PRELUDE + program)
        command = [sys.executable, "program.py", ledger, engine]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def test_a_child_can_use_any_ledger_but_the_one_that_was_open_at_the_fork(lines_of):
    first, after_close, inherited, reopened, other, parent, scratch = lines_of("""
run_apart(1)
in_child(lambda: run_apart(2))
with Runtime(LEDGER) as runtime, Runtime(":memory:") as scratch:
    in_child(lambda: run(runtime, 3))
    in_child(lambda: run_apart(4))
    in_child(lambda: run_apart(5, "other.db"))
    run(runtime, 6)
    run(scratch, 7)
""")
    assert [first, after_close, other, parent, scratch] == ["2", "4", "10", "12", "14"]
    assert "only the parent can use it" in inherited
    assert "Fork before opening a Runtime" in reopened


@pytest.mark.servers
def test_a_stage_can_have_a_pool_of_forked_processes(lines_of):
    assert lines_of("""
@stage
def in_pool(number: int) -> int:
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return sum(pool.map(abs, [-number, -number]))

@pipeline
def pooled(number: Ref[int]) -> Ref[int]:
    return in_pool(in_pool(number))

with Runtime(LEDGER) as runtime:
    print(runtime.run_sync(pooled, 3).output)
""") == ["12"]


@pytest.mark.servers
def test_on_a_server_a_child_opens_its_own_runtime(lines_of, postgres_url, temporal):
    program = """
with Runtime(LEDGER, engine=ENGINE) as runtime:
    run(runtime, 1)
    in_child(lambda: run(runtime, 2))
    in_child(lambda: run_apart(3))
    run(runtime, 4)
"""
    first, inherited, own, parent = lines_of(program, postgres_url, temporal.url)
    assert [first, own, parent] == ["2", "6", "8"]
    assert "only the parent can use it" in inherited
