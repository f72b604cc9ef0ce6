"""Agents as members of a pod, and what is refused at definition."""

import json

import pytest
from pydantic_ai import Agent, NativeOutput, TextOutput, ToolOutput

from podwall import Breaker, DefinitionError, Position, Retry, agent_member, agent_stage
from tests.conformance.site import until
from tests.models.asking import Score, about
from tests.models.provider import Hangs, Raw, Says
from tests.pods.triage import CASE, CLAIM, Case, Verdict, member, pipeline_of, pod_of, position

FLAKY, BROKEN, UNKNOWN = Verdict


def show(case: Case) -> str:
    return case.model_dump_json()


def says(verdict=FLAKY, **changes):
    return Says(json.dumps(position(verdict).model_dump() | changes))


def speaker(provider, name="reader", **options):
    agent = Agent(provider.model(), output_type=NativeOutput(Position[Verdict]))
    return agent_member(agent, name=name, **{"prompt": show} | options)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_model_debates_and_reads_earlier_rounds_without_names(
    site, runtime, provide, stream
):
    provider = provide(says(BROKEN), says(FLAKY))
    pod = pod_of(speaker(provider, stream=stream), member("historian", dissent="It is new."))
    run = await runtime.run(pipeline_of(pod), CASE)
    assert (run.output.verdict, run.output.claims, run.output.tokens_used) == (FLAKY, [CLAIM], 84)
    first, second = (json.dumps(request["messages"]) for request in provider.requests)
    assert "log:17" in first and "Each claim cites" in first and "It is new." not in first
    assert "It is new." in second and "historian" not in second
    turns = site.events(run.id, "turn_taken")
    assert [turn.tokens for turn in turns if turn.member == "reader"] == [42, 42]


async def test_an_agent_with_no_output_type_is_asked_for_the_pods_position(runtime, provide):
    provider = provide(Says(tool=("final_result", position().model_dump())))
    agent = Agent(provider.model(), name="reader")
    reader = agent_member(agent, prompt=lambda case, talk: f"Round {talk.round}")
    run = await runtime.run(pipeline_of(pod_of(reader)), CASE)
    [request] = provider.requests
    assert (run.output.verdict, request["messages"][-1]["content"]) == (FLAKY, "Round 1")
    assert '["flaky", "broken", "unknown"]' in json.dumps(request["tools"])


@pytest.mark.parametrize(
    ("reply", "reason", "requests"),
    [
        (says(claims=[{"statement": "So", "evidence": [""]}]), "missing_evidence", 1),
        (says(claims=[{"statement": "So", "evidence": ["log:99"]}]), "unknown_evidence", 1),
        (says(dissent="N/A"), "empty_dissent", 1),
        (Says("It is flaky."), "invalid_output", 2),
        (Says('{"verdict": "fl', finish="length"), "invalid_output", 2),
        (Says("It is flaky.", usage=None), "budget_tokens", 1),
        (Raw(500), "member_failed", 1),
    ],
)
async def test_the_wall_judges_a_model(runtime, provide, reply, reason, requests):
    provider = provide(reply)
    run = await runtime.run(pipeline_of(pod_of(speaker(provider), tokens=5000)), CASE)
    assert (run.output.verdict, run.output.reason) == (UNKNOWN, reason)
    assert len(provider.requests) == requests


async def test_a_members_retries_are_the_only_ones_and_wait_as_asked(runtime, provide):
    provider = provide(Raw(429, headers={"retry-after-ms": 300}))
    pod = pod_of(speaker(provider, retry=Retry(attempts=3, delay=0)))
    run = await runtime.run(pipeline_of(pod), CASE)
    first, second, third = provider.times
    assert (run.output.reason, run.output.tokens_used) == ("member_failed", 0)
    assert min(second - first, third - second) >= 0.3


async def test_a_delay_past_the_pods_time_ends_it_at_once(runtime, provide):
    provider = provide(Raw(429, headers={"Retry-After": 3600}))
    run = await runtime.run(pipeline_of(pod_of(speaker(provider, retry=Retry()))), CASE)
    assert (run.output.reason, len(provider.requests)) == ("budget_seconds", 1)


