"""The dry drill, replay, fork, bisect, diff and check on runs with an agent loop."""

from typing import Annotated

import pytest
from pydantic import Field
from pydantic_ai import Agent, ApprovalRequired, RunContext
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.native_tools import WebSearchTool

from podwall import Records, Ref, Runtime, agent_loop, agent_stage, ask, each, pipeline, stage, tool
from podwall.define.pipeline import program_of
from podwall.investigate import deploys
from podwall.investigate.bisect import bisect
from podwall.investigate.diff import diff_runs
from podwall.investigate.drill import drill
from podwall.investigate.replay import replay
from podwall.ledger import history
from tests.investigate.harness import Harness
from tests.loops.desk import (
    SHOP,
    TICKET,
    Shop,
    Ticket,
    add_note,
    close,
    desk_of,
    enter,
    look_up,
    refund,
    support_with,
    text_of,
)
from tests.loops.scripted import Script, call

LOOK, NOTE, MAIL = (
    call("look_up", order="A1"),
    call("add_note", text="n"),
    call("send_mail", to="c"),
)
SMALL, LARGE = call("refund", order="A1", amount=5), call("refund", order="A2", amount=500)


def told(messages):
    return " | ".join(str(part.content) for part in messages[-1].parts)


def desk(*replies, **options):
    return desk_of(support_with(Script(*replies), **options))


def helper(*replies, own=(), tools=(), name="helper"):
    agent = Agent(Script(*replies), tools=own)
    return agent_loop(agent, name=name, prompt=text_of, at_most=5, tools=tools)


class Desk(Harness):
    async def run(self, pipeline, id="r", answer=None, value=TICKET):
        run = await self.runtime.run(pipeline, value, id=id)
        if answer is not None:
            [question] = await self.runtime.inbox()
            await self.runtime.answer(question.id, answer, by="ann")
            run = await self.runtime.wait(id)
        self.world.calls.clear()
        return run

    async def replay(self, pipeline, *run_ids, stage=None):
        programs, resources = [program_of(pipeline)], {SHOP: self.world}
        return await replay(self.database, programs, run_ids or ["r"], stage, resources=resources)

    async def loop(self, pipeline, stage=None):
        """The replay of the run's first loop."""
        steps = (await self.replay(pipeline, stage=stage))["steps"]
        return next(step for step in steps if step["kind"] == "agent")


@pytest.fixture
async def site():
    shop = Shop()
    async with Runtime(":memory:", engine="local", resources={SHOP: shop}) as runtime:
        yield Desk(runtime, shop)


def fates(step):
    return [(one["tool"], one["fate"]) for one in step["calls"]]


@stage(irreversible=True)
async def pay(order: str) -> str:
    enter()
    return "paid"


@pipeline
def settle(order: Ref[str]) -> Ref[str]:
    return close(pay(order))


@pipeline
def research(order: Ref[str]) -> Ref[str]:
    return look_up(look_up(order))


@pipeline
def consult(order: Ref[str]) -> Ref[str]:
    return ask("legal", "Well?", order, answer=str)


def test_the_dry_drill_tells_the_model_of_a_failed_tool_and_warns_of_an_irreversible_one():
    found = drill(program_of(desk()).outline)
    outcomes = {(one["node"], one["mishap"]): one for one in found["outcomes"]}
    mail = "support.tool.send_*"
    assert {node for node, _ in outcomes} == {
        *("support", "look_up", "refund", mail, "support.model", "close")
    }
    failed = outcomes["refund", "fails"]
    assert (failed["status"], failed["told"], failed["undone"]) == (
        "completed",
        "support",
        ["refund"],
    )
    assert outcomes[mail, "refuses"]["told"] == "support"
    assert outcomes[mail, "times_out"]["stuck_at"] == [mail]
    assert outcomes["support.model", "fails"]["after"] == [mail]
    assert found["hazards"] == []
    warnings = {one["kind"]: one for one in found["warnings"]}
    assert warnings.keys() == {"agent_loop", "irreversible_tool", "endless_wait"}
    assert "at least once, and is never undone" in warnings["agent_loop"]["text"]
    assert warnings["irreversible_tool"]["nodes"] == ["support", "support.model", "close"]


