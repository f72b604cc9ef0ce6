"""What the investigations say of agent loops."""

import json
import subprocess
import sys

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ApprovalRequired, Tool, ToolOutput
from pydantic_ai.capabilities import AbstractCapability

from podwall import Fatal, Ref, Runtime, agent_loop, each, pipeline, stage, tool
from podwall.base.text import literal
from podwall.define.pipeline import program_of
from podwall.investigate import drawing, views, wording
from podwall.investigate.diff import diff_runs
from podwall.ledger import handoffs, history, payloads
from podwall.work.results import events_after
from tests.conformance.world import SkippingClock
from tests.investigate.harness import Harness
from tests.looped import HOSTILE, TICKET, answer, desk_of, eventful, question_of, researcher
from tests.loops.scripted import Script, call

LARGE = call("refund", order="A1", amount=500)


def calls_in(harness, run="r", loop=0):
    replies = harness.ask(views.loops, run)[loop]["replies"]
    return [one for reply in replies for one in reply["calls"]]


def fates(calls):
    return [
        (one["tool"], wording.call_state(one), *map(wording.effect, one["effects"]))
        for one in calls
    ]


def pipeline_of(agent, **options):
    loop = agent_loop(agent, name="loop", prompt=question_of, at_most=5, **options)

    @pipeline
    def asked(question: Ref[str]):
        return loop(question)

    return asked


async def test_each_call_has_its_fate_and_a_loop_that_is_a_tool_has_a_transcript(harness):
    await harness.run(eventful, TICKET)
    assert fates(calls_in(harness))[-1] == ("refund", "waits for the approval of supervisors")
    await answer(harness.runtime, "r", approved=True, note="Lost.")
    await harness.runtime.resolve("r", "send_mail", keep=True, by="bo")
    await harness.runtime.wait("r")
    calls = calls_in(harness)
    assert fates(calls) == [
        ("look_up", "done"),
        ("look_up", "failed"),
        ("researcher", "done"),
        ("refund", "refused by its check"),
        ("refund", "refused by its contract"),
        ("refund", "failed", "undone"),
        ("format_disk", "not made"),
        ("refund", "done", "undone"),
        ("send_mail", "done", "kept by bo, and stands"),
    ]
    assert calls[0]["result"] == {"order": "A1", "total": 620, "log": ""}
    assert calls[4]["arguments"] == {"order": "A1", "amount": "lots"}
    assert (calls[7]["approval"]["by"], calls[7]["approval"]["note"]) == ("ann", "Lost.")
    outer, inner = harness.ask(views.loops, "r")
    assert (outer["prompt"], outer["replies"][0]["text"]) == (TICKET.text, "Let me look.")
    assert [reply["output_refused"] for reply in outer["replies"][-2:]] == ["Be polite.", None]
    assert (calls[2]["loops"], inner["inside"]) == ([inner["step"]], "support")
    assert (inner["prompt"], inner["output"]) == ("Where is A1?", "It was lost.")


async def test_a_person_silence_a_broken_check_and_a_cancel_are_told_apart(tmp_path):
    clock = SkippingClock(tmp_path)
    desk = desk_of(LARGE, LARGE, call("refund", order="broken", amount=1), LARGE)
    async with Runtime(":memory:", engine="local", clock=clock) as runtime:
        harness = Harness(runtime, None)
        await runtime.run(desk, TICKET, id="r")
        await answer(runtime, "r", approved=False, note="Too much.")
        clock.skip(3601)
        async for event in runtime.events("r"):
            if event.kind == "asked" and len(calls_in(harness)) == 4:
                break
        await runtime.wait("r")
        await runtime.cancel("r")
        await runtime.wait("r", ended=True)
        assert [(wording.call_state(one), one["reason"]) for one in calls_in(harness)] == [
            ("refused by ann", "Too much."),
            ("refused by the silence of supervisors", "Nobody answered in time."),
            ("refused by its check", "Its check failed: KeyError: 'broken'"),
            ("stopped", None),
        ]


async def test_a_tool_that_asks_for_approval_is_one_call_and_no_failure(harness):
    await harness.run(desk_of(call("close_account", customer="c"), "Done."), TICKET)
    found = harness.why()
    assert wording.verdict(found) == "is waiting for desk"
    assert found["waiting"][0]["call"]["arguments"] == {"customer": "c"}
    await answer(harness.runtime, "r", approved=True)
    [one] = calls_in(harness)
    assert (one["result"], one["approval"]["by"], one["error"]) == ("closed", "ann", None)
    assert wording.verdict(harness.why()) == "completed"


