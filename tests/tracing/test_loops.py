"""An agent loop has a span for each request and each tool call, under the tool's real name."""

from tests.looped import TICKET, answer, desk_of
from tests.loops.scripted import call


async def test_each_request_and_call_is_one_span_also_across_a_wait(site, collector):
    first = [call("look_up", order="A1"), call("refund", order="B7", amount=1)]
    first += [call("close_account", customer="c"), call("refund", order="A2", amount=1)]
    async with site.runtime() as runtime:
        await runtime.run(desk_of(first, "Done."), TICKET, id="r")
        await answer(runtime, "r", approved=True)
    [(_, [_, (_, below)])] = collector.tree()
    assert below.count(("support.model", ["chat scripted"])) == 2
    assert ("execute_tool look_up", ["look_up"]) in below
    calls = [span for span in collector.spans if span.name.startswith("execute_tool")]
    calls.sort(key=lambda span: span["gen_ai.tool.call.id"])
    assert [(s["gen_ai.tool.name"], s["podwall.outcome"], bool(s.error)) for s in calls] == [
        ("look_up", "sealed", False),
        ("refund", "refused", False),
        ("close_account", "sealed", False),
        ("refund", "attempt_failed", True),
    ]
    assert calls[0].end == collector.named("look_up")[0].end < calls[2].end
    assert collector.named("support")[0]["gen_ai.operation.name"] == "invoke_agent"
    assert [span.error for span in collector.named("close_account")] == [None, None]
    assert collector.total("podwall.attempts", stage="look_up") == 1
    assert collector.total("podwall.attempts", outcome="asked_for_approval") == 1
    assert collector.total("podwall.attempts", stage="support.tool") == 0


async def test_a_call_that_is_cancelled_while_it_waits_is_not_called_refused(site, collector):
    async with site.runtime() as runtime:
        await runtime.run(desk_of(call("refund", order="A1", amount=500)), TICKET, id="r")
        await runtime.cancel("r")
        await runtime.wait("r", ended=True)
    collector.tree()
    assert collector.named("execute_tool refund")[0]["podwall.outcome"] == "interrupted"
