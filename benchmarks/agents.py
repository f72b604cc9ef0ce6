"""What a long agent loop costs, beside the agent alone, LangGraph and pydantic-ai on DBOS.

A scripted model makes one tool call in each of 200 turns, and every result is another 1 KB. Each
rival runs in a process of its own, first for two turns, so that no import is counted. The stored
bytes are all that its SQLite files hold afterwards.
"""

import asyncio
import json
import secrets
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.figures import at_most, interleaved

TURNS = 200

Turns = Callable[[int], Awaitable[object]]


async def read_page(page: int) -> str:
    """Read a page."""
    return secrets.token_hex(512)


def scripted_agent(**options: Any) -> Any:
    """Its prompt is the number of turns."""
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    async def reply(messages: Any, info: Any) -> ModelResponse:
        turn, turns = len(messages) // 2, int(messages[0].parts[0].content)
        part = ToolCallPart("read_page", {"page": turn}) if turn < turns else TextPart("done")
        return ModelResponse([part], usage=RequestUsage(input_tokens=100, output_tokens=10))

    return Agent(FunctionModel(reply), name="reader", **{"tools": [read_page]} | options)


async def without_limit(agent: Any, turns: int) -> object:
    from pydantic_ai import UsageLimits

    return (await agent.run(str(turns), usage_limits=UsageLimits(request_limit=None))).output


async def measured(run: Turns) -> float:
    await run(2)
    began = time.process_time()
    assert await run(TURNS) == "done"
    return time.process_time() - began


async def alone(path: Path) -> float:
    return await measured(partial(without_limit, scripted_agent()))


async def podwall(path: Path) -> float:
    from podwall import Ref, Runtime, agent_loop, pipeline

    def prompt(turns: int) -> str:
        return str(turns)

    loop = agent_loop(scripted_agent(), prompt=prompt, at_most=TURNS + 1)

    @pipeline
    def reading(turns: Ref[int]) -> Ref[str]:
        return loop(turns)

    async def run(turns: int) -> object:
        return (await runtime.run(reading, turns)).output

    async with Runtime(path) as runtime:
        return await measured(run)


async def dbos(path: Path) -> float:
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", "log_level": "ERROR"})
    agent = scripted_agent(tools=[DBOS.step()(read_page)], capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def run(turns: int) -> object:
        return await without_limit(agent, turns)

    DBOS.launch()
    try:
        return await measured(run)
    finally:
        DBOS.destroy()


async def langgraph(path: Path) -> float:
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, *_: Any, **__: Any) -> Any:
            return self

        def _generate(self, messages: Any, *_: Any, **__: Any) -> ChatResult:
            turn, turns = len(messages) // 2, int(messages[0].content)
            call = {"name": "read_page", "args": {"page": turn}, "id": f"call-{turn}"}
            reply = AIMessage("", tool_calls=[call]) if turn < turns else AIMessage("done")
            return ChatResult(generations=[ChatGeneration(message=reply)])

    async def run(turns: int) -> object:
        config = {"configurable": {"thread_id": str(turns)}, "recursion_limit": 10 * TURNS}
        state = await agent.ainvoke({"messages": [str(turns)]}, config, durability="sync")
        return state["messages"][-1].content

    async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
        agent = create_agent(Scripted(), [read_page], checkpointer=saver)
        return await measured(run)


RIVALS = {rival.__name__: rival for rival in (alone, podwall, langgraph, dbos)}


def seconds_of(rival: str, stored: dict[str, float]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "store.db")
        command = [sys.executable, "-m", "benchmarks.agents", rival, path]
        seconds = json.loads(subprocess.check_output(command))
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        stored[rival] = max(stored.get(rival, 0), path.stat().st_size / 1e6)
    return float(seconds)


def main() -> None:
    stored: dict[str, float] = {}
    seconds = interleaved({rival: partial(seconds_of, rival, stored) for rival in RIVALS})
    for rival, taken in seconds.items():
        times = taken / seconds["alone"]
        print(f"{rival:10} {stored[rival]:6.2f} MB {taken:6.2f} processor s, {times:.2f} times")
    at_most("MB stored", stored["podwall"], 1.5)
    at_most("processor time, times the agent alone", seconds["podwall"] / seconds["alone"], 1.6)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(asyncio.run(RIVALS[sys.argv[1]](Path(sys.argv[2]))))
    else:
        main()
