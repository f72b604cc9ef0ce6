"""Each stated limit, at it and past it. Large sizes get a process with capped memory and CPU."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

from podwall import DefinitionError, InputError, Records, Ref, Runtime, pipeline, stage
from tests.cli.shell import Shell, finish

MEMORY, SECONDS = 600 * 2**20, 30
MIB = 2**20

APP = """
    from typing import Any
    from podwall import Ref, each, pipeline, stage

    @stage
    async def size(value: Any) -> int:
        return len(value)

    @stage
    async def text(length: int) -> str:
        return "x" * length

    @stage
    async def nest(levels: int) -> Any:
        value = []
        for _ in range(levels - 1):
            value = [value]
        return value

    @stage
    async def numbers(count: int) -> list[int]:
        return [0] * count

    @stage
    async def same(n: int) -> int:
        return n

    @stage
    async def mistyped(count: int) -> dict[str, list[str]]:
        return {"words": [1] * count}

    @pipeline
    def wrong(n: Ref[int]) -> Ref[int]:
        return size(mistyped(n))

    @pipeline
    def words(value: Ref[list[str]]) -> Ref[int]:
        return size(value)

    @pipeline
    def given(value: Ref[Any]) -> Ref[int]:
        return size(value)

    @pipeline
    def large(n: Ref[int]) -> Ref[int]:
        return size(text(n))

    @pipeline
    def deep(n: Ref[int]) -> Ref[int]:
        return size(nest(n))

    @pipeline
    def wide(n: Ref[int]) -> Ref[int]:
        return size(each(numbers(n), same, concurrency=200))
"""
CHAIN = """
    from app import *

    @pipeline
    def long(n: Ref[int]) -> Ref[int]:
        for _ in range({}):
            n = same(n)
        return n
"""


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))


@pytest.fixture
def capped(tmp_path):
    shell = Shell(tmp_path)
    shell.write("app.py", APP)
    return lambda *words, code: finish(shell.start(*words, "--json", preexec_fn=cap), code=code)


@pytest.mark.servers
@pytest.mark.parametrize(
    ("name", "size", "output"),
    [("large", 16 * MIB - 2, 16 * MIB - 2), ("deep", 100, 1), ("wide", 10_000, 10_000)],
)
def test_a_result_at_a_limit_is_handed_on(capped, name, size, output):
    assert capped("run", f"app.py:{name}", size, code=0).json["output"] == output


@pytest.mark.parametrize(
    ("name", "size", "limit"),
    [("large", 100 * MIB, "16 MiB"), ("deep", 10**6, "100 levels"), ("wide", 10**6, "10,000")],
)
def test_a_result_past_a_limit_fails_its_run_with_the_limits_name(capped, name, size, limit):
    error = capped("run", f"app.py:{name}", size, code=1).json["error"]
    assert error["kind"] == "limit"
    assert limit in error["message"]


@pytest.mark.parametrize(
    ("opening", "middle", "closing", "times", "limit"),
    [('"', "x", '"', 100 * MIB, "16 MiB"), ("", "[", "", 10**6, "100 levels")],
)
def test_an_input_past_a_limit_starts_nothing(
    capped, tmp_path, opening, middle, closing, times, limit
):
    (tmp_path / "input.json").write_text(opening + middle * times + closing)
    assert limit in capped("run", "app.py:given", "input.json", code=2).err
    assert not (tmp_path / ".podwall").exists()


@pytest.mark.servers
def test_a_result_of_millions_of_bad_items_fails_its_run(capped):
    error = capped("run", "app.py:wrong", 2_000_000, code=1).json["error"]
    assert "field 'words[0]': Input should be a valid string" in error["message"]


@pytest.mark.servers
@pytest.mark.parametrize(
    ("size", "cause"), [(2048 * MIB, "past the limit of 1 GiB"), (800 * MIB, "process's memory")]
)
def test_a_huge_batch_gets_a_message(capped, tmp_path, size, cause):
    with open(tmp_path / "batch.jsonl", "wb") as file:
        file.truncate(size)
    assert cause in capped("run", "app.py:given", "batch.jsonl", code=2).err


@pytest.mark.servers
def test_a_batch_of_millions_of_bad_rows_is_refused_at_its_first(capped, tmp_path):
    (tmp_path / "batch.jsonl").write_text("1\n" * 10_000_000)
    assert "line 1: Input should be" in capped("run", "app.py:words", "batch.jsonl", code=2).err


SERVED = """
import asyncio
from pydantic import BaseModel
from podwall import Ref, Runtime, ask, pipeline, wait_for
from podwall.console import create_app
from tests.console.serving import client_of

