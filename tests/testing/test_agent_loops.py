"""Agent loops in a Sandbox and in the live drill."""

import asyncio
from typing import Literal

import pytest
from mcp.server import MCPServer
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput, PromptedOutput, Tool
from pydantic_ai.mcp import MCPToolset

from podwall import InputError, PodwallError, Ref, Retry, agent_loop, pipeline, stage, tool
from podwall.testing import DrillError, Sandbox, drill
from tests.loops.desk import (
    SHOP,
    TICKET,
    Shop,
    Ticket,
    add_note,
    close,
    desk_of,
    look_up,
    refund,
    support_with,
    text_of,
)
from tests.loops.scripted import Script

support = support_with()
desk = desk_of(support)
SMALL, LARGE = (("refund", {"order": "A1", "amount": amount}) for amount in (5, 500))
MAIL, NOTE = ("send_mail", {"to": "c"}), ("add_note", {"text": "n"})


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def sandbox():
    with Sandbox(resources={SHOP: Shop()}) as sandbox:
        yield sandbox


def shop_of(sandbox):
    return sandbox._resources[SHOP]


def told_after(sandbox, call, loop=support):
    """What the model is told of one call."""
    sandbox.override(f"{loop.name}.model", lambda told: call if told == ["Help"] else str(told[0]))
    return sandbox.call(loop, TICKET)


