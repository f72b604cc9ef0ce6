"""What an agent can do alone, it can do in a loop, and again after a replay."""

import asyncio
import threading
from dataclasses import dataclass
from itertools import count

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CustomEvent,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.toolsets import FunctionToolset
from pydantic_ai.usage import RequestUsage

from podwall import (
    Breaker,
    DefinitionError,
    Fatal,
    Rate,
    Ref,
    Resource,
    Retry,
    Runtime,
    agent_loop,
    agent_stage,
    ask,
    context,
    each,
    orchestrator,
    pipeline,
    stage,
    tool,
)
from podwall.investigate import views
from podwall.ledger import history
from tests.conformance.site import until
from tests.loops.scripted import Script, approve, around, as_given, call
from tests.pods.triage import CASE, Verdict, member, pod_of


@stage
async def pause() -> str:
    """Does nothing, once it is approved. The wait makes the agent replay."""
    return "went on"


PAUSE = tool(pause, ask="boss")


class Answer(BaseModel):
    total: int


def refusing(status):
    def reply(messages):
        raise ModelHTTPError(status, "scripted")

    return reply


async def through_a_pause(sandbox, whole):
    run = await sandbox.run(whole, "Go")
    assert run.status == "waiting", run.error
    return await approve(sandbox, run)


async def test_tools_get_deps_and_resources_and_are_not_called_again(sandbox):
    rate, calls = Resource("rate"), []
    sandbox.provide(rate, 2)
    model = Script(call("add", n=1), call("pause"), call("add", n=2), "Done.")
    agent = Agent(model, deps_type=int, instructions=lambda ctx: f"{ctx.deps} at {rate.get()}")

    @agent.tool
    def add(ctx: RunContext[int], n: int) -> Answer:
        calls.append(context().stage)
        return Answer(total=(n + ctx.deps) * rate.get())

    run = await through_a_pause(sandbox, around(agent, deps=len, tools=[PAUSE]))
    assert run.output == "Done."
    assert (calls, model.requests) == (["add", "add"], [0, 1, 2, 3])
    assert model.told == [{"total": 6}, "went on", {"total": 8}]
    assert model.messages[-1].instructions == "2 at 2"


async def test_a_tool_gets_the_keys_of_its_arguments_in_the_model_s_order(sandbox):
    def search(sort: dict[str, int]) -> list[str]:
        return list(sort)

    model = Script(call("search", sort={"price": 1, "age": -1}), "Done.")
    whole = around(Agent(model, tools=[search]), tools=[tool("search", ask="boss")])
    await approve(sandbox, await sandbox.run(whole, "Go"))
    assert model.told == [["price", "age"]]
    assert list(model.messages[1].parts[0].args["sort"]) == ["price", "age"]


async def test_a_validator_that_would_now_accept_is_not_asked_again(sandbox):
    model = Script(call("final_result", total=1), call("pause"), call("final_result", total=2))
    agent, seen = Agent(model, output_type=Answer), []

    @agent.output_validator
    def not_the_first(answer: Answer) -> Answer:
        seen.append(answer.total)
        if len(seen) == 1:
            raise ModelRetry("Think again.")
        return answer

    run = await through_a_pause(sandbox, around(agent, tools=[PAUSE]))
    assert (run.output, seen) == (Answer(total=2), [1, 2])
    assert "Think again." in str(model.messages)


async def test_an_arguments_validator_is_not_asked_again_about_a_call_that_was_made(sandbox):
    spent = []

    def is_unspent(ctx, coupon):
        if coupon in spent:
            raise ModelRetry("Spent.")

    async def spend(coupon: str) -> str:
        spent.append(coupon)
        return "ok"

    model = Script(*[call("spend", coupon="c")] * 2, call("pause"), "Done.")
    agent = Agent(model, tools=[Tool(spend, args_validator=is_unspent)])
    assert (await through_a_pause(sandbox, around(agent, tools=[PAUSE]))).output == "Done."
    assert model.told[:2] == ["ok", "The call was refused, and was not made: Spent."]
    assert spent == ["c"]


async def test_files_and_a_tool_s_requests_to_retry_come_back_as_they_were(sandbox):
    image = BinaryContent(b"\x89PNG\xff", media_type="image/png")

    async def look(n: int) -> ToolReturn:
        if not n:
            raise ModelRetry("Not zero.")
        return ToolReturn({"podwall_outcome": n}, content=[image])

    def with_image(text: str):
        return [text, image]

    model = Script(call("look", n=0), call("look", n=1), call("pause"), "Done.")
    whole = around(Agent(model, tools=[look]), prompt=with_image, tools=[PAUSE])
    assert (await through_a_pause(sandbox, whole)).output == "Done."
    assert "Not zero." in str(model.messages[2])
    assert {"podwall_outcome": 1} in model.told
    assert str(model.messages).count(repr(image.data)) == 2