async def test_a_hanging_model_ends_with_the_pods_seconds(site, runtime, provide):
    provider = provide(Hangs())
    pod = pod_of(speaker(provider), tokens=3000, seconds=1000)
    await runtime.start(pipeline_of(pod), CASE, id="r")
    await until(lambda: provider.requests)
    site.clock.skip(1000)
    outcome = (await runtime.wait("r")).output
    assert (outcome.reason, outcome.tokens_used) == ("budget_seconds", 3000)


@pytest.mark.parametrize(("breaker", "requests"), [(None, 5), (Breaker("llm", failures=2), 2)])
async def test_a_member_passes_a_breaker(runtime, provide, breaker, requests):
    provider = provide(Raw(500))
    reader = speaker(provider, retry=Retry(attempts=9, delay=0), breaker=breaker)
    run = await runtime.run(pipeline_of(pod_of(reader, tokens=100_000)), CASE)
    [page] = await runtime.inbox()
    assert (run.output.reason, len(provider.requests)) == ("member_failed", requests)
    assert "is open" in page.text


async def test_the_runs_cap_holds_inside_a_pod_with_more(runtime, provide):
    provider = provide(says())
    run = await runtime.run(pipeline_of(pod_of(speaker(provider)), tokens=100), CASE)
    assert (run.output.reason, provider.requests) == ("budget_tokens", [])


async def test_an_agent_member_is_overridden_and_overrides(site, provide):
    provider = provide(says(BROKEN))
    reader, by_rules = speaker(provider), pipeline_of(pod_of(member("rules")))
    async with site.runtime(overrides={reader: member("fake"), "rules": reader}) as runtime:
        faked = await runtime.run(pipeline_of(pod_of(reader)), CASE)
        assert (faked.output.verdict, provider.requests) == (FLAKY, [])
        modelled = await runtime.run(by_rules, CASE)
        assert (modelled.output.verdict, modelled.output.tokens_used) == (BROKEN, 42)


def words(text: str) -> list[str]:
    return text.split()


@pytest.mark.parametrize(
    ("spec", "annotation"),
    [
        (str, str),
        (ToolOutput(Score), Score),
        (NativeOutput([Score, int]), Score | int),
        ([Score, None], Score | None),
        (TextOutput(words), list[str]),
    ],
)
def test_a_stages_contract_is_its_agents_output(spec, annotation):
    made = agent_stage(Agent(output_type=spec), name="a", prompt=about)
    assert made._function.output.annotation == annotation


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: agent_stage("gpt", name="a", prompt=about), "takes a pydantic-ai Agent"),
        (lambda: agent_stage(Agent(), prompt=about), "needs name="),
        (lambda: agent_stage(Agent(), name="a", prompt="Hi"), "prompt= takes a function"),
        (lambda: agent_stage(Agent(), name="a", prompt=about, deps=3), "deps= takes a function"),
        (lambda: agent_stage(Agent(), name="a", prompt=lambda x: x), "annotation on 'x'"),
        (lambda: agent_stage(Agent(), name="a", prompt=about, retries=3), "no option 'retries'"),
        (lambda: agent_stage(Agent(), name="a", prompt=about, irreversible=True), "cannot be irre"),
        (lambda: agent_member(Agent(), name="a", prompt=lambda: ""), r"must take \(case\)"),
        (lambda: agent_member(Agent(), name="a", prompt=show, retry=3), "takes a Retry"),
        (lambda: pod_of(agent_member(Agent(), name="a", prompt=about)), "member 'a' takes str"),
        (
            lambda: pod_of(agent_member(Agent(output_type=Score), name="a", prompt=show)),
            "member 'a' gives Score",
        ),
    ],
)
def test_a_mistake_is_named_at_definition(make, message):
    with pytest.raises(DefinitionError, match=message):
        make()
