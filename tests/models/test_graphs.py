"""A real LangGraph graph as a stage and as a member, with every model call on the budget."""

import gc
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt
from pydantic import BaseModel

from podwall import DefinitionError, Position, Retry
from podwall.base.errors import CutShort
from podwall.core.budget import CallUsage
from podwall.integrations.langgraph import graph_member, graph_stage
from podwall.integrations.langgraph.meter import metered
from tests.conformance.site import until
from tests.models.asking import Score, charged, reserved
from tests.models.graphs import around, chat, last, node_of, opening, side_by_side
from tests.models.provider import Hangs, Raw, Says
from tests.pods.triage import CASE, Case, Verdict, member, pipeline_of, pod_of, position

every_way = pytest.mark.parametrize("way", ["invoke", "stream", "ainvoke", "astream", "blocking"])
both_ways = pytest.mark.parametrize("way", ["invoke", "ainvoke"])


def talking(provider, way="ainvoke", **options):
    return side_by_side(node_of(chat(provider, **options), way))


@every_way
async def test_a_call_costs_its_usage_or_else_its_reservation(site, runtime, provide, way):
    ask = around(talking(provide(Says("Hi"), Says("Hi", usage=None)), way), 1000)
    counted, uncounted = await runtime.run(ask, "owls"), await runtime.run(ask, "owls")
    assert (counted.output, len(reserved(site, counted)), charged(site, counted)) == ("Hi", 1, 42)
    assert [charged(site, uncounted)] == reserved(site, counted)


async def test_reasoning_that_is_only_in_the_total_is_charged(site, runtime, provide):
    ask = around(talking(provide(Says("Hi", usage=(30, 12, 50)))), 1000)
    assert charged(site, await runtime.run(ask, "owls")) == 92


@both_ways
async def test_a_call_with_callbacks_of_its_own_is_metered_too(site, runtime, provide, way):
    model = chat(provide(Says("Hi"))).with_config(callbacks=[BaseCallbackHandler()])
    ask = around(side_by_side(node_of(model, way)), 1000)
    assert charged(site, await runtime.run(ask, "owls")) == 42


async def test_a_refused_call_leaves_no_coroutine_unawaited(provide):
    model, token_budget = (
        chat(provide(Says("Hi")), max_tokens=None),
        SimpleNamespace(is_capped=True),
    )
    gc.collect()  # LangChain leaves one of its own for each error of Google's client
    with warnings.catch_warnings(record=True, action="always") as heard:
        with metered(token_budget), pytest.raises(CutShort, match="no output limit"):
            await model.ainvoke("owls")
        gc.collect()
    assert not [one for one in heard if "never awaited" in str(one.message)]


@every_way
async def test_a_call_that_does_not_fit_is_never_sent(runtime, provide, way):
    provider = provide(Says("Hi"))
    run = await runtime.run(around(talking(provider, way), 1000), "ü" * 400)
    assert (run.error.stage, run.error.kind, provider.requests) == ("answer", "limit", [])


@both_ways
async def test_a_model_without_a_limit_is_refused_only_under_a_cap(site, runtime, provide, way):
    provider = provide(Says("Hi"))
    graph = talking(provider, way, max_tokens=None)
    capped = await runtime.run(around(graph, 50_000), "owls")
    assert "'small' has no output limit" in capped.error.message and provider.requests == []
    assert charged(site, await runtime.run(around(graph), "owls", id="free")) == 42
    assert site.events("free", "tokens_settled")[0].usage == CallUsage("small", "openai", 30, 12)


@both_ways
async def test_a_completion_model_is_metered_too(site, runtime, way):
    class Limited(FakeListLLM):
        max_tokens: int = 50

    graph = side_by_side(node_of(Limited(responses=["Hi"]), way))
    paid, refused = [await runtime.run(around(graph, cap), "owls") for cap in (1000, 100)]
    assert (paid.output, refused.error.kind) == ("Hi", "limit")
    assert charged(site, paid) == sum(reserved(site, paid)) > 50


async def test_parallel_nodes_take_turns_under_one_cap(site, runtime, provide):
    model = chat(provide(Says("Hi")))
    nodes = [node_of(model, way) for way in ("invoke", "ainvoke", "ainvoke", "astream")]
    run = await runtime.run(around(side_by_side(*nodes), 500), "owls")
    assert (run.output, charged(site, run)) == ("Hi", 4 * 42)
    assert min(reserved(site, run)) > 250


@pytest.mark.parametrize("sync", [False, True])
async def test_an_endless_tool_loop_in_a_subgraph_stops_in_budget(site, runtime, provide, sync):
    def again() -> str:
        """Look again."""
        return "more"

    provider = provide(Says(tool=("again", {}), usage=(400, 16)))
    loop = StateGraph(MessagesState)
    loop.add_node("model", node_of(chat(provider).bind_tools([again]), "invoke"))
    loop.add_node("tools", ToolNode([again])).add_conditional_edges("model", tools_condition)
    loop.add_edge(START, "model").add_edge("tools", "model")
    run = await runtime.run(around(side_by_side(loop.compile()), 3000, sync=sync), "owls")
    assert run.error.kind == "limit"
    assert 3 * 416 <= len(provider.requests) * 416 == charged(site, run) <= 3000


