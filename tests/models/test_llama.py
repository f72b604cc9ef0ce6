"""A real model server's own counts equal what is charged, and never pass the budget."""

import pytest
from pydantic_ai import Agent, ModelRetry, NativeOutput

from podwall import Position, Ref, agent_member, agent_stage, each, pipeline, stage
from tests.loops.scripted import around as loop_around
from tests.models.asking import Score, about, asking, charged, reserved
from tests.models.graphs import around, chat, node_of, side_by_side
from tests.models.provider import model_at
from tests.pods.triage import CASE, Case, Verdict, pipeline_of, pod_of

pytestmark = [pytest.mark.servers, pytest.mark.timeout(600)]

RAMBLING = {"extra_body": {"ignore_eos": True}}  # it stops only at the limit that it is sent


def agent_on(llama, output_type=str, **settings):
    settings = {"temperature": 0} | settings
    return Agent(model_at(llama.url), output_type=output_type, model_settings=settings)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_typed_answer_costs_what_the_server_counted(site, runtime, llama, stream):
    counted = llama.counter()
    agent = agent_on(llama, NativeOutput(Score), max_tokens=40)
    run = await runtime.run(asking(agent, 2000, stream=stream), "the number 7")
    assert isinstance(run.output, Score)
    assert 0 < counted() == charged(site, run)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_model_that_never_stops_is_stopped_by_the_cap(site, runtime, llama, stream):
    counted = llama.counter()
    run = await runtime.run(asking(agent_on(llama, **RAMBLING), 230, stream=stream), "owls")
    assert run.error.kind == "limit"
    assert 16 < counted() == charged(site, run) <= 230


async def test_without_a_cap_the_same_model_passes_it(runtime, llama):
    counted = llama.counter()
    await runtime.run(asking(agent_on(llama, max_tokens=200, **RAMBLING)), "owls")
    assert counted() > 230


@pytest.mark.parametrize(
    "text", ["7" * 150, "𓀀𒀀🦉" * 15, "\x01\x7f" * 60], ids=["digits", "glyphs", "controls"]
)
async def test_a_prompt_of_a_token_a_byte_fits_its_reservation(site, runtime, llama, text):
    counted = llama.counter()
    run = await runtime.run(asking(agent_on(llama, max_tokens=16, **RAMBLING), 5000), text)
    assert 120 < counted() == charged(site, run) <= sum(reserved(site, run))


async def test_parallel_calls_stay_under_one_cap(site, runtime, llama):
    counted = llama.counter()
    answer = agent_stage(agent_on(llama, max_tokens=16, **RAMBLING), name="answer", prompt=about)

    @pipeline(tokens=450)
    def survey(topics: Ref[list[str]]) -> Ref[list[str]]:
        return each(topics, answer)

    run = await runtime.run(survey, [f"owl {n}" for n in range(20)])
    assert run.error.kind == "limit"
    assert len(reserved(site, run)) > 3
    assert 150 < counted() <= charged(site, run) <= 450


async def test_a_graphs_calls_stay_under_the_cap(site, runtime, llama):
    counted = llama.counter()
    model = chat(llama, max_tokens=16, **RAMBLING)
    graph = side_by_side(*(node_of(model, way) for way in ("invoke", "ainvoke", "astream")))
    enough = await runtime.run(around(graph, 400), "owls")
    assert enough.status == "completed"
    assert 3 * 16 < counted() == charged(site, enough) <= 400
    counted = llama.counter()
    short = await runtime.run(around(graph, 220), "owls")
    assert short.error.kind == "limit"
    assert 0 < counted() == charged(site, short) <= 220


def show(case: Case) -> str:
    return f"Is the test flaky? Evidence log:17 says: {case.logs['ci'][0].text}"


def no_repro(proposal, case: Case):
    return "no_repro"


@pytest.mark.parametrize(("tokens", "speaks"), [(2600, True), (500, False)])
async def test_a_pod_of_models_stays_within_its_budget(site, runtime, llama, tokens, speaks):
    counted = llama.counter()
    agent = agent_on(llama, NativeOutput(Position[Verdict]), max_tokens=100)
    members = [agent_member(agent, name=name, prompt=show, stream=name == "a") for name in "abc"]
    pod = pod_of(*members, tokens=tokens, seconds=500, checkpoint=no_repro)
    run = await runtime.run(pipeline_of(pod), CASE)
    assert (run.output.accepted, run.output.verdict) == (False, Verdict.UNKNOWN)
    assert run.output.reason not in ("member_failed", "budget_seconds")
    assert counted() == run.output.tokens_used <= tokens
    assert (counted() > 0) is speaks
    turns = site.events(run.id, "turn_taken") + site.events(run.id, "turn_failed")
    assert sum(turn.tokens for turn in turns) == counted()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_loop_pays_for_each_request_once(site, runtime, llama, stream):
    @stage
    async def look_up(order: str) -> str:
        """Find an order."""
        return "delivered"

    counted, said = llama.counter(), []
    agent = agent_on(llama, max_tokens=16)

    @agent.output_validator
    def not_the_first(text: str) -> str:  # this model calls no tool, so this makes it take turns
        said.append(text)
        if len(said) == 1:
            raise ModelRetry("Say it again.")
        return text

    whole = loop_around(agent, tokens=20_000, tools=[look_up], stream=stream)
    run = await runtime.run(whole, "Where is order A1?")
    assert run.output == said[1]
    assert len(site.events(run.id, "tokens_settled")) == 2
    assert 0 < counted() == charged(site, run)