def with_agent(agent, *tools, **options):
    return agent_loop(agent, name="helper", prompt=text_of, at_most=4, tools=tools, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_a_script_needs_no_key_and_each_run_follows_it_from_the_start(sandbox, stream):
    loop = support_with(stream=stream)
    also = (refund, {"order": "A2", "amount": 7})
    sandbox.script(loop, ["One moment.", SMALL, also], (add_note, {"text": "n"}), MAIL, "Done.")
    assert [sandbox.run_sync(desk_of(loop), TICKET).output for _ in range(2)] == ["Done."] * 2
    assert sorted(shop_of(sandbox).refunds.values()) == [5, 5, 7, 7]
    assert [call.stage for call in sandbox.calls][:9] == [
        *("support.model", "refund", "refund", "support.model", "add_note"),
        *("support.model", "send_mail", "support.model", "close"),
    ]


class Yes(BaseModel):
    why: str


class No(BaseModel):
    but: str


@pytest.mark.parametrize(
    ("output_type", "output"),
    [
        (Yes, Yes(why="w")),
        ([Yes, No, str], No(but="w")),
        ([Yes, No, str], "text"),
        ([Yes, int], 3),
        (list[str], ["a", "b"]),
        (Literal["a", "b"], "b"),
        (NativeOutput(int), 3),
        (NativeOutput(Yes), Yes(why="w")),
        (PromptedOutput([Yes, No, int]), No(but="w")),
        (PromptedOutput([Yes, No, int]), 3),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_any_other_value_is_the_structured_output(sandbox, output_type, output, stream):
    agent = Agent("openai:gpt-5", output_type=output_type, defer_model_check=True)
    loop = with_agent(agent, stream=stream)
    sandbox.script("helper", output)
    assert sandbox.call(loop, TICKET) == output


def test_an_override_of_the_agent_holds_around_a_run(sandbox):
    agent = Agent("openai:gpt-5", defer_model_check=True)
    with agent.override(model=Script("From the override.")):
        assert sandbox.call(with_agent(agent), TICKET) == "From the override."


def test_the_last_reply_repeats_until_the_bound(sandbox):
    sandbox.script(support, NOTE)
    with pytest.raises(PodwallError, match=r"Agent loop 'support' failed at .* at_most=6"):
        sandbox.call(support, TICKET)


def test_reply_answers_approvals_in_order(sandbox):
    sandbox.reply("supervisors", {"approved": False, "note": "Too much."}, {"approved": True})
    assert told_after(sandbox, LARGE).endswith("was not made. Too much.")
    assert told_after(sandbox, LARGE) == "refunded 500"


def test_reply_answers_for_the_pipelines_owner_where_the_agent_wants_approval(sandbox):
    loop = with_agent(Agent(Script(), tools=[Tool(add_note, requires_approval=True)]))
    sandbox.script(loop, NOTE, "Done.")
    sandbox.reply("desk", {"approved": True})
    assert sandbox.run_sync(desk_of(loop), TICKET).output == "Done."
    assert shop_of(sandbox).calls == ["add_note"]


@pytest.mark.parametrize("call", [SMALL, NOTE])
@pytest.mark.parametrize(("fault", "words"), [("fail", "injected fault"), ("time_out", "timeout")])
def test_a_fault_strikes_a_tool_by_its_name_and_the_model_is_told(sandbox, call, fault, words):
    getattr(sandbox, fault)(call[0])
    assert words in told_after(sandbox, call)
    assert shop_of(sandbox).calls == []


def test_a_fault_at_a_pipeline_that_is_a_tool_spares_the_same_stage_outside_it(sandbox):
    @pipeline
    def research(order: Ref[str]) -> Ref[str]:
        return look_up(order)

    loop = support_with(more=[research])
    sandbox.fail(research)
    assert "injected fault" in told_after(sandbox, ("research", {"order": "A1"}), loop)
    assert told_after(sandbox, ("look_up", {"order": "A1"}), loop) == "A1 is late"


def test_a_fault_spares_the_other_tools_of_the_same_node(sandbox):
    def other() -> str:
        return "fine"

    sandbox.fail(add_note)
    loop = with_agent(Agent(Script(), tools=[add_note, other]))
    assert told_after(sandbox, ("other", {}), loop) == "fine"


def test_a_crash_repeats_a_plain_tool_and_leaves_an_irreversible_one_in_doubt(sandbox):
    sandbox.crash("add_note", after=True)
    sandbox.crash("send_mail", after=True)
    sandbox.script(support, NOTE, MAIL, "Done.")
    run = sandbox.run_sync(desk, TICKET)
    assert (run.status, run.error.stage, run.error.kind) == ("stuck", "send_mail", "in_doubt")
    assert shop_of(sandbox).calls == ["add_note", "add_note", "send_mail"]


def test_the_compensation_of_an_own_tool_can_be_struck(sandbox):
    loop = with_agent(Agent(Script(), tools=[add_note]), tool("add_*", compensate=lambda: None))
    sandbox.script(loop, NOTE, "Done.")
    sandbox.fail(close)
    sandbox.fail("add_note", undoing=True)
    run = sandbox.run_sync(desk_of(loop), TICKET)
    assert (run.status, run.error.stage, run.error.kind) == ("stuck", "add_note", "compensation")


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_is_struck_loses_no_place_in_the_script(sandbox, stream):
    loop = support_with(retry=Retry(attempts=3), stream=stream)
    sandbox.script(loop, SMALL, "Done.")
    sandbox.fail("support.model", times=1, after=True)
    sandbox.time_out("support.model", times=1)
    sandbox.crash("support.model", after=True)
    assert sandbox.call(loop, TICKET) == "Done."
    assert [call.attempt for call in sandbox.calls if "model" in call.stage] == [1, 2, 3, 3, 1]
    assert shop_of(sandbox).calls == ["refund"]


async def async_fake(to):
    return f"faked {to}"


@stage
def stage_fake(to: str) -> str:
    return f"faked {to}"


@pytest.mark.parametrize("fake", [lambda to: f"faked {to}", async_fake, stage_fake])
def test_the_fake_of_an_own_tool_gets_its_arguments(fake):
    shop = Shop()
    with Sandbox(resources={SHOP: shop}, overrides={"send_mail": fake}) as sandbox:
        assert told_after(sandbox, MAIL) == "faked c"
    assert shop.mails == []


def with_server():
    server, tickets = MCPServer("tracker"), []

    @server.tool()
    def open_ticket(title: str) -> str:
        tickets.append(title)
        return "opened"

    return with_agent(Agent(Script(), toolsets=[MCPToolset(server)])), tickets


def test_an_mcp_tool_is_faulted_faked_and_listed_by_its_name(sandbox):
    (loop, tickets), call = with_server(), ("open_ticket", {"title": "t"})
    sandbox.fail("open_ticket", times=1, after=True)
    assert "may have had its effect" in told_after(sandbox, call, loop)
    sandbox.override("open_ticket", lambda title: f"faked {title}")
    assert told_after(sandbox, call, loop) == "faked t"
    assert tickets == ["t"]
    assert [call.stage for call in sandbox.calls].count("open_ticket") == 2


@pytest.mark.parametrize("loop", [support, with_server()[0]])
@pytest.mark.parametrize(
    "mistake",
    [
        lambda sandbox: sandbox.fail("send_male"),
        lambda sandbox: sandbox.override("send_male", print),
        lambda sandbox: sandbox.script("send_male", "Done."),
    ],
)
def test_a_misspelt_name_is_caught_and_the_real_tools_are_named(loop, mistake):
    with (
        pytest.raises(InputError, match=r"'send_male'.*(send_mail|open_ticket)"),
        Sandbox() as sandbox,
    ):
        sandbox.script(loop, "Done.")
        mistake(sandbox)
        sandbox.call(loop, TICKET)


def test_a_misspelt_tool_in_a_script_is_caught():
    with pytest.raises(InputError, match=r"'refnd'.*refund"), Sandbox() as sandbox:
        sandbox.script(support, ("refnd", {}), "Done.")
        assert sandbox.call(support, TICKET) == "Done."


def test_a_fake_model_may_call_an_unknown_tool(sandbox):
    assert "Unknown tool" in told_after(sandbox, ("refnd", {}))


def test_the_name_of_an_mcp_tool_is_no_mistake_where_the_loop_was_not_reached(sandbox):
    sandbox.override("open_ticket", print)
    sandbox.override("helper", lambda ticket: "Skipped.")
    assert sandbox.call(with_server()[0], TICKET) == "Skipped."
    sandbox._programs.check_names()


def test_a_fault_at_the_whole_loop_or_at_no_compensation_is_refused():
    with pytest.raises(InputError, match="'add_note' has none"), Sandbox() as sandbox:
        with pytest.raises(InputError, match=r"'support\.model'"):
            sandbox.fail(support)
        sandbox.fail("add_note", undoing=True)
        sandbox.script(support, "Done.")
        sandbox.call(support, TICKET)


def all_or_nothing(shop, run):
    assert len(shop.mails) <= 1
    assert len(set(shop.refunds.values())) == len(shop.refunds)
    assert run.status == "completed" or not (shop.refunds or shop.mails)


@pytest.mark.servers
def test_the_live_drill_strikes_every_request_and_tool_call():
    delays = iter([0.0, 0.02, 0.02, 0.0] * 1000)

    async def unsteady(ticket: Ticket, order: str, amount: int) -> None:
        await asyncio.sleep(next(delays))  # so that the calls of one reply change their numbers

    loop = support_with(check=unsteady)

    def arrange(sandbox):
        sandbox.script(loop, [SMALL, LARGE, NOTE], MAIL, "Done.")
        sandbox.reply("supervisors", {"approved": True})
        return sandbox.provide(SHOP, Shop())

    report = drill(desk_of(loop), TICKET, arrange=arrange, invariant=all_or_nothing)
    alone = [trial.faults[0] for trial in report.trials if len(trial.faults) == 1]
    struck = [one.split()[0].split("[")[0] for one in alone if one.endswith("worker as it starts")]
    assert sorted(struck) == [
        *("add_note", "close", "refund", "refund", "send_mail"),
        *["support.model"] * 3,
    ]
    assert any("support.approval" in one and "cancelled" in one for one in alone)
    assert any("the compensation of refund" in str(trial) for trial in report.trials)
    assert report.unreached == ["look_up"]


def test_the_live_drill_finds_an_own_tool_that_acts_twice():
    def arrange(sandbox):
        sandbox.script(support, NOTE, "Done.")
        return sandbox.provide(SHOP, Shop())

    with pytest.raises(DrillError, match=r"If add_note in \S+ loses its worker after its effect"):
        drill(desk, TICKET, arrange=arrange, invariant=lambda shop, _: len(shop.calls) <= 1)