class Notes(BaseModel):
    words: list[str] | None

@pipeline
def noted(notes: Ref[Notes]) -> Ref[Notes | None]:
    wait_for("more", Notes)
    return ask("desk", "Which words?", notes, answer=Notes)

async def post_everywhere():
    body = b'{"words":[%b1]}' % (b"1," * 2_000_000)
    async with Runtime(":memory:", engine="local", serve=[noted]) as runtime:
        await runtime.run(noted, Notes(words=None), id="r")
        [question] = await runtime.inbox()
        client = client_of(create_app(runtime), "127.0.0.1", "http://localhost")
        for path in ("pipelines/noted/runs", f"inbox/{question.id}/answer", "runs/r/signals/more"):
            headers = {"content-type": "application/json"}
            reply = await client.post(f"/api/{path}", content=body, headers=headers)
            print(reply.status_code, "words[0]" in reply.text)

asyncio.run(post_everywhere())
"""


@pytest.mark.servers
def test_a_body_of_millions_of_bad_items_gets_422():
    command = [sys.executable, "-c", SERVED]
    root = Path(__file__).parents[2]
    served = subprocess.run(command, cwd=root, preexec_fn=cap, capture_output=True, text=True)
    assert served.stdout == "422 True\n" * 3, served.stderr


@pytest.mark.servers
def test_a_graph_at_the_limit_runs(capped, tmp_path):
    Shell(tmp_path).write("chain.py", CHAIN.format(10_000))
    assert capped("run", "chain.py:long", 3, "--ledger", ":memory:", code=0).json["output"] == 3


def test_a_graph_past_the_limit_is_refused_as_it_is_drawn(capped, tmp_path):
    Shell(tmp_path).write("chain.py", CHAIN.format(10**9))
    assert "10,000" in capped("run", "chain.py:long", 3, code=2).err


def same(n: int) -> int:
    return n


def unchanged(n: Ref[int]) -> Ref[int]:
    return n


def counting(name):
    """A pipeline whose stage, owner and records have this name, and whose input is a key."""
    counts = Records(name, int)

    @stage(name=name)
    async def count(key: str) -> int:
        return await counts.aupdate(key, lambda n: (n or 0) + 1)

    @pipeline(name=name, owner=name)
    def counted(key: Ref[str]) -> Ref[int]:
        return count(key)

    return counted


async def test_names_ids_and_keys_at_the_limit_are_kept_whole():
    counted, ids = counting("n" * 200), ["é" * 199 + last for last in "ab"]
    async with Runtime(":memory:") as runtime:
        ended = [await runtime.run(counted, each, id=each) for each in ids]
    assert [(run.id, run.output) for run in ended] == [(each, 1) for each in ids]


@pytest.mark.parametrize(
    "define",
    [
        lambda name: Records(name, int),
        lambda name: stage(name=name)(same),
        lambda name: pipeline(name=name)(unchanged),
        lambda name: pipeline(owner=name)(unchanged),
    ],
    ids=["records", "stage", "pipeline", "owner"],
)
def test_a_name_past_the_limit_is_refused_as_it_is_defined(define):
    with pytest.raises(DefinitionError, match="up to 200"):
        define("n" * 201)


async def test_an_id_past_the_limit_starts_nothing_and_a_key_fails_its_run():
    counted = counting("n")
    async with Runtime(":memory:") as runtime:
        with pytest.raises(InputError, match="id is past the limit of 200 characters"):
            await runtime.run(counted, "key", id="i" * 201)
        assert (await runtime.run(counted, "key")).output == 1
        run = await runtime.run(counted, "k" * 201)
    assert "key is past the limit of 200 characters" in run.error.message