def test_in_the_dry_drill_a_failed_request_undoes_the_tools_and_silence_refuses():
    loop = helper(tools=[tool(refund, given=["ticket"], ask="boss", ask_timeout=60)])
    found = drill(program_of(desk_of(loop)).outline)["outcomes"]
    ends = {(o["node"], o["mishap"]): (o["status"], o["told"], o["undone"]) for o in found}
    assert ends["helper.model", "fails"] == ("failed", None, ["refund"])
    assert ends["helper.approval", "times_out"] == ("completed", "helper", [])


def test_a_hazard_inside_one_tool_or_before_the_loop_is_still_one():
    loop = helper(tools=[settle])

    @pipeline
    def early(ticket: Ref[Ticket]) -> Ref[str]:
        return loop.after(pay(Ref.of("A1")))(ticket)

    hazards = {one["node"]: one["nodes"] for one in drill(program_of(early).outline)["hazards"]}
    assert hazards == {"pay": ["helper", "helper.model"], "settle.pay": ["settle.close"]}


async def test_replay_asks_todays_model_and_serves_equal_calls_wherever_they_come(site):
    await site.run(desk(LOOK, [SMALL, NOTE], MAIL, "Done."))
    before = site.ask(lambda tx, run: len(run.entries), "r")

    def shouted(ticket: Ticket) -> str:
        return ticket.text.upper()

    model = Script([MAIL, SMALL], [NOTE, LOOK], "Done.")
    found = await site.replay(desk_of(support_with(model, prompt=shouted)))
    assert [(one["step"], one["verdict"]) for one in found["steps"]] == [
        *(("support", "same"), ("close", "skipped"))
    ]
    assert model.messages[0].parts[0].content == "HELP"
    assert model.told == ["sent", "refunded 5", "noted n", "A1 is late"]
    assert site.world.calls == []
    assert site.ask(lambda tx, run: len(run.entries), "r") == before


async def test_another_output_alone_is_a_change_but_no_other_action(site):
    await site.run(desk(SMALL, "Done."))
    step = await site.loop(desk(SMALL, "All done."))
    assert (step["verdict"], step["flipped"]) == ("changed", False)
    assert step["changes"] == [{"path": "", "before": "Done.", "after": "All done."}]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (SMALL, "compensable or irreversible"),  # each recorded call serves once
        (call("refund", order="A1", amount=6), "compensable or irreversible"),
        (call("send_mail", to="d"), "compensable or irreversible"),
        (call("settle", order="A1"), "compensable or irreversible"),
        (LARGE, "approval of supervisors"),
        (call("consult", order="A1"), "waits for a person"),
    ],
)
async def test_it_stops_at_the_first_other_call_with_an_effect_even_if_named(site, other, reason):
    await site.run(desk(SMALL, MAIL, "Done."))
    step = await site.loop(desk(SMALL, other, MAIL, "Done.", more=[settle, consult]), "support")
    assert fates(step) == [("refund", "same"), (other[0], "stopped"), ("send_mail", "unreached")]
    assert step["calls"][1]["arguments"] == other[1]
    assert reason in step["after"]["stopped"]
    assert (step["verdict"], step["flipped"], site.world.calls) == ("changed", True, [])
    assert await site.runtime.inbox() == []


@pytest.mark.parametrize(
    ("replies", "made"),
    [
        ([NOTE], "add_note"),
        ([call("inner", ticket={"text": "Hi"})], "add_note"),
        ([SMALL, LOOK], "look_up"),  # it may act on the refund
    ],
)
async def test_a_call_that_may_have_an_effect_is_made_only_if_the_loop_is_named(
    site, replies, made
):
    await site.run(desk(SMALL, "Done."))
    today = desk(*replies, "Done.", more=[helper(NOTE, "Noted.", own=[add_note], name="inner")])
    assert "--stage calls it" in (await site.loop(today))["after"]["stopped"]
    assert site.world.calls == []
    assert (await site.loop(today, "support"))["after"] == {"result": "Done."}
    assert site.world.calls == [made]


async def test_other_calls_of_plain_stages_and_pipelines_are_made(site):
    await site.run(desk(SMALL, "Done."))
    step = await site.loop(desk([LOOK, call("research", order="B")], told, more=[research]))
    assert step["after"] == {"result": "A1 is late | B is late is late"}
    assert fates(step) == [("look_up", "new"), ("research", "new"), ("refund", "dropped")]


