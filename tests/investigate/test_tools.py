"""An agent's tools may have effects that the ledger knows nothing of."""

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import FunctionToolset

from podwall import Ref, pipeline
from podwall.integrations.langgraph import graph_stage
from podwall.integrations.models import agent_stage


def about(topic: str) -> str:
    return topic


def with_tool_added_later(tool):
    agent = Agent(TestModel())
    made = agent_stage(agent, name="write", prompt=about)
    agent.tool_plain(tool)
    return made


def with_toolset(tool):
    agent = Agent(TestModel(), toolsets=[FunctionToolset([tool]).prefixed("mail")])
    return agent_stage(agent, name="write", prompt=about)


def with_tool_node(tool):
    def opening(topic: str):
        return {"messages": [AIMessage("", tool_calls=[{"name": "send", "args": {}, "id": "1"}])]}

    def last(state) -> str:
        return state["messages"][-1].content

    graph = StateGraph(MessagesState).add_node("tools", ToolNode([tool])).add_edge(START, "tools")
    return graph_stage(graph.compile(), name="write", input=opening, output=last)


def pipeline_of(write):
    @pipeline
    def letter(topic: Ref[str]) -> Ref[str]:
        return write(topic)

    return letter


@pytest.mark.parametrize("make", [with_tool_added_later, with_toolset, with_tool_node])
async def test_replay_calls_it_only_by_name_and_fork_warns(harness, make):
    sent = []

    def send() -> str:
        """Send an e-mail."""
        sent.append("mail")
        return "sent"

    letter = pipeline_of(make(send))
    assert (await harness.run(letter, "hello")).status == "completed"
    [step] = (await harness.replay(letter))["steps"]
    assert (step["verdict"], len(sent)) == ("skipped", 1)
    assert step["reason"] == "its tools may have effects; --stage calls it"
    [step] = (await harness.replay(letter, stage="write"))["steps"]
    assert (step["verdict"], len(sent)) == ("same", 2)
    plan, _ = await harness.fork(letter, "write")
    assert plan["tools"] == ["write"]


async def test_an_agent_without_tools_is_replayed(harness):
    letter = pipeline_of(agent_stage(Agent(TestModel()), name="write", prompt=about))
    await harness.run(letter, "hello")
    assert [step["verdict"] for step in (await harness.replay(letter))["steps"]] == ["same"]
    assert (await harness.fork(letter, "write"))[0]["tools"] == []