async def test_a_schema_counts_and_an_image_is_not_counted_as_text(site, runtime, provide):
    class Wordy(Score):
        __doc__ = "word " * 1000

    model = chat(provide(Says('{"value": 7}'))).with_structured_output(Wordy)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 100_000}}

    def look(state):
        return {"messages": [str(model.invoke([HumanMessage([image])]).value)]}

    run = await runtime.run(around(side_by_side(look), 20_000), "owls")
    assert run.output == "7"
    assert reserved(site, run)[0] > 5000 + 4096


@both_ways
@pytest.mark.parametrize(
    ("status", "requests", "is_free"), [(500, 3, False), (429, 3, True), (401, 1, True)]
)
async def test_a_failing_provider_sees_one_request_an_attempt(
    site, runtime, provide, way, status, requests, is_free
):
    provider = provide(Raw(status))
    ask = around(talking(provider, way), 5000, retry=Retry(attempts=3, delay=0))
    run = await runtime.run(ask, "owls")
    assert (run.status, len(provider.requests)) == ("failed", requests)
    assert charged(site, run) == (0 if is_free else sum(reserved(site, run)))


@pytest.mark.parametrize(
    "reply", [Raw(429, headers={"Retry-After": 600}), Raw(429, {"error": {"retry_after": 600}})]
)
async def test_a_providers_delay_is_that_of_the_retry(site, runtime, provide, reply):
    run = await runtime.run(around(talking(provide(reply))), "owls")
    assert site.events(run.id, "attempt_failed")[0].retry_after == 600


async def test_a_cancelled_call_costs_its_reservation(site, runtime, provide):
    provider = provide(Hangs())
    await runtime.start(around(talking(provider), 1000), "owls", id="r")
    await until(lambda: provider.requests)
    await runtime.cancel("r")
    run = await runtime.wait("r", ended=True)
    assert (run.status, [charged(site, run)]) == ("cancelled", reserved(site, run))


def of_the_case(case: Case, talk):
    return {"messages": [case.model_dump_json(), talk.model_dump_json()]}


def its_position(state) -> Position[Verdict]:
    return Position[Verdict].model_validate_json(last(state))


@pytest.mark.parametrize(
    ("replies", "tokens", "reason", "used"),
    [
        ([position(Verdict.BROKEN), position()], 5000, None, 84),
        ([position(Verdict.BROKEN)], 600, "budget_tokens", 42),
        ([Score(value=1)], 5000, "invalid_output", 42),
    ],
)
async def test_a_graph_debates_on_the_pods_budget(runtime, provide, replies, tokens, reason, used):
    graph = talking(provide(*(Says(reply.model_dump_json()) for reply in replies)))
    reader = graph_member(graph, name="reader", input=of_the_case, output=its_position)
    run = await runtime.run(pipeline_of(pod_of(reader, member("b"), tokens=tokens)), CASE)
    assert (run.output.reason, run.output.tokens_used) == (reason, used)


async def test_an_interrupt_fails_the_stage_and_names_the_way_to_ask(runtime):
    run = await runtime.run(around(side_by_side(lambda state: interrupt("Sure?"))), "owls")
    assert "interrupt('Sure?')" in run.error.message and "ask()" in run.error.message


async def test_a_state_that_is_a_model_comes_back_as_one(runtime):
    class State(BaseModel):
        topic: str

    builder = StateGraph(State).add_node("shout", lambda state: {"topic": state.topic.upper()})

    def start(topic: str):
        return State(topic=topic)

    def end(state: State) -> str:
        return state.topic

    graph = builder.add_edge(START, "shout").compile()
    assert (await runtime.run(around(graph, input=start, output=end), "owls")).output == "OWLS"


async def test_a_retry_starts_a_graph_with_a_checkpointer_anew(runtime):
    replies = iter(["", "Hi"])

    def filled(state) -> str:
        assert last(state)
        return last(state)

    graph = side_by_side(lambda state: {"messages": [next(replies)]}, checkpointer=InMemorySaver())
    run = await runtime.run(around(graph, output=filled, retry=Retry(delay=0)), "owls")
    assert run.output == "Hi"


def echo(state):
    return state


GRAPH = side_by_side(echo)
staged = partial(graph_stage, name="a", input=opening, output=last)


async def test_the_plain_function_needs_no_runtime():
    assert await staged(side_by_side(echo, checkpointer=InMemorySaver())).fn("owls") == "owls"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: staged(StateGraph(MessagesState)), r"takes what \.compile\(\) gives"),
        (lambda: graph_stage(GRAPH, input=opening, output=last), "needs name="),
        (lambda: staged(GRAPH, input="messages"), "input= takes a sync function"),
        (lambda: staged(GRAPH, irreversible=True), "cannot be irreversible"),
        (lambda: staged(GRAPH, input=echo), "annotation on 'state'"),
        (lambda: staged(GRAPH, output=echo), "output= needs a return annotation"),
        (lambda: staged(side_by_side(side_by_side(echo, interrupt_after=["n0"]))), "to stop"),
        (lambda: graph_member(GRAPH, name="a", input=opening, output=echo), r"\(case, talk\)"),
        (
            lambda: pod_of(graph_member(GRAPH, name="a", input=of_the_case, output=last)),
            "member 'a' gives str",
        ),
    ],
)
def test_a_mistake_is_named_at_definition(make, message):
    with pytest.raises(DefinitionError, match=message):
        make()