async def test_recorded_pipelines_loops_and_failures_are_served_whole(site):
    more = [settle, helper(NOTE, "Noted.", own=[add_note], name="inner")]
    calls = [call("settle", order="A1"), call("inner", ticket={"text": "Hi"})]
    pipeline = desk([*calls, call("look_up", order="gone")], told, more=more)
    assert "may have had its effect" in (await site.run(pipeline)).output
    steps = (await site.replay(pipeline))["steps"]
    assert [(one["stage"], one["verdict"]) for one in steps if one["kind"] == "agent"] == [
        *(("support", "same"), ("inner", "same"))
    ]
    assert site.world.calls == []


async def test_todays_check_is_applied_to_a_recorded_call(site):
    await site.run(desk(SMALL, "Done."))
    step = await site.loop(desk(SMALL, "Done.", check=lambda ticket, order, amount: "Never."))
    assert fates(step) == [("refund", "blocked")]
    assert (step["verdict"], step["calls"][0]["reason"]) == ("changed", "Never.")


@pytest.mark.parametrize(("approved", "fate"), [(True, "same"), (False, "refused")])
async def test_a_recorded_answer_counts_for_the_equal_call_alone(site, approved, fate):
    await site.run(desk(LARGE, told), answer={"approved": approved, "note": "Hm."})
    step = await site.loop(desk(["Let me see.", LARGE], told))
    assert (step["verdict"], fates(step)) == ("same", [("refund", fate)])
    step = await site.loop(desk(call("refund", order="A2", amount=501), told))
    assert step["after"] == {"stopped": "refund needs the approval of supervisors"}


async def test_a_tool_that_asked_for_its_own_approval_is_served_as_one_call(site):
    async def close_account(ctx: RunContext[None]) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "closed"

    pipeline = desk_of(helper(call("close_account"), told, own=[close_account]))
    await site.run(pipeline, answer={"approved": True})
    step = await site.loop(pipeline)
    assert (step["verdict"], fates(step)) == ("same", [("close_account", "same")])


async def test_a_new_default_leaves_a_call_equal(site):
    @stage(name="look_up", irreversible=True)
    def deeper(order: str, depth: int = 1) -> str:
        raise AssertionError

    await site.run(desk_of(helper(LOOK, told, tools=[look_up])))
    assert (await site.loop(desk_of(helper(LOOK, told, tools=[deeper]))))["verdict"] == "same"


async def test_a_result_that_todays_contract_cannot_read_is_an_error(site):
    @stage(name="look_up")
    def counted(order: str) -> int:
        raise AssertionError

    await site.run(desk_of(helper(LOOK, told, tools=[look_up])))
    step = await site.loop(desk_of(helper(LOOK, told, tools=[counted])))
    assert step["after"]["error"]["kind"] == "incompatible"


async def test_a_loop_that_refuses_its_input_as_it_did_is_no_change(site):
    @stage
    async def summarise(ticket: Ticket) -> str:
        return "too long"

    def prompt(text: Annotated[str, Field(max_length=3)]) -> str:
        return text

    loop = agent_loop(Agent(Script("Done.")), name="support", prompt=prompt, at_most=1)

    @pipeline
    def picky(ticket: Ref[Ticket]) -> Ref[str]:
        return loop(summarise(ticket))

    await site.run(picky)
    step = await site.loop(picky)
    assert step["verdict"] == "same"
    assert "refused version 1 from 'summarise'" in step["after"]["error"]["message"]


async def test_a_replayed_tool_sees_records_as_they_were_and_changes_none(site):
    counts = Records("counts", int)

    @stage
    async def bump() -> int:
        return await counts.aupdate("n", lambda n: (n or 0) + 1)

    await site.run(desk("Done."))
    await site.runtime.update_record(counts, "n", lambda _: 7)
    step = await site.loop(desk(call("bump"), call("bump"), told, more=[bump]))
    assert (step["after"], await site.runtime.read_record(counts, "n")) == ({"result": "2"}, 7)


async def test_a_loop_that_failed_in_a_capped_pipeline_in_an_each_is_replayed(site):
    def batch(*replies, tokens=100_000):
        loop = support_with(Script(*replies))

        @pipeline(tokens=tokens)
        def one(ticket: Ref[Ticket]) -> Ref[str]:
            return loop(ticket)

        @pipeline
        def many(tickets: Ref[list[Ticket]]) -> Ref[list[str]]:
            return each(tickets, one)

        return many

    assert (await site.run(batch(LOOK), value=[TICKET])).error.kind == "limit"
    step = await site.loop(batch(LOOK, "Done."))
    assert (step["before"]["error"]["kind"], step["after"]) == ("limit", {"result": "Done."})
    assert (await site.loop(batch("Done.", tokens=10)))["after"]["error"]["kind"] == "limit"


