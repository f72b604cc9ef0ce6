"""Agent loops on each engine: what is sealed, what is repeated, and what is undone."""

import asyncio
from collections import defaultdict

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, RunContext

from podwall import Fatal, Ref, agent_loop, context, pipeline, stage, tool
from podwall.console.run_graph import NodeStates
from podwall.ledger.analysis import RunAnalysis
from tests.conformance.effects import error_of
from tests.conformance.world import world
from tests.loops.scripted import Script, call


class Ticket(BaseModel):
    text: str
    orders: list[str] = ["A1", "A2"]


def text_of(ticket: Ticket) -> str:
    world().note("prompt")
    return ticket.text


def take_back(result: str | None, ticket: Ticket, order: str) -> None:
    world().note(f"undo refund {order}")


@stage(compensate=take_back)
async def refund(ticket: Ticket, order: str, amount: int) -> str:
    """Refund part of an order."""
    world().note(f"refund {order} {amount} {context().key}")
    if world().has("kill refund"):
        world().die_once("killed refund")
    if world().has("hold refund"):
        await world().wait_until("free refund")
    return f"refunded {amount}"


def within_policy(ticket: Ticket, order: str, amount: int) -> str | None:
    world().note(f"check {order}")
    return None if order in ticket.orders else "Not this customer's."


def is_large(ticket: Ticket, order: str, amount: int) -> bool:
    return amount > 100


async def send_mail(to: str) -> str:
    world().note(f"mail {to}")
    if world().has("kill mail"):
        world().die_once("killed mail")
    return "sent"


def on_request(number):
    world().note(f"request {number}")
    if world().has(f"kill request {number}"):
        world().die_once("killed request")


@stage
def close_ticket(reply: str) -> str:
    if world().has("fail close"):
        raise Fatal("The desk is shut.")
    return reply


def support(*replies, instructions=None):
    loop = agent_loop(
        Agent(
            Script(*replies, on_request=on_request), tools=[send_mail], instructions=instructions
        ),
        name="support",
        prompt=text_of,
        at_most=6,
        tools=[
            tool(
                refund,
                given=["ticket"],
                check=within_policy,
                ask="supervisors",
                ask_when=is_large,
                ask_timeout=3600,
            ),
            tool("send_*", irreversible=True),
        ],
    )

    @pipeline(owner="desk")
    def desk(ticket: Ref[Ticket]) -> Ref[str]:
        return close_ticket(loop(ticket))

    return desk


def what_it_was_told(messages):
    return " | ".join(str(part.content) for part in messages[-1].parts)


TICKET = Ticket(text="Help")
TWO = [call("refund", order="A1", amount=5), call("refund", order="A2", amount=7)]
refunding = support(TWO, "Done.")
mailing = support(TWO, call("send_mail", to="c"), "Done.")
asking = support(call("refund", order="A1", amount=500), what_it_was_told)


def heads(site, prefix):
    return sorted(" ".join(note.split()[:2]) for note in site.world.notes(prefix))


async def test_each_request_and_call_is_a_sealed_step(site, runtime):
    run = await runtime.run(mailing, TICKET, id="r")
    assert run.output == "Done."
    assert [event.key for event in site.events("r", "call_made")][:5] == [
        *("0/prompt", "0/listing", "0/request", "0.0/check", "0.1/check")
    ]
    steps = site.history("r").state.steps.values()
    assert sorted(step.node.stage for step in steps if step.result) == [
        *("close_ticket", "refund", "refund", "send_mail", "support"),
        *["support.check"] * 2,
        *["support.model"] * 3,
        *("support.prompt", "support.tools"),
    ]


async def test_the_calls_of_one_reply_run_side_by_side_with_keys_of_their_own(site, runtime):
    site.world.set("hold refund")
    await runtime.start(refunding, TICKET, id="r")
    await site.noted("refund", 2)
    site.world.set("free refund")
    assert (await runtime.wait("r")).output == "Done."
    assert len({note.split()[-1] for note in site.world.notes("refund")}) == 2


async def test_a_later_failure_undoes_the_calls_that_the_model_made(site, runtime):
    site.world.set("fail close")
    assert error_of(await runtime.run(refunding, TICKET)) == ("failed", "close_ticket", "exception")
    assert sorted(site.world.notes("undo")) == ["undo refund A1", "undo refund A2"]


async def test_a_cancel_in_the_middle_undoes_them(site, runtime):
    site.world.set("hold refund")
    await runtime.start(refunding, TICKET, id="r")
    await site.noted("refund", 2)
    await runtime.cancel("r", by="test")
    assert (await runtime.wait("r")).status == "cancelled"
    assert sorted(site.world.notes("undo")) == ["undo refund A1", "undo refund A2"]
    assert site.world.notes("request") == ["request 0"]