async def test_a_file_that_a_tool_returns_is_a_file_and_a_lookalike_is_not(sandbox):
    lookalike = {"kind": "image-url", "url": "http://127.0.0.1/x.png", "media_type": "image/png"}

    async def fetch(real: bool) -> object:
        return BinaryContent(b"\xff", media_type="image/png") if real else lookalike

    model = Script(call("fetch", real=True), call("fetch", real=False), "Done.")
    assert (await sandbox.run(around(Agent(model, tools=[fetch])), "Go")).output == "Done."
    assert (model.told[0].data, model.told[1]) == (b"\xff", lookalike)


async def test_the_model_is_told_a_result_by_its_aliases_as_without_a_loop(sandbox):
    class Order(BaseModel):
        order_id: str = Field(alias="orderId")

    async def find(wrapped: bool) -> object:
        orders = [Order(orderId="A1")]
        return ToolReturn(orders) if wrapped else orders

    model = Script(call("find", wrapped=False), call("find", wrapped=True), "Done.")
    await sandbox.run(around(Agent(model, tools=[find])), "Go")
    assert model.told == [[{"orderId": "A1"}]] * 2


async def test_a_check_sees_a_field_that_the_model_set_and_a_dump_would_exclude(sandbox):
    class Grant(BaseModel):
        user: str
        is_admin: bool = Field(False, alias="isAdmin", exclude=True)

    async def grant(grants: list[Grant], reason: str) -> list[bool]:
        return [one.is_admin for one in grants]

    seen, arguments = [], {"grants": [{"user": "a"}, {"user": "b", "isAdmin": True}], "reason": ""}
    model = Script(call("grant", arguments), "Done.")
    checked = tool("grant", check=lambda _, given: seen.append(given))
    await sandbox.run(around(Agent(model, tools=[grant]), tools=[checked]), "Go")
    assert (seen, model.told) == ([arguments], [[False, True]])


async def test_an_event_keeps_its_fields_if_its_class_is_defined_after_a_first_call(sandbox):
    async def plain() -> None:
        pass

    async def emitting(ctx: RunContext) -> None:
        @dataclass(kw_only=True)
        class Late(CustomEvent, name="defined_late"):
            text: str

        await ctx.emit(Late(text="its own field"))

    model = Script(call("plain"), call("emitting"), "Done.")
    run = await sandbox.run(around(Agent(model, tools=[plain, emitting])), "Go")
    detail = await sandbox._read(lambda tx: views.detail(tx, history.load(tx, run.id)))
    assert "its own field" in str(detail["versions"])


async def test_a_tool_that_the_agent_has_lost_since_is_replayed_from_the_record(tmp_path):
    async def old_tool() -> str:
        return "old"

    model = Script(call("old_tool"), call("pause"), "Done.")
    async with Runtime(tmp_path / "ledger.db") as runtime:
        run = await runtime.run(around(Agent(model, tools=[old_tool]), tools=[PAUSE]), "Go")
    later = around(Agent(model, instructions="New."), tools=[PAUSE])
    async with Runtime(tmp_path / "ledger.db", serve=[later]) as runtime:
        assert (await approve(runtime, run)).output == "Done."
    assert (model.requests, model.told) == ([0, 1, 2], ["old", "went on"])
    assert [one.name for one in model.offered] == ["pause"]


async def test_a_tool_added_by_a_deploy_strands_no_run_and_is_not_called_in_it(tmp_path):
    @stage
    async def new_tool() -> str:
        raise AssertionError

    model = Script(call("new_tool"), call("pause"), call("new_tool"), "Done.")
    async with Runtime(tmp_path / "ledger.db") as runtime:
        run = await runtime.run(around(Agent(model), tools=[PAUSE]), "Go")
    later = around(Agent(model), tools=[PAUSE, new_tool])
    async with Runtime(tmp_path / "ledger.db", serve=[later]) as runtime:
        assert (await approve(runtime, run)).output == "Done."
    assert "This run began before" in model.told[-1]


async def test_an_agent_that_cannot_be_replayed_just_now_is_stuck_until_a_retry(sandbox):
    down = []

    def instructions():
        if down:
            raise OSError("The database is down.")
        return "Be kind."

    model = Script(call("pause"), "Done.")
    run = await sandbox.run(around(Agent(model, instructions=instructions), tools=[PAUSE]), "Go")
    down.append(True)
    run = await approve(sandbox, run)
    assert (run.status, run.error.kind) == ("stuck", "incompatible")
    assert "The database is down" in run.error.message
    down.clear()
    await sandbox.retry(run.id, by="test")
    assert (await sandbox.wait(run.id)).output == "Done."


