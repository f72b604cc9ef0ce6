"""A request is reserved for as its step starts, and that guess never weakens a cap or a bill."""

import asyncio
from functools import partial

import pytest
from pydantic_ai import Agent, RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability, ResolveModelId, durable_operation
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.profiles.openai import OpenAIJsonSchemaTransformer

from podwall import Ref, Runtime, agent_loop, agent_stage, context, pipeline
from podwall.work.budgets import Reservation
from tests.loops.scripted import Script, around, as_given, call

LONG = "x" * 20_000


async def read() -> str:
    return "a page"


def reader(*capabilities, model=None, **options):
    model = model or Script(*[call("read")] * 3, "Done.")
    return Agent(model, tools=[read], capabilities=capabilities, **options)


class Wrapping(AbstractCapability):
    """From the second request on, `change` gives other messages, or else the reply."""

    def __init__(self, change):
        self.change = change

    def get_wrapper_model(self, model):
        change = self.change

        class Wrapper(WrapperModel):
            async def request(self, messages, *rest):
                sent = change(messages) if messages[1:] else messages
                return sent if isinstance(sent, ModelResponse) else await model.request(sent, *rest)

        return Wrapper(model)


def with_more(messages):
    return [*messages, ModelRequest([UserPromptPart(LONG)])]


def with_a_longer_prompt(messages):
    messages[0].parts[0].content += LONG
    return messages


async def history(agent, tokens=None):
    async with Runtime(":memory:") as runtime:
        run = await runtime.run(around(agent, tokens=tokens), "Go")
        return run, [one async for one in runtime.events(run.id) if one.stage == "loop.model"]


def tokens_of(events, kind):
    return [one.data["tokens"] for one in events if one.kind == f"tokens_{kind}"]


@pytest.mark.parametrize("tokens", [None, 100_000])
async def test_a_later_request_is_reserved_in_the_commit_that_starts_it(tokens):
    run, events = await history(reader(), tokens)
    started, reserved = (
        [one.at for one in events if one.kind == kind]
        for kind in ("attempt_started", "tokens_reserved")
    )
    assert started[1:] == reserved[1:]
    held = tokens_of(events, "reserved")
    assert held == sorted(set(held))
    assert (tokens_of(events, "settled"), run.usage.tokens) == ([110] * 4, 440)


@pytest.mark.parametrize("change", [with_more, with_a_longer_prompt])
async def test_a_cap_covers_what_a_wrapper_adds_afterwards(change):
    model = Script(*[call("read")] * 3, "Done.")
    run, _ = await history(reader(Wrapping(change), model=model), tokens=15_000)
    assert (run.error.kind, model.requests, run.usage.tokens) == ("limit", [0], 110)


