"""Recorded conversations, through the real OpenAI client and three workers that get killed.

The server answers from the recording, and refuses a request whose history differs from it.
PODWALL_TEST_CONVERSATIONS says how many of the 100 to take.
"""

import asyncio
import json
import os
import random
from functools import cache

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, RunContext, Tool
from pydantic_ai.messages import ToolReturnPart

from podwall import Queue, Ref, agent_loop, context, pipeline
from podwall.core.values import ACTIVE, ENDED
from podwall.ledger import runs
from tests.conformance.effects import at_service
from tests.conformance.site import ROOT
from tests.models.provider import Provider, Raw, model_at

DATA = ROOT.parent / "shared/data/agents"
WRITES = ("book_", "cancel_", "update_", "send_")
HOW_MANY = int(os.environ.get("PODWALL_TEST_CONVERSATIONS", "4"))

pytestmark = [
    pytest.mark.servers,
    pytest.mark.skipif(not DATA.exists(), reason="needs ../shared/data/agents"),
]


@cache
def recordings():
    lines = (DATA / "airline.jsonl").read_text().splitlines()
    return {one["id"]: one["messages"] for one in map(json.loads, lines)}


class Message(BaseModel):
    conversation: str
    text: str


def text_of(message: Message) -> str:
    return message.text


def recorded_tool(name):
    async def call(ctx: RunContext[str], **_):
        parts = (part for message in ctx.messages for part in message.parts)
        number = sum(isinstance(part, ToolReturnPart) for part in parts)
        if name.startswith(WRITES):
            at_service(f"{ctx.deps} {number}", context().key)
        return [m for m in recordings()[ctx.deps] if m["role"] == "tool"][number]["content"]

    return Tool.from_schema(call, name, name, {"type": "object"}, takes_ctx=True)


def airline_at(url):
    policy = (DATA / "airline_policy.md").read_text()
    names = {m["name"] for messages in recordings().values() for m in messages if "name" in m}
    agent = Agent(
        model_at(url),
        deps_type=str,
        instructions=lambda ctx: f"{policy}\n{ctx.deps}",
        tools=[recorded_tool(name) for name in sorted(names)],
    )
    loop = agent_loop(
        agent,
        name="agent",
        prompt=text_of,
        deps=lambda m: m.conversation,
        at_most=40,
        remember=True,
    )

    @pipeline(
        labels=lambda m: {"conversation": m.conversation},
        queue=Queue("airline", concurrency=6),
        one_at_a_time="conversation",
    )
    def airline(message: Ref[Message]) -> Ref[str]:
        return loop(message)

    return airline


# The workers' processes get the server's address from the test.
served = airline_at(url) if (url := os.environ.get("PODWALL_TEST_PROVIDER")) else None


def essence(message):
    """Without the spaces in a call's arguments, which pydantic-ai takes out."""
    calls = [
        (c["id"], c["function"]["name"], json.loads(c["function"]["arguments"]))
        for c in message.get("tool_calls") or ()
    ]
    return message["role"], message.get("content") or "", calls, message.get("tool_call_id")


def answer(request, differing):
    system, *sent = request["messages"]
    recorded = recordings()[system["content"].rpartition("\n")[2]]
    if [*map(essence, sent)] != [*map(essence, recorded[: len(sent)])]:
        differing.append(request)
        return Raw(400)
    [reply] = recorded[len(sent) :][:1] or [{"role": "assistant", "content": "Goodbye."}]
    choice = {"index": 0, "message": reply, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    head = {"id": "r", "created": 1, "model": request["model"], "object": "chat.completion"}
    return Raw(200, head | {"choices": [choice], "usage": usage})


@pytest.mark.timeout(120 + 30 * HOW_MANY)
async def test_every_conversation_ends_and_each_write_lands_once(site, monkeypatch, request):
    chosen, differing, chance = dict([*recordings().items()][:HOW_MANY]), [], random.Random(0)
    server = Provider(lambda asked: answer(asked, differing))
    request.addfinalizer(server.close)
    monkeypatch.setenv("PODWALL_TEST_PROVIDER", server.url)
    monkeypatch.setitem(globals(), "served", airline_at(server.url))
    workers, kills, last_kill = [site.spawn(served) for _ in range(3)], 0, 0
    await site.noted("worker ready", 3)
    said = [(name, m) for name, messages in chosen.items() for m in messages if m["role"] == "user"]
    async with site.runtime(drain=0) as runtime:
        for name, message in said:
            await runtime.start(served, Message(conversation=name, text=message["content"]))
    while sum((ended := site.read(lambda tx: runs.tally(tx, ["airline"], ENDED))).values()) < len(
        said
    ):
        await asyncio.sleep(chance.uniform(0.05, 0.3))
        holders = " ".join(
            run.worker or "" for run in site.read(lambda tx: runs.search(tx, statuses=ACTIVE))
        )
        busy = [one for one in workers if f"-{one.popen.pid}-" in holders]
        if busy and len(server.requests) > last_kill + 15:
            victim, kills, last_kill = chance.choice(busy), kills + 1, len(server.requests)
            victim.kill()
            workers[workers.index(victim)] = site.spawn(served)
    assert differing == []
    assert ended == {"completed": len(said)}
    results = {name: [m for m in ms if m["role"] == "tool"] for name, ms in chosen.items()}
    writes = [
        [name, str(number)]
        for name in chosen
        for number, result in enumerate(results[name])
        if result["name"].startswith(WRITES)
    ]
    assert sorted(note.split()[1:3] for note in site.world.notes("service")) == sorted(writes)
    assert kills >= 2
    print(f"{len(said)} runs, {len(server.requests)} requests, {len(writes)} writes, {kills} kills")