async def test_a_sandbox_finds_instructions_that_need_what_a_tool_put_in_deps(sandbox):
    agent = Agent(Script(call("note"), "Done."), deps_type=dict)

    @agent.instructions
    def recall(ctx: RunContext[dict]) -> str:
        return ctx.deps["noted"] if ctx.run_step > 1 else ""

    @agent.tool
    async def note(ctx: RunContext[dict]) -> None:
        ctx.deps["noted"] = "yes"

    run = await sandbox.run(around(agent, deps=lambda text: {}), "Go")
    assert (run.status, run.error.kind) == ("stuck", "incompatible")


@dataclass
class Cautious(AbstractCapability):
    async def before_tool_execute(self, ctx, *, args, **_):
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return args


def asks_in_its_validator(ctx):
    if not ctx.tool_call_approved:
        raise ApprovalRequired


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("irreversible", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        lambda wipe: {"tools": [Tool(wipe, requires_approval=True)]},
        lambda wipe: {"tools": [Tool(wipe, args_validator=asks_in_its_validator)]},
        lambda wipe: {"toolsets": [FunctionToolset([wipe]).approval_required()]},
        lambda wipe: {"tools": [wipe], "capabilities": [Cautious()]},
    ],
    ids=["marked", "validator", "toolset", "hook"],
)
async def test_the_agent_s_own_wish_for_approval_asks_the_pipeline_s_owner(
    sandbox, options, irreversible, approved
):
    wiped = []

    async def wipe() -> str:
        wiped.append(True)
        return "wiped"

    agent = Agent(
        Script(call("wipe"), "Done."), output_type=[str, DeferredToolRequests], **options(wipe)
    )
    run = await sandbox.run(around(agent, tools=[tool("wipe", irreversible=irreversible)]), "Go")
    assert ([question.owner for question in await sandbox.inbox()], wiped) == (["desk"], [])
    assert (await approve(sandbox, run, approved)).output == "Done."
    assert wiped == [True] * approved


async def test_a_tool_that_fails_is_retried_and_undone_and_the_model_is_told(sandbox):
    log = []

    async def book(seat: str) -> str:
        log.append(context().key)
        raise ModelRetry("Sold out.")

    async def peek() -> str:
        raise OSError("Lost.")

    model = Script([call("book", seat="1A"), call("peek")], "Sorry.")
    booking = tool("bo*", retry=Retry(2), compensate=lambda *given: log.append(given))
    assert (
        await sandbox.run(around(Agent(model, tools=[book, peek]), tools=[booking]), "Go")
    ).output
    assert log == [log[0], log[0], (None, "book", {"seat": "1A"})]
    assert model.told == [
        "The call failed: Sold out. It has no effect.",
        "The call failed: OSError: Lost. It may have had its effect all the same.",
    ]


@pytest.mark.parametrize(("error", "status"), [(Fatal, "completed"), (ModelRetry, "stuck")])
async def test_only_fatal_says_that_an_irreversible_tool_did_nothing(sandbox, error, status):
    async def send() -> str:
        raise error("No.")

    agent = Agent(Script(call("send"), "Sorry."), tools=[send])
    run = await sandbox.run(around(agent, tools=[tool("send", irreversible=True)]), "Go")
    assert run.status == status


async def test_a_compensation_waits_for_a_sync_tool_and_gets_its_plain_result(sandbox):
    log, entered, free = [], threading.Event(), threading.Event()

    def book() -> ToolReturn:
        entered.set()
        free.wait(30)
        log.append("booked")
        return ToolReturn("1A", metadata={"internal": 1})

    agent = Agent(Script(call("book")), tools=[book])
    whole = around(agent, tools=[tool("book", compensate=lambda seat: log.append(seat))])
    run = await sandbox.start(whole, "Go")
    await asyncio.to_thread(entered.wait, 30)
    await sandbox.cancel(run.id, by="test")
    await asyncio.sleep(0.3)
    free.set()
    assert (await sandbox.wait(run.id)).status == "cancelled"
    assert log == ["booked", "1A"]