@pytest.mark.parametrize(("tokens", "settled"), [(26_000, [110, 0, 110]), (15_000, [110, 0])])
async def test_a_guess_that_missed_an_edit_in_place_is_given_back_at_once(tokens, settled):
    class Editing(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            if ctx.run_step > 1:
                with_a_longer_prompt(request_context.messages)
            return request_context

    _, events = await history(reader(Editing(), model=Script(call("read"), "Done.")), tokens)
    assert tokens_of(events, "settled") == settled


async def test_a_request_holds_no_tokens_while_a_wrapper_holds_it_back():
    """Or two loops under one cap could each wait for the other, and a kill there would be paid."""
    waits, goes_on = asyncio.Event(), asyncio.Event()

    class Paced(AbstractCapability):
        def get_wrapper_model(self, model):
            class Wrapper(WrapperModel):
                async def request(self, messages, *rest):
                    if messages[1:]:
                        waits.set()
                        await goes_on.wait()
                    return await model.request(messages, *rest)

            return Wrapper(model)

    async with Runtime(":memory:") as runtime:
        running = asyncio.create_task(runtime.run(around(reader(Paced())), "Go", id="r"))
        await waits.wait()
        await runtime.cancel("r")
        assert (await running).usage.tokens == 110
        events = [one async for one in runtime.events("r")]
    assert len(tokens_of(events, "reserved")) == 1


async def test_a_request_that_is_refused_early_does_not_stop_later_ones_from_asking(monkeypatch):
    ask_early, asked = Reservation.ask_early, []

    def refused_once(self, tx):
        if asked:
            ask_early(self, tx)
        asked.append(self)

    monkeypatch.setattr(Reservation, "ask_early", refused_once)
    run, _ = await history(reader())
    assert (len(asked), run.usage.tokens) == (3, 440)


async def test_a_reply_from_a_wrapper_s_cache_costs_nothing():
    run, _ = await history(reader(Wrapping(lambda _: ModelResponse([TextPart("Known.")]))))
    assert (run.output, run.usage.tokens) == ("Known.", 110)


async def test_each_request_is_charged_to_the_model_that_served_it():
    def is_rejected(response: ModelResponse) -> bool:
        return response.text == "Pass."

    first, second = Script("Pass.", call("read"), "Done."), Script(call("read"))
    second._model_name = "second"
    _, events = await history(reader(model=FallbackModel(first, second, fallback_on=is_rejected)))
    models = {one.seq: one.data["model"] for one in events if one.kind == "tokens_reserved"}
    paid = [one.data for one in events if one.kind == "tokens_settled"]
    assert [models[one["reservation"]] for one in paid] == [
        *("scripted", "second", "scripted", "scripted")
    ]


async def test_a_setting_that_changes_between_requests_is_reserved_for():
    def settings(ctx):
        return {"max_tokens": 10_000 * ctx.run_step}

    _, events = await history(reader(model_settings=settings))
    assert [held // 10_000 for held in tokens_of(events, "reserved")] == [1, 2, 3, 4]


async def test_a_resolver_that_takes_every_id_leaves_no_request_unmetered():
    model = Script(call("read"), "Done.")
    agent = reader(ResolveModelId(lambda ctx, id: model), model="any", defer_model_check=True)
    assert (await history(agent))[0].usage.tokens == 220


@pytest.mark.parametrize("make", [agent_stage, partial(agent_loop, at_most=4)])
async def test_a_cap_covers_a_schema_that_a_hook_edits_in_place(make):
    async def prepare(ctx, tool):
        tool.parameters_json_schema["description"] = LONG if ctx.run_step > 1 else ""
        return tool

    model = Script(call("read"), "Done.")
    model._profile = {"json_schema_transformer": OpenAIJsonSchemaTransformer}
    step = make(Agent(model, tools=[Tool(read, prepare=prepare)]), name="reader", prompt=as_given)

    @pipeline(tokens=10_000)
    def whole(text: Ref[str]):
        return step(text)

    async with Runtime(":memory:") as runtime:
        assert (await runtime.run(whole, "Go")).error.kind == "limit"
    assert model.requests == [0]


async def test_a_wrapper_s_own_reservation_does_not_wait_for_its_request_s():
    def after_a_guard(messages):
        with context().budget.reserve(100) as reservation:
            reservation.used(5)
        return messages

    run, events = await history(reader(Wrapping(after_a_guard)), tokens=4000)
    assert (run.output, run.usage.tokens) == ("Done.", 455)
    assert tokens_of(events, "settled") == [110, *[5, 110] * 3]


async def test_a_reservation_whose_commit_went_unanswered_is_held_once(monkeypatch):
    reserve = Reservation._reserve

    def twice(self, tx, own):
        reserve(self, tx, own)
        return reserve(self, tx, own)

    monkeypatch.setattr(Reservation, "_reserve", twice)
    run, events = await history(reader())
    assert (len(tokens_of(events, "reserved")), run.usage.tokens) == (4, 440)


class Durable(AbstractCapability):
    id = "durable"

    @durable_operation("before")
    async def before_model_request(
        self, ctx: RunContext, request_context: ModelRequestContext
    ) -> ModelRequestContext:
        assert not isinstance(request_context.model, WrapperModel)
        return request_context


@pytest.mark.parametrize("by_name", [False, True])
async def test_a_durable_hook_sees_the_agent_s_own_model_and_each_request_is_charged_once(by_name):
    model = Script(call("read"), "Done.")
    resolver = ResolveModelId(lambda ctx, id: model if id == "mine" else None)
    agent = reader(Durable(), resolver, model="mine" if by_name else model, defer_model_check=True)
    run, _ = await history(agent)
    assert (run.error, run.usage.tokens) == (None, 220)
