"""How many runs a worker hands to Temporal. No server is needed."""

import pytest

from podwall import Runtime
from podwall.engines.temporal.backlog import Backlog
from tests.conformance.effects import bystander
from tests.conformance.site import until

KEY = ("pipeline", "(new)")


def admitted(backlog, ids, seq=0):
    return sum(backlog.admits(KEY, run_id, seq, False) for run_id in ids)


@pytest.mark.parametrize(
    ("answers", "runs"), [([], 6), ([0.01] * 100, 40), ([0.01] * 100 + [1], 20), ([1] * 5, 6)]
)
async def test_the_slower_the_server_answers_the_fewer_runs_it_gets(answers, runs):
    backlog = Backlog(None, None)
    for seconds in answers:
        backlog.adapt(seconds)
    assert admitted(backlog, map(str, range(100))) == runs
    backlog.close()


async def test_runs_that_do_not_move_leave_it_no_smaller_for_good(monkeypatch):
    async def resume(run_id, is_orphaned):
        resumed.append(run_id)
        admitted(backlog, [run_id], seq)

    monkeypatch.setattr("podwall.engines.temporal.backlog._QUIET", 0)
    async with Runtime(":memory:") as runtime:
        ids, resumed = [(await runtime.run(bystander, 0)).id for _ in range(8)], []
        seq = len([event async for event in runtime.events(ids[0])]) - 1
        backlog = Backlog(runtime._worker.ledger, resume)
        assert admitted(backlog, ids, seq) == 6
        await until(lambda: resumed == ids[6:])
        backlog.close()