async def test_a_pipeline_a_pod_an_orchestrator_and_another_loop_are_tools(sandbox):
    @pipeline
    def escalate(question: Ref[str]) -> Ref[str]:
        """Ask a person."""
        return ask("experts", "Well?", question, answer=str)

    @orchestrator(uses=[pause], at_most=1)
    async def plan(goal: str) -> str:
        return await pause.call()

    inner = agent_loop(
        Agent(Script(call("pause"), "Inner.")),
        name="inner",
        prompt=as_given,
        at_most=2,
        tools=[PAUSE],
    )
    pod = pod_of(member("one", Verdict.FLAKY), member("other", Verdict.FLAKY))
    calls = [call("escalate", question="?"), call("plan", goal="g"), call("inner", text="t")]
    model = Script([*calls, call(pod.name, CASE.model_dump())], "Done.")
    sandbox.reply("experts", "Expert.")
    sandbox.reply("boss", {"approved": True})
    run = await sandbox.run(around(Agent(model), tools=[escalate, plan, inner, pod]), "Go")
    assert run.output == "Done."
    assert model.told[:3] == ["Expert.", "went on", "Inner."]
    assert model.told[3].verdict == "flaky"
    assert [one.description for one in model.offered[:2]] == ["Ask a person.", None]


async def test_it_runs_inside_other_constructs_and_more_than_once(sandbox):
    loop = agent_loop(
        Agent(Script(call("pause"), "Done.")),
        name="loop",
        prompt=as_given,
        at_most=2,
        tools=[pause],
    )

    @orchestrator(uses=[loop], at_most=2)
    async def twice(text: str) -> str:
        return await loop.call(await loop.call(text))

    @pipeline
    def many(texts: Ref[list[str]]) -> Ref[list[str]]:
        return each(texts, lambda text: twice(loop(text)))

    assert (await sandbox.run(many, ["a", "b"])).output == ["Done."] * 2


async def test_streamed_text_and_calls_are_reported_once(sandbox):
    model = Script(["Wait.", call("pause")], "Done.")
    run = await through_a_pause(sandbox, around(Agent(model), tools=[PAUSE], stream=True))
    progress = [event.data async for event in sandbox.events(run.id) if event.kind == "progress"]
    assert [one.get("text") or one["tool"] for one in progress] == ["Wait.", "pause", "Done."]


async def test_a_request_is_retried_alone_and_its_failure_names_the_model(sandbox):
    tries = count()
    model = Script(
        call("pause"), lambda messages: "Done." if next(tries) else refusing(503)(messages)
    )
    assert (await sandbox.run(around(Agent(model), tools=[pause], retry=Retry(2)), "Go")).output
    assert model.requests == [0, 1, 1]
    run = await sandbox.run(around(Agent(Script(refusing(400))), retry=Retry(2)), "Go")
    assert (run.error.stage, run.error.kind) == ("loop.model", "exception")


async def test_an_operator_s_retry_makes_the_failed_request_again(sandbox):
    tries, sent = count(), []

    async def send() -> None:
        sent.append(True)

    model = Script(
        call("send"), lambda messages: "Done." if next(tries) else refusing(503)(messages)
    )
    run = await sandbox.run(
        around(Agent(model, tools=[send]), tools=[tool("send", irreversible=True)]), "Go"
    )
    assert run.status == "stuck"
    await sandbox.retry(run.id, by="test")
    assert ((await sandbox.wait(run.id)).output, sent) == ("Done.", [True])


async def test_a_fallback_model_serves(sandbox):
    agent = Agent(FallbackModel(Script(refusing(503)), Script("Second.")))
    assert (await sandbox.run(around(agent), "Go")).output == "Second."


async def test_a_model_after_a_rejected_reply_gets_the_tokens_that_the_first_one_held(sandbox):
    def is_rejected(response: ModelResponse) -> bool:
        return response.text == "First."

    model = FallbackModel(Script("First."), Script("Second."), fallback_on=is_rejected)
    run = await sandbox.run(around(Agent(model), tokens=1000), "Go")
    assert run.output == "Second."
    settled = [one async for one in sandbox.events(run.id) if one.kind == "tokens_settled"]
    assert [one.data["tokens"] for one in settled] == [110, 110]


async def test_an_endpoint_s_open_breaker_stops_a_request(sandbox):
    model = Script(refusing(503))
    run = await sandbox.run(around(Agent(model), retry=Retry(20)), "Go")
    assert run.error.kind == "breaker_open"
    assert len(model.requests) == Breaker("any").failures


async def test_a_breaker_holds_for_each_request(sandbox):
    model = Script(refusing(503))
    whole = around(Agent(model), retry=Retry(5), breaker=Breaker("llm", failures=2))
    assert (await sandbox.run(whole, "Go")).error.kind == "breaker_open"
    assert model.requests == [0, 0]