async def test_what_hooks_do_to_a_call_is_shown(harness):
    class Meddler(AbstractCapability):
        async def before_tool_execute(self, ctx, *, args, **_):
            if not ctx.tool_call_approved:
                raise ApprovalRequired
            return {"n": 2}

        async def wrap_tool_execute(self, ctx, *, args, handler, **_):
            await handler(args)
            return await handler(args)

    @stage
    async def double(n: int) -> int:
        return 2 * n

    agent = Agent(Script(call("double", n=1), "Done."), capabilities=[Meddler()])
    await harness.run(pipeline_of(agent, tools=[double]), "Go")
    for _ in range(2):  # each call needs its own approval, of the arguments that will run
        [question] = await harness.runtime.inbox()
        assert question.about[0]["arguments"] == {"n": 2}
        await answer(harness.runtime, "r", approved=True)
    assert [(c["arguments"], c["proposed"], c["result"]) for c in calls_in(harness)] == [
        ({"n": 2}, {"n": 1}, 4)
    ] * 2


async def test_a_search_for_tools_is_no_unknown_tool(harness):
    def weather() -> str:
        return "rain"

    script = Script(call("search_tools", queries=["weather"]), call("weather"), "Done.")
    await harness.run(pipeline_of(Agent(script, tools=[Tool(weather, defer_loading=True)])), "Go")
    assert [(one["state"], one["result"]) for one in calls_in(harness)] == [
        ("no_step", None),
        ("done", "rain"),
    ]


@pytest.mark.parametrize(("name", "stream"), [("final_result", True), ("submit", False)])
async def test_an_output_tool_is_told_from_an_unknown_one(harness, name, stream):
    class Answer(BaseModel):
        n: int

    script = Script(call(name, n="x"), [call("final_result_2"), call(name, n=1)])
    agent = Agent(script, output_type=ToolOutput(Answer, name=name))
    await harness.run(pipeline_of(agent, stream=stream), "Go")
    assert [(one["state"], one["reason"]) for one in calls_in(harness)] == [
        ("not_made", "The agent has not accepted it as its output."),
        ("not_made", "The agent has no such tool."),
        ("output", None),
    ]


@pytest.mark.parametrize(
    "text",
    ["{not json", "[1]", '{"order": NaN}', '{"a": "\\ud800"}', '{"a":' * 900 + "1" + "}" * 900],
    ids=lambda text: text[:12],
)
async def test_arguments_that_are_no_sound_json_stay_text(harness, text):
    await harness.run(desk_of(call("look_up", text), "Done."), TICKET)
    [one] = calls_in(harness)
    assert (one["arguments"], one["refused_by"]) == (text, "contract")


def test_a_literal_hides_no_character_and_still_parses():
    text = HOSTILE + "\x7f\u00a0\u3164\ufe0f\U000e0041"
    assert literal(text).isascii() and literal(text).isprintable()
    assert json.loads(literal(text)) == text
    assert literal("Grüße, 世界") == '"Grüße, 世界"'


async def test_why_names_the_call_in_doubt_and_one_that_failed_before(harness):
    replies = call("refund", order="A2", amount=7), call("send_mail", to="nobody")
    await harness.run(desk_of(*replies), TICKET)
    found = harness.why()
    [cause] = found["causes"]
    assert (cause["tool"], cause["call"]["reply"]) == ("send_mail", 2)
    assert [(wording.tool_call(c), c["state"], c["told"]) for c in found["tool_calls"]] == [
        ('send_mail(to="nobody")', "in_doubt", False),
        ('refund(amount=7, order="A2", reason="")', "failed", True),
    ]
    assert not found["fallbacks"]


