"""Keeping an effect from a run's page, and how it shows there and in the API."""

from podwall import Runtime
from podwall.console import create_app
from tests.console.serving import Page, client_of
from tests.mailing import mailing, planned_mailing


async def test_one_step_or_all_of_a_stage_are_kept_from_the_page():
    async def keep(about, by):
        form = {"action": "resolve", "about": about, "finding": "keep", "by": by}
        assert (await client.post("/runs/r", data=form)).status_code == 303
        await runtime.wait("r")
        return Page((await client.get("/runs/r")).text)

    async with Runtime(":memory:", engine="local", serve=[planned_mailing]) as runtime:
        client = client_of(create_app(runtime), "127.0.0.1", "http://localhost")
        await runtime.run(planned_mailing, [1, 2, 3], id="r")
        assert (
            "Let the effects of all 3 steps stand" in Page((await client.get("/runs/r")).text).text
        )
        page = await keep("send[1]", "ann")
        assert (
            "Let the effects of all 2 steps stand, and undo the rest. What send[2], send[3] did "
            "stands. A worker undoes hold[0]. The run ends as failed."
        ) in page.text
        page = await keep("send", "<b>bob</b>")
        whole = (await client.get("/api/runs/r?whole=true")).json()
    assert "Effects: 1 undone, and 3 STILL STANDING." in page.text
    assert "send[1] kept by ann, and stands" in page.text
    assert "send[3] kept by <b>bob</b>, and stands" in page.text
    calls = [state for node, state in page.node_states().items() if " call " in node]
    assert calls == ["undone", "kept", "kept", "kept", "failed"]
    decided = [event for event in whole["events"] if event["kind"] == "resolved"]
    assert whole["status"] == "failed"
    assert [event["actor"] for event in decided] == ["ann", "<b>bob</b>", "<b>bob</b>"]


async def test_the_graph_shows_a_kept_stage():
    async with Runtime(":memory:", engine="local") as runtime:
        client = client_of(create_app(runtime), "127.0.0.1", "http://localhost")
        await runtime.run(mailing, [1, 2], id="r")
        await runtime.resolve("r", "send", keep=True)
        await runtime.wait("r")
        states = Page((await client.get("/runs/r")).text).node_states()
    assert (states["hold"], states["send"]) == ("undone", "kept")