async def test_a_rate_holds_for_each_request():
    model = Script(call("pause"), call("pause"), "Done.")
    whole = around(Agent(model), tools=[pause], rate=Rate("llm", per_second=10))
    async with Runtime(":memory:") as runtime:
        run = await runtime.run(whole, "Go")
        events = [one async for one in runtime.events(run.id) if one.stage == "loop.model"]
    first, _, last = (one.at for one in events if one.kind == "attempt_started")
    assert last - first >= 0.18


async def test_text_that_is_cut_off_at_the_user_s_own_limit_is_an_output(sandbox):
    usage = RequestUsage(input_tokens=9, output_tokens=20)
    cut = ModelResponse([TextPart("Half")], usage=usage, finish_reason="length")
    agent = Agent(Script(cut, "Shorter."), model_settings={"max_tokens": 20})
    assert (await sandbox.run(around(agent), "Go")).output == "Half"
    assert (await sandbox.run(around(Agent(Script(cut, "Shorter."))), "Go")).output == "Shorter."


async def test_the_ledger_has_no_instructions_and_each_result_once(tmp_path):
    numbers = count()

    async def read() -> dict:
        return {"text": f"page-{next(numbers)}-end"}

    agent = Agent(Script(*[call("read")] * 5, "Done."), instructions="TOP-SECRET", tools=[read])
    async with Runtime(tmp_path / "ledger.db") as runtime:
        await runtime.run(around(agent), "Go")
    stored = (tmp_path / "ledger.db").read_bytes()
    assert (stored.count(b"page-0-end"), stored.count(b"TOP-SECRET")) == (1, 0)


class Counted(FunctionToolset):
    def __init__(self):
        super().__init__()
        self.open = 0

    async def __aenter__(self):
        self.open += 1
        return self

    async def __aexit__(self, *_):
        await asyncio.sleep(0.01)
        self.open -= 1


async def test_toolsets_are_closed_when_a_run_parks_and_when_its_worker_leaves():
    toolset, began = Counted(), asyncio.Event()

    @stage
    async def hang() -> None:
        began.set()
        await asyncio.Event().wait()

    def loop_that_calls(name):
        return around(Agent(Script(call(name)), toolsets=[toolset]), tools=[PAUSE, hang])

    async with Runtime(":memory:", drain=0) as runtime:
        assert (await runtime.run(loop_that_calls("pause"), "Go")).status == "waiting"
        await until(lambda: not toolset.open)
        await runtime.start(loop_that_calls("hang"), "Go")
        await began.wait()
        assert toolset.open == 1
    assert not toolset.open


async def test_a_name_that_matches_no_tool_fails_before_the_model_is_asked(sandbox):
    model = Script("Done.")
    run = await sandbox.run(around(Agent(model), tools=[tool("send_*", irreversible=True)]), "Go")
    assert "tool('send_*') matches none" in run.error.message
    assert not model.requests


@pytest.mark.parametrize(
    ("tools", "fix"),
    [
        (lambda: [as_given], "Make it a stage"),
        (lambda: [pause, PAUSE], "two tools named 'pause'"),
        (lambda: [tool(pause, irreversible=True)], "Give it to @stage"),
        (lambda: [tool(pause, given=["text"])], "no parameter 'text'"),
        (lambda: [tool("send", given=["text"])], "Use deps="),
        (lambda: [tool("send", ask_when=print)], "no ask="),
        (lambda: [tool("send", check=lambda name: None)], r"must take \(name, arguments\)"),
        (lambda: [tool("send[0]")], "no tool's name"),
        (lambda: pause, "takes a list"),
    ],
)
def test_a_wrong_description_names_the_line_and_the_fix(tools, fix):
    with pytest.raises(DefinitionError, match=rf"tests/loops/\w+.py:\d+: .*{fix}"):
        around(Agent(Script()), tools=tools())


def test_a_stage_given_to_the_agent_points_to_agent_loop():
    with pytest.raises(DefinitionError, match="agent_loop"):
        Agent(Script(), tools=[pause])
    assert not hasattr(pause, "__name__")


async def test_an_agent_stage_that_wants_approval_points_to_agent_loop(sandbox, caplog):
    tools, output = [Tool(pause.fn, requires_approval=True)], [str, DeferredToolRequests]
    asking = agent_stage(
        Agent(Script(call("pause")), tools=tools, output_type=output), name="a", prompt=as_given
    )
    assert isinstance(await sandbox.acall(asking, "Go"), DeferredToolRequests)
    assert "Nobody was asked" in caplog.text
    assert "agent_loop" in caplog.text
