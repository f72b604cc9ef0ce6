"""Agent loops on a run's page, and their approvals."""

import pytest

from podwall import Runtime
from podwall.console import create_app, transcripts
from tests.console.serving import Page, client_of
from tests.looped import TICKET, desk_of, eventful, hostile
from tests.loops.scripted import call


@pytest.fixture
async def runtime():
    async with Runtime(":memory:", engine="local") as opened:
        yield opened


@pytest.fixture
def client(runtime):
    return client_of(create_app(runtime), "127.0.0.1", "http://localhost")


async def page_of(client, path):
    return Page((await client.get(path)).raise_for_status().text)


async def question_of(runtime, pipeline):
    await runtime.run(pipeline, TICKET, id="r")
    [question] = await runtime.inbox()
    return f"/inbox/{question.id}"


async def test_a_run_shows_its_transcript_first_and_none_of_the_bookkeeping(runtime, client):
    question = await question_of(runtime, eventful)
    page = await page_of(client, "/runs/r")
    assert page.values("data-state") == [
        *("done", "failed", "done", "done", "refused", "refused", "failed", "not_made", "waiting")
    ]
    ids = page.values("id")
    assert ids.index("transcripts") < ids.index("graph") and "calls" not in ids
    assert question in page.values("href")
    assert not [name for name in ("check", "prompt", "tools") if f"support.{name}" in page.text]
    assert page.values("title", "th").count("support.model, in support") == 1
    assert "Made in the agent loop support" in (await page_of(client, "/runs/r?version=4")).text
    whole = (await client.get("/api/runs/r?whole=true")).json()
    assert [loop["stage"] for loop in whole["loops"]] == ["support", "researcher"]


async def test_a_long_transcript_is_paged_and_a_loop_can_be_chosen(runtime, client, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_REPLIES", 2)
    monkeypatch.setattr(transcripts, "MAX_LOOPS", 1)
    await question_of(runtime, eventful)
    latest = await page_of(client, "/runs/r")
    first = await page_of(client, "/runs/r?loop=support&reply=1")
    assert (latest.values("data-reply"), first.values("data-reply")) == (["3", "4"], ["1", "2"])
    assert "/runs/r?loop=support&reply=1#transcripts" in latest.values("href")
    [inner] = [one for one in first.values("href") if "loop=researcher" in one]
    assert "Where is A1?" in (await page_of(client, inner)).text
    assert (await client.get("/runs/r?loop=nothing")).status_code == 404


async def test_an_approval_takes_only_a_clear_verdict_and_only_one(runtime, client):
    question = await question_of(runtime, desk_of(call("close_account", customer="c"), "Done."))
    assert (await client.get(f"/api{question}")).json()["tool"] == "close_account"
    form = {"action": "decide", "by": "ann", "note": "Keep it open."}
    unclear = await client.post(question, data=form)
    assert unclear.status_code == 422 and "Keep it open." in Page(unclear.text).text
    assert (await client.post(question, data=form | {"verdict": "refuse"})).status_code == 303
    late = await client.post(question, data=form | {"verdict": "approve", "by": "bo"})
    assert late.status_code == 409 and "Refused by ann. Keep it open." in Page(late.text).text
    await runtime.wait("r")
    run = await page_of(client, "/runs/r")
    assert run.values("data-state") == ["refused"] and "failed" not in run.node_states().values()


async def test_a_models_text_stays_text_and_what_is_cut_can_be_had_whole(runtime, client):
    question = await question_of(runtime, hostile)
    for path in ("/runs/r", question):
        page = await page_of(client, path)
        assert "planted" not in page.values("id") and not {"\x1b", "\u202e"} & {*page.text}
    assert "Only the first 20,000 of 100,294 characters" in page.text
    [whole] = {one for one in page.values("href") if "about=" in one}
    assert (await client.get(whole)).json()["arguments"]["reason"].endswith("x" * 100_000)