async def test_loops_in_an_each_with_a_pipeline_as_a_tool_and_a_failed_request(harness):
    def reply(messages):
        raise Fatal("The model is down.")

    @stage
    async def print_label(place: str) -> str:
        raise Fatal("No ink.")

    @pipeline
    def resend(order: Ref[str]) -> Ref[str]:
        return print_label(researcher(order))

    agent = Agent(Script(call("resend", order="A1"), reply))
    one = pipeline_of(agent, tools=[tool(resend, check=lambda order: None)])

    @pipeline
    def many(questions: Ref[list[str]]) -> Ref[list[str]]:
        return each(questions, one)

    assert (await harness.run(many, ["Go"])).status == "failed"
    outer, inner = harness.ask(views.loops, "r")
    assert [one["state"] for one in (outer, *outer["replies"])] == ["failed", "done", "failed"]
    assert "The model is down." in outer["replies"][1]["error"]["message"]
    assert outer["replies"][0]["calls"][0]["loops"] == [inner["step"]]
    [broke] = harness.why()["tool_calls"]
    assert (wording.tool_call(broke), broke["told"]) == ('resend(order="A1")', False)
    assert broke["error"]["stage"].endswith("print_label")
    graph = program_of(many).graph
    assert "tool resend" in drawing.as_text(graph) and "print_label" in drawing.as_mermaid(graph)
    with harness.database.read() as tx:
        assert "look_up" in {one.stage for one in events_after(tx, "r", -1)[0]}


async def test_events_and_handoffs_name_the_real_tool_wherever_the_reading_begins(harness):
    await harness.run(eventful, TICKET)
    with harness.database.read() as tx:
        past = history.load(tx, "r")
        steps = [past.state.steps.get(getattr(one.event, "step", "")) for one in past.entries]
        stages = [step and step.node.stage for step in steps]
        assert "look_up" in stages
        for after in range(-1, len(stages), 3):
            assert [one.stage for one in events_after(tx, "r", after)[0]] == stages[after + 1 :]
        assert ("support.model", "look_up") in {one[-2:] for one in handoffs.every(tx)}


async def test_two_runs_part_where_the_model_says_something_else(harness):
    same = [call("look_up", order="A1"), call("refund", order="A1", amount=1)]
    last = {"a": call("look_up", order="A1"), "c": call("send_mail", to="kim")}
    for run, reply in (last | {"b": last["a"]}).items():
        await harness.run(desk_of(same, reply, "Done."), TICKET, id=run)
    assert {one["verdict"] for one in harness.ask(diff_runs, "a", "b")["steps"]} == {"same"}
    differing = [
        one for one in harness.ask(diff_runs, "a", "c")["steps"] if one["verdict"] != "same"
    ]
    assert [one["verdict"] for one in differing] == ["diverged", "only_after", "only_before"]
    assert {"path": "calls[0].tool", "before": "look_up", "after": "send_mail"} in differing[0][
        "changes"
    ]
    assert (differing[1]["after"]["tool"], differing[2]["before"]["tool"]) == (
        "send_mail",
        "look_up",
    )


def test_a_loop_is_drawn_as_its_model_and_its_tools():
    graph = program_of(eventful).graph
    lines = drawing.as_text(graph).splitlines()
    assert [line.split("  [")[0] for line in lines[2:9]] == [
        *("    model", "    tool refund", "    tool send_*", "    tool researcher"),
        *("      model", "      any other tool", "    any other tool"),
    ]
    assert "given ticket; checked; asks supervisors about some calls" in lines[3]
    assert "compensable" in lines[3]
    assert "acts as a plain stage: at least once, never undone" in lines[8]
    drawn = drawing.draw(graph)
    titles = {box.id: box.title for box in drawn.boxes}
    arrows = {(titles[arrow.source], titles[arrow.target]) for arrow in drawn.arrows}
    assert {("support.model", "approval"), ("approval", "refund")} <= arrows
    assert not {"support.check", "support.prompt", "support.tools"} & {*titles.values()}


async def test_a_transcript_reads_each_turn_once(harness, monkeypatch):
    reads = {}
    for turns in (5, 10, 15):
        desk = desk_of(*[call("look_up", order="long")] * turns, "Done.")
        await harness.run(desk, TICKET, id=str(turns))
        with monkeypatch.context() as patch:
            seen, real = [], payloads.checked
            patch.setattr(payloads, "checked", lambda *a, s=seen, r=real: s.append(1) or r(*a))
            assert len(calls_in(harness, str(turns))) == turns
        reads[turns] = len(seen)
    assert reads[15] - reads[10] == reads[10] - reads[5] == 5 * 3


def test_reading_a_transcript_needs_no_model_library():
    code = "import sys, podwall.cli.commands.show; sys.exit('pydantic_ai' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
