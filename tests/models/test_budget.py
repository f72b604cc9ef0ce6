"""Every request of an agent is reserved before it is sent, and charged after."""

import asyncio

import pytest
from pydantic_ai import Agent, BinaryContent, NativeOutput, PromptedOutput
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from podwall import Ref, agent_stage, each, pipeline
from tests.models.asking import Score, about, asking, charged, reserved
from tests.models.provider import Raw, Says

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@streamed_or_not
async def test_a_reply_costs_its_usage(site, runtime, provide, stream):
    provider = provide(Says("Owls hunt."))
    run = await runtime.run(asking(provider, 10_000, stream=stream), "owls")
    assert (run.output, charged(site, run)) == ("Owls hunt.", 42)
    assert provider.requests[0]["max_completion_tokens"] == 4096


@streamed_or_not
@pytest.mark.parametrize("usage", [None, (0, 0), (30, 0), (30, -40)])
async def test_a_reply_without_usage_costs_its_reservation(site, runtime, provide, stream, usage):
    run = await runtime.run(asking(provide(Says("Hi", usage=usage)), 900, stream=stream), "owls")
    assert (run.output, reserved(site, run), charged(site, run)) == ("Hi", [900], 900)


@streamed_or_not
async def test_reasoning_that_is_only_in_the_total_is_charged(site, runtime, provide, stream):
    provider = provide(Says("Hi", usage=(30, 12, 50), finish="length"))
    agent = Agent(WrapperModel(provider.model()), model_settings={"max_tokens": 12})
    run = await runtime.run(asking(agent, 900, stream=stream), "owls")
    assert (run.output, charged(site, run)) == ("Hi", 92)


async def test_a_run_without_a_cap_is_counted_but_not_clamped(site, runtime, provide):
    provider = provide(Says("Hi"))
    run = await runtime.run(asking(provider), "owls")
    assert charged(site, run) == 42
    assert "max_completion_tokens" not in provider.requests[0]


@pytest.mark.parametrize("where", ["agent", "model", "fallback"])
async def test_the_users_own_limit_stands(runtime, provide, where):
    provider, limit = provide(Says("Owls h", finish="length")), {"max_tokens": 12}
    model = provider.model(settings=None if where == "agent" else limit)
    model = FallbackModel(model, model) if where == "fallback" else model
    agent = Agent(model, model_settings=limit if where == "agent" else None)
    run = await runtime.run(asking(agent, 10_000), "owls")
    assert (run.output, provider.requests[0]["max_completion_tokens"]) == ("Owls h", 12)


async def test_text_cut_below_the_users_limit_is_no_result_without_usage_either(runtime, provide):
    provider = provide(Says("Owls and", usage=None, finish="length"))
    agent = Agent(provider.model(), model_settings={"max_tokens": 1000})
    run = await runtime.run(asking(agent, 400), "owls")
    assert (run.status, run.error.kind) == ("failed", "limit")


@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens"])
async def test_a_limit_in_the_extra_body_is_cut_down_too(runtime, provide, key):
    provider = provide(Says("Hi"))
    model = provider.model(settings={"extra_body": {key: 9000, "top_k": 5}})
    for cap in (400, 20_000):
        await runtime.run(asking(Agent(model), cap), "owls")
    tight, roomy = provider.requests
    assert (tight[key] < 400, roomy[key], tight["top_k"]) == (True, 9000, 5)


async def test_a_prompt_that_does_not_fit_is_never_sent(runtime, provide):
    provider = provide(Says("Hi"))
    run = await runtime.run(asking(provider, 1000), "ü" * 500)
    assert (run.error.stage, run.error.kind, provider.requests) == ("answer", "limit", [])
    assert "pipeline 'ask' has 1,000 of its 1,000 left" in run.error.message


async def test_an_image_is_not_counted_as_text(runtime, provide):
    def look(topic: str):
        return [topic, BinaryContent(bytes(100_000), media_type="image/png")]

    run = await runtime.run(asking(provide(Says("An owl")), 5000, prompt=look), "What is it?")
    assert run.output == "An owl"


@streamed_or_not
async def test_text_that_the_budget_cut_off_is_no_result(runtime, provide, stream):
    def rambles(request):
        return Says("Owls and", usage=(30, request["max_completion_tokens"]), finish="length")

    provider = provide(rambles)
    run = await runtime.run(asking(provider, 500, stream=stream), "owls")
    assert (run.status, run.error.kind, len(provider.requests)) == ("failed", "limit", 1)


@streamed_or_not
async def test_a_tool_loop_and_a_repair_draw_on_the_budget(site, runtime, provide, stream):
    provider = provide(
        Says(tool=("look_up", {"name": "owl"})),
        Says(tool=("final_result", {"value": "high"})),
        Says(tool=("final_result", {"value": 7})),
    )
    agent = Agent(provider.model(), output_type=Score, deps_type=str)

    @agent.tool
    def look_up(ctx, name: str) -> str:
        return f"{name} in {ctx.deps}"

    run = await runtime.run(asking(agent, 10_000, stream=stream, deps=str.upper), "owls")
    assert (run.output, len(reserved(site, run)), charged(site, run)) == (Score(value=7), 3, 126)
    assert provider.requests[1]["messages"][-1]["content"] == "owl in OWLS"