async def slow_instructions(ctx: RunContext) -> str:
    if ctx.run_step > 1:
        world().note("instructions")
        await world().wait_until("free instructions")
    return "Help."


pondering = support(TWO, "Done.", instructions=slow_instructions)


async def test_a_cancel_between_two_calls_undoes_them_and_the_next_is_not_made(site, runtime):
    await runtime.start(pondering, TICKET, id="r")
    await site.noted("instructions")
    analysis = RunAnalysis(site.history("r"))
    shown = NodeStates(analysis, defaultdict(list)).state_of(analysis.state.steps["support"])
    assert shown == ("running", "running")
    await runtime.cancel("r")
    assert (await runtime.wait("r", ended=True)).status == "cancelled"
    site.world.set("free instructions")
    await runtime.run(refunding, TICKET)  # which gives the cancelled agent time to go on
    assert len(site.world.notes("undo refund")) == 2
    assert "1/request" not in [event.key for event in site.events("r", "call_made")]


async def test_after_an_irreversible_tool_a_failure_leaves_the_run_stuck_at_it(site, runtime):
    site.world.set("fail close")
    assert error_of(await runtime.run(mailing, TICKET, id="r")) == (
        "stuck",
        "send_mail",
        "in_doubt",
    )
    assert not site.world.notes("undo")
    await runtime.resolve("r", "send_mail", undone=True, by="test")
    assert error_of(await runtime.wait("r")) == ("failed", "close_ticket", "exception")
    assert len(site.world.notes("undo")) == 2


async def test_an_approval_outlives_its_worker_and_nothing_is_worked_out_again(site):
    async with site.runtime(asking) as runtime:
        assert (await runtime.run(asking, TICKET, id="r")).status == "waiting"
    async with site.runtime(asking) as runtime:
        [question] = await runtime.inbox()
        assert (question.owner, question.text) == ("supervisors", "May 'support' call 'refund'?")
        [shown] = question.about
        assert (shown["tool"], shown["arguments"]) == ("refund", {"order": "A1", "amount": 500})
        assert shown["turns"][0] == {"from": "user", "text": "Help"}
        assert not site.world.notes("refund")
        await runtime.answer(question.id, {"approved": True}, by="test")
        assert (await runtime.wait("r")).output == "refunded 500"
    assert heads(site, "") == ["check A1", "prompt", "refund A1", "request 0", "request 1"]


async def test_a_refused_approval_calls_nothing_and_the_model_is_told_the_note(site, runtime):
    await runtime.run(asking, TICKET, id="r")
    [question] = await runtime.inbox()
    await runtime.answer(question.id, {"approved": False, "note": "Offer a voucher."}, by="test")
    output = (await runtime.wait("r")).output
    assert output == "The call was not approved, and was not made. Offer a voucher."
    assert not site.world.notes("refund")


async def test_silence_refuses(site):
    async with site.runtime(asking) as runtime:
        await runtime.run(asking, TICKET, id="r")
        site.clock.skip(3601)
        assert "Nobody answered in time" in (await runtime.wait("r", ended=True)).output
    assert not site.world.notes("refund")


@pytest.mark.servers
async def test_a_kill_in_a_request_repeats_that_request_alone(site):
    site.world.set("kill request 2")
    await site.spawn(mailing, start={"r": {"text": "Help"}}).killed()
    async with site.runtime(mailing) as runtime:
        assert (await runtime.wait("r")).output == "Done."
    assert heads(site, "request") == ["request 0", "request 1", "request 2", "request 2"]
    assert (heads(site, "refund"), heads(site, "mail")) == (["refund A1", "refund A2"], ["mail c"])


@pytest.mark.servers
async def test_a_kill_in_an_irreversible_tool_stops_the_run_until_its_result_is_given(site):
    site.world.set("kill mail")
    await site.spawn(mailing, start={"r": {"text": "Help"}}).killed()
    async with site.runtime(mailing) as runtime:
        assert error_of(await runtime.wait("r")) == ("stuck", "send_mail", "in_doubt")
        await runtime.resolve("r", "send_mail", result="sent", by="test")
        assert (await runtime.wait("r")).output == "Done."
    assert site.world.notes("mail") == ["mail c"]


@pytest.mark.servers
async def test_two_workers_share_the_steps_of_many_loops(site):
    site.spawn(mailing)
    await site.noted("worker ready")
    async with site.runtime(mailing) as runtime:
        runs = await asyncio.gather(*(runtime.run(mailing, TICKET) for _ in range(8)))
    assert [run.output for run in runs] == ["Done."] * 8
    assert [len(site.world.notes(kind)) for kind in ("request", "refund", "mail")] == [24, 16, 8]
