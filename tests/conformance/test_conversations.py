"""Agent loops that remember the earlier runs of their sequence."""

import asyncio
from contextlib import closing
from functools import partial

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import UserPromptPart

from podwall import Choreography, DefinitionError, Fatal, Ref, agent_loop, pipeline, stage
from podwall.define.pipeline import program_of
from podwall.investigate.fork import Fork
from podwall.ledger import payloads
from podwall.ledger.bus.routing import Bus, new_journal
from podwall.ledger.database import Database
from podwall.ledger.journal import Author
from podwall.ledger.prune import prune
from tests.loops.scripted import Script, around, call

LONG = "Our records go on and on. " * 40


class Message(BaseModel):
    text: str
    chat: str = "c"


def text_of(message: Message) -> str:
    return message.text


@stage(compensate=lambda: None)
async def refund(euros: int) -> str:
    return "refunded"


@stage(irreversible=True)
async def mail(to: str) -> str:
    return "sent"


async def look_up() -> str:
    return LONG


@stage
async def close(message: Message, reply: object) -> object:
    if "fail" in message.text:
        raise Fatal("the desk is shut")
    return reply


def act(messages):
    """Calls the tools that the prompt names, and then answers."""
    last = messages[-1].parts[-1]
    if isinstance(last, UserPromptPart):
        known = {"refund": {"euros": 5}, "mail": {"to": "you"}, "look_up": {}}
        if calls := [call(name, known[name]) for name in known if name in last.content]:
            return calls
    return "Done."


def chat_of(model, remember=True, **options):
    agent = Agent(model, tools=[look_up], **options)
    loop = agent_loop(
        agent, name="desk", prompt=text_of, at_most=4, tools=[refund, mail], remember=remember
    )

    @pipeline(labels=lambda m: {"chat": m.chat}, one_at_a_time="chat")
    def chat(message: Ref[Message]):
        return close(message, loop(message))

    return chat


def seen(model):
    """The latest request's history, a word or a text for each part."""
    parts = (part for message in model.messages for part in message.parts)
    return [
        part.tool_name + "()" if part.part_kind == "tool-call" else part.content for part in parts
    ]


async def test_messages_that_come_at_once_each_see_the_turns_before_them(site, runtime):
    model = Script(act)
    chat = chat_of(model, system_prompt="Be kind.")
    texts = ["look_up one", "two", "three"]
    await asyncio.gather(*(runtime.run(chat, Message(text=text)) for text in texts))
    assert seen(model) == [
        "Be kind.",
        "look_up one",
        "look_up()",
        LONG,
        "Done.",
        "two",
        "Done.",
        "three",
    ]
    digests = site.read(lambda tx: dict(payloads.sizes(tx)))
    assert (
        sum(LONG.encode() in site.read(lambda tx, d=d: payloads.raw(tx, d)) for d in digests) == 1
    )
    await runtime.run(chat, Message(text="hello", chat="other"))
    assert seen(model) == ["Be kind.", "hello"]


async def test_a_number_keeps_the_last_runs_and_a_deploy_changes_the_system_prompt(runtime):
    model = Script(act)
    for text in ("one", "two", "three"):
        await runtime.run(
            chat_of(model, remember=1, system_prompt=text.upper()), Message(text=text)
        )
    assert seen(model) == ["THREE", "two", "Done.", "three"]


async def test_a_failed_run_leaves_its_prompt_and_what_was_not_undone(runtime):
    model = Script(act)
    chat = chat_of(model)
    run = await runtime.run(chat, Message(text="refund, mail, fail"))
    assert run.status == "stuck"
    await runtime.resolve(run.id, "mail", keep=True)
    await runtime.run(chat, Message(text="refund and fail"))
    await runtime.run(chat, Message(text="well?"))
    await runtime.run(chat, Message(text="hello?"))
    assert seen(model) == [
        *("refund, mail, fail", "mail()", "sent", "refund and fail"),
        *("well?", "Done.", "hello?"),
    ]


class Reply(BaseModel):
    to: str


