"""An orchestrator is one span, and its short attempts are neither traced nor counted."""

import pytest

from tests.orchestrated import finish, trip


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_an_orchestrator_is_one_span_over_its_calls(site, collector, is_cancelled):
    async with site.runtime() as runtime:
        await runtime.run(trip, 0, id="r")
        await (runtime.cancel("r") if is_cancelled else finish(runtime, "r"))
        await runtime.wait("r", ended=True)
    [(_, [(name, below)])] = collector.tree()
    [span] = collector.named("plan")
    assert name == "plan" and {"book", "refuse", "compensate booked_approval.book"} <= {*below}
    expected = ("interrupted", 5) if is_cancelled else ("sealed", 6)
    assert (span["podwall.outcome"], span["podwall.calls"], span.error) == (*expected, None)
    assert collector.total("podwall.attempts", stage="plan") == 0
    assert collector.total("podwall.attempts") == len(below)