async def test_a_loop_is_compared_with_the_agent_stage_that_it_was(site):
    plain = desk_of(agent_stage(Agent(Script("Done.")), name="support", prompt=text_of))
    await site.run(plain)
    assert fates(await site.loop(desk(SMALL, "Done."))) == [("refund", "stopped")]
    await site.run(desk("Done."), id="looped")
    [step, _] = (await site.replay(plain, "looped"))["steps"]
    assert step["reason"] == "today's code does not have it as an agent loop"


async def test_a_loop_whose_provider_runs_tools_is_not_replayed_unasked(site):
    await site.run(desk("Done."))
    agent = Agent(Script("Done."), capabilities=[NativeTool(WebSearchTool())])
    step = await site.loop(desk_of(agent_loop(agent, name="support", prompt=text_of, at_most=2)))
    assert step["reason"] == "its tools may have effects; --stage calls it"


@pytest.mark.parametrize("name", ["add_note", "support.model", "support.prompt"])
async def test_a_step_inside_the_agent_is_not_replayed_alone(site, name):
    await site.run(pipeline := desk(NOTE, "Done."))
    steps = (await site.replay(pipeline, stage=name))["steps"]
    assert {(one["stage"], one["reason"]) for one in steps} == {
        (name, "it runs only inside the agent of support")
    }


def step_of(site, stage, nth=0):
    steps = site.ask(lambda tx, run: run.state.steps.values(), "r")
    return [step.id for step in steps if step.node.stage == stage][nth]


def risks(plan):
    return [(one["tool"] or one["step"].split("[")[0], one["fate"]) for one in plan["effects"]]


async def test_a_fork_from_after_a_loop_reuses_it_whole(site):
    await site.run(desk([SMALL, NOTE, LARGE], MAIL, "Done."), answer={"approved": True})
    model = Script("Never asked.")
    plan, run = await site.fork(desk_of(support_with(model)), "close")
    assert (run.output, model.requests, site.world.calls) == ("Done.", [], [])
    assert {fate for _, fate in risks(plan)} == {"reused"}
    assert [one["handed_to"] for one in plan["effects"]] == [[], [], []]


async def test_a_fork_from_a_request_reuses_what_came_before_and_goes_on(site):
    await site.run(desk([SMALL, NOTE], MAIL, "Done."))
    model = Script("unused", "unused", LOOK, "Done again.")
    _, run = await site.fork(desk_of(support_with(model)), step_of(site, "support.model", 2))
    assert (run.output, model.requests, site.world.calls) == ("Done again.", [2, 3], ["look_up"])
    assert model.told == ["refunded 5", "noted n", "sent", "A1 is late"]


async def test_a_fork_from_an_own_tool_calls_it_again_or_takes_its_result(site):
    await site.run(pipeline := desk(SMALL, [NOTE, LOOK], told))
    _, run = await site.fork(pipeline, "add_note")
    assert (run.output, site.world.calls) == ("noted n | A1 is late", ["add_note"])
    _, run = await site.fork(pipeline, "add_note", change="set")
    assert (run.output, site.world.calls) == ("set | A1 is late", ["add_note"])


@pytest.mark.parametrize("start", ["input", "support", "support.model", "look_up"])
async def test_a_fork_repeats_no_tool_unasked(site, start):
    await site.run(pipeline := desk(LOOK, SMALL, NOTE, MAIL, "Done."))
    plan, run = await site.fork(pipeline, start)
    assert (run, site.world.calls) == (None, [])
    assert risks(plan) == [
        *(("refund", "repeated"), ("send_mail", "repeated"), ("add_note", "may_repeat"))
    ]
    assert (await site.fork(pipeline, start, force=True))[1].output == "Done."


async def test_a_fork_of_a_fork_knows_of_the_own_tool_that_the_first_run_called(site):
    await site.run(pipeline := desk(NOTE, "Done."))
    await site.fork(pipeline, "close", id="f")
    plan, run = await site.fork(pipeline, "support", run="f")
    assert (run, risks(plan), plan["effects"][0]["run"]) == (
        None,
        [("add_note", "may_repeat")],
        "r",
    )