@stage
async def wrap(message: Message, reply: object) -> Reply:
    return Reply(to=message.text)


@stage
async def deliver(reply: Reply) -> None:
    if "fail" in reply.to:
        raise Fatal("nobody is there")


def discard(letter, tx):
    Bus(tx, new_journal(), Author("me")).discard(letter)


async def test_a_completed_run_that_its_correlation_undid_leaves_only_what_stands(site):
    model = Script(act)
    agent = Agent(model, tools=[look_up])
    loop = agent_loop(agent, name="desk", prompt=text_of, at_most=4, tools=[refund], remember=True)

    @pipeline(labels=lambda m: {"chat": m.chat}, one_at_a_time="chat")
    def chat(message: Ref[Message]) -> Ref[Reply]:
        return wrap(message, loop(message))

    async with site.runtime(Choreography("shop", saga=[chat, deliver])) as runtime:
        for text in ("refund", "refund, look_up, fail"):
            await runtime.publish(Message(text=text))
            await runtime.idle()
        assert pruned(site, 0) == 1  # only the first `deliver`: a turn keeps the run that undid it
        await runtime.publish(Message(text="well?"))
        await runtime.idle()
        [letter] = await runtime.runs(status="failed")
        await runtime._worker.ledger.write(partial(discard, letter.id))
        assert pruned(site, 0, dry_run=True) == pruned(site, 0) == 6
        assert await runtime.runs() == []
    assert seen(model) == [
        *("refund", "refund()", "refunded", "Done."),
        *("refund, look_up, fail", "look_up()", LONG, "well?"),
    ]


async def test_a_fork_reads_its_originals_memory_and_adds_none(runtime):
    model = Script(act)
    chat = chat_of(model)
    for text in ("one", "two", "three"):
        await runtime.run(chat, Message(text=text), id=text)
    await Fork("two", program_of(chat), ["desk"], id="f").start(runtime, "ann", despite_risks=True)
    await runtime.wait("f")
    assert seen(model) == ["one", "Done.", "two"]
    await runtime.run(chat, Message(text="four"))
    assert seen(model)[::2] == ["one", "two", "three", "four"]


class Answer(BaseModel):
    number: int


async def test_a_structured_output_is_remembered_with_its_call(runtime):
    model = Script(call("final_result", number=1))
    for text in ("one", "two", "three"):
        await runtime.run(chat_of(model, output_type=Answer), Message(text=text))
    turn = ["final_result()", "Final result processed."]
    assert seen(model) == ["one", *turn, "two", *turn, "three"]


async def test_remembering_needs_a_sequence(runtime):
    with pytest.raises(DefinitionError, match="one_at_a_time="):
        await runtime.run(around(Agent(Script("Hi.")), remember=True), "hello")


def pruned(site, older_than, **options):
    with closing(Database(site.ledger, now=site.clock.now)) as database:
        return prune(database, older_than, "me", **options).runs


@pytest.mark.parametrize(("remember", "kept"), [(True, 3), (1, 1)])
async def test_prune_takes_what_is_remembered_whole_or_not_at_all(site, runtime, remember, kept):
    for text in ("one", "two", "three"):
        site.clock.skip(100)
        await runtime.run(chat_of(Script(act), remember), Message(text=text))
    assert pruned(site, 50) == 3 - kept
    assert pruned(site, 0) == kept


@pytest.mark.parametrize("at_once", [1, 100])
async def test_prune_never_brings_an_older_run_back_to_mind(site, runtime, monkeypatch, at_once):
    monkeypatch.setattr("podwall.ledger.prune._AT_ONCE", at_once)
    model = Script(act)
    for text in ("fail", "two", "three"):  # the first one's page keeps it
        await runtime.run(chat_of(model, 1), Message(text=text))
    assert pruned(site, 0) == 1
    await runtime.run(chat_of(model, 1), Message(text="four"))
    assert seen(model) == ["three", "Done.", "four"]
    [page] = await runtime.inbox()
    await runtime.dismiss(page.id)
    assert pruned(site, 0) == 3
