"""A request is reserved for as its step starts, and that guess never weakens a cap or a bill."""

import pytest
from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from podwall import Runtime
from tests.loops.scripted import Script, around, call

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


async def test_a_wrong_guess_is_given_back_at_once_and_not_made_again():
    run, events = await history(reader(Wrapping(with_more)), tokens=26_000)
    assert run.output == "Done."
    assert tokens_of(events, "settled") == [110, 0, 110, 110, 110]
    assert all(held > 24_000 for held in tokens_of(events, "reserved")[2:])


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
    paid = [one.data for one in events if one.kind == "tokens_settled" and one.data["tokens"]]
    assert [models[one["reservation"]] for one in paid] == [
        *("scripted", "second", "scripted", "scripted")
    ]


async def test_a_setting_that_changes_between_requests_is_reserved_for():
    def settings(ctx):
        return {"max_tokens": 10_000 * ctx.run_step}

    _, events = await history(reader(model_settings=settings))
    assert [held // 10_000 for held in tokens_of(events, "reserved")] == [1, 2, 3, 4]