@streamed_or_not
async def test_an_endless_tool_loop_stops_within_the_budget(site, runtime, provide, stream):
    provider = provide(Says(tool=("again", {}), usage=(400, 16)))
    agent = Agent(provider.model())
    agent.tool_plain(name="again")(lambda: "more")
    run = await runtime.run(asking(agent, 3000, stream=stream), "owls")
    assert run.error.kind == "limit"
    assert 3 * 416 <= len(provider.requests) * 416 == charged(site, run) <= 3000


@streamed_or_not
@pytest.mark.parametrize("mode", [NativeOutput, PromptedOutput])
async def test_json_in_a_fence_is_parsed(runtime, provide, mode, stream):
    provider = provide(Says('Here:\n```json\n{"value": 7}\n```'))
    agent = Agent(provider.model(), output_type=mode(Score))
    run = await runtime.run(asking(agent, stream=stream), "owls")
    assert (run.output, len(provider.requests)) == (Score(value=7), 1)


@streamed_or_not
@pytest.mark.parametrize("finish", ["stop", "length"])
async def test_json_cut_short_gets_a_bounded_charged_repair(site, runtime, provide, finish, stream):
    cut = Says('{"val', finish=finish)
    provider = provide(cut, Says('{"value": 7}'), cut)
    ask = asking(Agent(provider.model(), output_type=NativeOutput(Score)), 10_000, stream=stream)
    mended, broken = await runtime.run(ask, "owls"), await runtime.run(ask, "owls")
    assert (mended.output, broken.error.kind) == (Score(value=7), "contract")
    assert (charged(site, mended), charged(site, broken), len(provider.requests)) == (84, 84, 4)


async def test_parallel_stages_take_turns_under_one_cap(site, runtime, provide):
    provider = provide(Says("Hi", usage=(100, 16)))
    answer = agent_stage(Agent(provider.model()), name="answer", prompt=about)

    @pipeline(tokens=1000)
    def survey(topics: Ref[list[str]]) -> Ref[list[str]]:
        return each(topics, answer)

    few, many = await runtime.run(survey, ["a"] * 5), await runtime.run(survey, ["a"] * 12)
    assert (few.output, charged(site, few)) == (["Hi"] * 5, 580)
    assert many.error.kind == "limit"
    assert (len(provider.requests) - 5) * 116 <= charged(site, many) <= 1000


@streamed_or_not
@pytest.mark.parametrize("wrap", [lambda model: model, WrapperModel])
async def test_each_model_of_a_fallback_pays_for_itself(site, runtime, provide, wrap, stream):
    down, up = provide(Raw(500)), provide(Says("Hi"))
    agent = Agent(wrap(FallbackModel(down.model(), up.model())))
    run = await runtime.run(asking(agent, 10_000, stream=stream), "owls")
    assert (run.output, len(down.requests)) == ("Hi", 1)
    assert charged(site, run) == reserved(site, run)[0] + 42


@pytest.mark.parametrize("sync", [False, True])
async def test_an_agent_that_a_tool_calls_draws_on_the_same_budget(site, runtime, provide, sync):
    provider = provide(Says(tool=("consult", {})), Says("Inner"), Says("Outer"))
    expert = agent_stage(Agent(provider.model()), name="expert", prompt=about)
    agent = Agent(provider.model())

    async def consult():
        return await expert.fn("talons")

    agent.tool_plain(name="consult")((lambda: asyncio.run(consult())) if sync else consult)
    run = await runtime.run(asking(agent, 10_000), "owls")
    assert (run.output, charged(site, run)) == ("Outer", 126)


async def test_a_stream_reaches_those_who_follow_the_run(runtime, provide):
    text = "Owls hunt at night. " * 10
    agent = Agent(provide(Says(tool=("look", {})), Says(text)).model())
    agent.tool_plain(name="look")(lambda: "seen")
    run = await runtime.run(asking(agent, stream=True), "owls")
    tool, *pieces = [e.data async for e in runtime.events(run.id) if e.kind == "progress"]
    place = {key: pieces[0][key] for key in ("stream", "take")}
    assert tool == {"agent": "answer", "attempt": 1, "tool": "look"} | place
    assert "".join(piece["text"] for piece in pieces) == text
    assert 1 < len(pieces) < len(text) / 2


async def test_the_plain_function_needs_no_runtime(provide):
    agent = Agent(provide(Says("Hi")).model(), name="answer")
    assert await agent_stage(agent, prompt=about, stream=True).fn("owls") == "Hi"