@pytest.mark.servers  # it is slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_shut", [False, True])
async def test_a_fork_from_any_step_is_refused_or_repeats_no_effect(site, stream, is_shut):
    inner = helper(NOTE, "Noted.", own=[add_note], name="inner")
    first = [call("look_up", order="gone"), SMALL, call("refund", order="B", amount=1)]
    second = [LARGE, call("inner", ticket={"text": "Hi"}), call("refund", order="A1")]
    pipeline = desk(first, second, [NOTE, LOOK], "Done.", more=[inner], stream=stream)
    site.world.is_shut = is_shut
    await site.run(pipeline, answer={"approved": False})
    site.world.is_shut = False
    assert (await site.loop(pipeline))["verdict"] == "same"
    started = 0
    for step in site.ask(lambda tx, run: list(run.state.steps.values()), "r"):
        site.world.calls.clear()
        _, run = await site.fork(pipeline, step.id)
        if run is not None:
            started += 1
            assert run.output == "Done." or run.status == "waiting", step.id
            assert len(site.world.refunds) <= 1, step.id
            assert site.world.calls.count("add_note") <= (step.node.stage == "add_note"), step.id
    assert started > 3 or is_shut


def down(messages):
    raise ConnectionError("The provider is down")


async def test_the_advice_after_a_failed_request_works_and_lets_no_own_tool_run(site):
    await site.run(desk(NOTE, SMALL, down))
    replaying, forking = (one["command"].split() for one in site.why()["next"])
    assert replaying == ["podwall", "replay", "APP", "r"]
    names = [word.strip("'") for word in forking[5::2]]
    _, run = await site.fork(desk(NOTE, SMALL, "Done."), *names)
    assert (run.output, site.world.calls) == ("Done.", ["refund"])


async def test_the_advice_says_that_a_fork_may_repeat_a_kept_effect(site):
    await site.run(desk(SMALL, MAIL, down))
    await site.runtime.resolve("r", "send_mail", keep=True, by="bo")
    await site.runtime.wait("r")
    assert site.why()["next"][-1]["reason"].endswith("needs --force if that repeats send_mail")


async def test_a_fork_from_a_call_reuses_its_check_and_one_from_the_check_does_not(site):
    await site.run(desk(SMALL, down))
    stricter = desk(SMALL, told, check=lambda ticket, order, amount: "Not today.")
    _, run = await site.fork(stricter, step_of(site, "support.check", 0))
    assert (run.output.endswith("Not today."), site.world.calls) == (True, [])
    _, run = await site.fork(stricter, "refund")
    assert (run.output, site.world.calls) == ("refunded 5", ["refund"])


async def test_a_stage_after_a_loop_only_may_take_the_result_of_its_tool(site):
    await site.run(pipeline := desk(SMALL, "Done."))
    reason = (await site.replay(pipeline))["steps"][-1]["reason"]
    assert reason.startswith("it may take the result of refund")


async def test_bisect_names_the_tool_and_calls_nothing(site):
    await site.run(desk(LOOK, NOTE, "Done."))
    check = lambda versions: all(one["data"] != "noted n" for one in versions)  # noqa: E731
    first = site.ask(bisect, "r", check=check)["first"]
    assert (first["tool"], first["role"], site.world.calls) == ("add_note", "tool", [])


async def test_diff_finds_the_reply_at_which_two_conversations_part(site):
    await site.run(desk([LOOK, NOTE], SMALL, "Done."))
    await site.run(desk([LOOK, NOTE], SMALL, "Done."), id="same")
    await site.run(desk([LOOK, NOTE], MAIL, "Mailed."), id="other")
    assert {one["verdict"] for one in site.ask(diff_runs, "r", "same")["steps"]} == {"same"}
    steps = site.ask(diff_runs, "r", "other")["steps"]
    [root] = [one for one in steps if one["verdict"] == "diverged"]
    assert root["step"] == step_of(site, "support.model", 1)
    assert "send_mail" in str(root["changes"]) and "timestamp" not in str(root["changes"])


async def test_check_replays_no_agent_and_says_so_and_finds_a_tool_that_is_gone(site):
    await site.run(desk(LARGE, "Done."))
    model = Script("Another.")
    with site.database.read() as tx:
        edited = deploys.check(tx, [program_of(desk_of(support_with(model)))])
        without = deploys.check(tx, [program_of(desk_of(helper(name="support")))])
        assert history.load(tx, "r").summary.status == "waiting"
    assert (edited.ok, model.requests) == (True, [])
    assert "No agent was replayed" in edited.warnings[0]
    assert [one.run for one in without.stranded] == ["r"]
