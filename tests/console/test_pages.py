from urllib.parse import quote

import pytest

from tests.cli.shell import until
from tests.console.serving import MARKUP, Page, serving, shop_in


def act(shop, path, action, status=303, **fields):
    reply = shop.post(path, data={"action": action, "by": "on call"} | fields)
    assert reply.status_code == status, Page(reply.text).text
    return Page(reply.text)


@pytest.mark.servers
def test_a_console_needs_no_code_and_a_worker_carries_out_what_it_was_told(tmp_path):
    shell = shop_in(tmp_path)
    with serving(shell, "console") as console:
        for path in ("/", "/inbox", "/breakers", "/pods", "/traces", "/dead-letters"):
            assert "empty" in console.page(path).values("class")
        assert console.get("/api/runs").status_code == 404
        shell("run", "app.py:delivery", "1", "--id", "parcel", code=3)
        act(console, "/runs/parcel", "signal", about="arrived", value="7")
        assert "No worker serves delivery" in console.page("/runs/parcel").text
        shell("worker", "app.py:delivery", "--until-idle")
        text = console.page("/runs/parcel").text
        assert "This run completed." in text
        assert "on call gave the signal arrived" in text


def test_what_needs_a_person_comes_first(shop):
    stuck = shop.run("payment", 1)
    shop.run("quote", 1)
    text = shop.page("/", owner="treasury").text
    assert text.index("Needs a person") < text.index(stuck) < text.index("Started within")


def test_runs_are_filtered(shop):
    failed, waiting = shop.run("orders", {"units": 1, "fate": "fail"}), shop.run("delivery", 1)

    def listed(**query):
        keys = shop.page("/", **query).values("data-key", "tr")
        return [id for id in keys if id in (failed, waiting)]

    assert listed(since="1h") == listed(owner="shop") == [waiting, failed]
    assert listed(status="failed") == listed(pipeline="orders") == [failed]
    assert listed(past=waiting) == [failed]
    assert listed(owner="treasury") == listed(until="2001-01-01T00:00") == []


def test_a_failed_run_shows_why_and_what_was_undone(shop):
    id = shop.run("orders", {"units": 1, "fate": "fail"})
    page = shop.page(f"/runs/{id}")
    assert "This run failed at ship. 1 effect undone, none left." in page.text
    assert "after 2 attempts" in page.text
    assert 'raise ValueError(f"no truck' in page.text
    node_states = page.node_states()
    assert (node_states["pack"], node_states["ship"], node_states["$output"]) == (
        "undone",
        "failed",
        "not_reached",
    )
    assert page.values("aria-label", "svg")[-2:] == ["failed, failed", "compensated"]
    assert not page.values("data-live")


def test_the_graph_shows_fallbacks_skipped_arms_and_items(shop):
    def node_states(*run):
        return shop.page(f"/runs/{shop.run(*run)}").node_states()

    assert node_states("quote", 1)["exchange_rate"] == "fallback"
    assert list(node_states("orders", {"units": 1}).values()).count("skipped") == 1
    assert list(node_states("forty", 1).values()) == ["done"] * 42


def test_a_version_is_compared_with_the_one_that_it_revises(shop):
    id = shop.run("orders", {"units": 4, "fate": "ask"})
    entry = f"/inbox/{shop.entry(id)}"
    act(shop, entry, "answer", **{"value.0": "2"})
    last = shop.reaches(id, "completed")["versions"][-1]
    page = shop.page(f"/runs/{id}", version=last["version"])
    assert "Changes since v2 ship" in page.text
    assert "With version" in page.text and "units 4 2" in page.text
    assert shop.get(f"/runs/{id}?version={last['version']}&raw=1").json() == last["data"]
    assert "on call answered it" in shop.page(entry).text


def test_a_refused_answer_comes_back_as_it_was_typed(shop):
    id = shop.run("orders", {"units": 1, "fate": "ask"})
    typed = {"value.0": "0", "value.4": "keep dry"}
    page = act(shop, f"/inbox/{shop.entry(id)}", "answer", 422, **typed)
    assert "field 'units'" in page.text
    assert "keep dry" in page.text
    page = act(shop, f"/inbox/{shop.entry(id)}", "answer", 422, by=" ", **{"value.0": "1"})
    assert "Give your name" in page.text
    assert shop.read(id)["status"] == "waiting"


def test_a_debate_has_the_decision_first_and_marks_who_gave_in(shop):
    page = shop.page(f"/runs/{shop.run('review', 'at noon')}", pod="panel")
    order = ['rejected "flaky": no rerun', "Rounds 2 of 3", "Round 1", "Round 2", "Evidence"]
    assert sorted(order, key=page.text.index) == order
    assert "Changed from broken on new evidence: log" in page.text.replace('"', "")
    assert page.text.count("without new evidence") == 1
    assert page.text.count("minority") == 2
    cited = [href[1:] for href in page.values("href") if href.startswith("#")]
    assert len(cited) == 6
    assert set(cited) <= set(page.values("id"))
    assert "no rerun after ReadTimeout at noon" in shop.page("/pods").text


def test_a_retry_is_recorded_with_who_asked(shop):
    id = shop.run("orders", {"units": 1, "fate": "stick"})
    assert shop.page(f"/runs/{id}").node_states()["pack"] == "undo_failed"
    shop.shell.write(f"{id}.mended", "")
    act(shop, f"/runs/{id}", "retry")
    shop.reaches(id, "failed")
    assert shop.actor(id, "retry_requested") == "on call"
    assert "Nothing was changed" in act(shop, f"/runs/{id}", "retry", 409).text


@pytest.mark.parametrize(
    ("finding", "status", "output"), [("result", "completed", "paid"), ("not_done", "failed", None)]
)
def test_a_stage_in_doubt_is_resolved(shop, finding, status, output):
    id = shop.run("payment", 1)
    assert shop.page(f"/runs/{id}").node_states()["pay"] == "in_doubt"
    act(shop, f"/runs/{id}", "resolve", about="pay", finding=finding, value="paid")
    assert shop.reaches(id, status)["output"] == output
    assert shop.actor(id, "resolved") == "on call"


def test_a_run_is_cancelled_and_a_page_dismissed(shop):
    id = shop.run("delivery", 1)
    act(shop, f"/runs/{id}", "cancel")
    shop.reaches(id, "cancelled")
    assert shop.actor(id, "cancel_requested") == "on call"
    entry = shop.entry(shop.run("review", "late"))
    act(shop, f"/inbox/{entry}", "dismiss", by="")
    assert "This page is closed" in shop.page(f"/inbox/{entry}").text


def test_a_breaker_is_reset(shop):
    shop.run("quote", 1)
    assert "exchange open" in shop.page("/breakers").text
    act(shop, "/breakers", "reset", about="exchange")
    assert "closed by on call" in shop.page("/breakers").text


def test_a_dead_letter_is_traced_and_redelivered_or_discarded(shop):
    lost, given_up = shop.publish("lost vase"), shop.publish("lost cause")
    text = shop.page(f"/traces/{lost}").text
    assert all(one in text for one in ("Placed consumed", "Billed dead", "Mailed never published"))
    assert lost in shop.page("/traces").text
    *_, first, second = shop.page("/dead-letters").values("data-key", "section")
    assert first not in shop.page("/dead-letters", first=99).values("data-key")
    opened = shop.shell.write("post-is-open", "")
    act(shop, "/dead-letters", "redeliver", about=first)
    act(shop, "/dead-letters", "discard", about=second, by="")
    until(lambda: "Mailed published" in shop.page(f"/traces/{lost}").text)
    opened.unlink()
    assert shop.actor(f"{first}:2", "run_started") == "on call"
    assert "dead, and discarded" in shop.page(f"/traces/{given_up}").text
    act(shop, "/dead-letters", "discard", 409, about=first)


def test_what_users_and_models_wrote_stays_text(shop):
    failed = shop.run("orders", {"units": 1, "fate": "fail", "note": MARKUP}, MARKUP)
    asking = shop.run("orders", {"units": 1, "fate": "ask", "note": MARKUP})
    debated, event = shop.run("review", MARKUP), shop.publish(f"lost {MARKUP}")
    paths = ["/", "/pods", "/dead-letters", f"/traces/{event}", f"/?owner={quote(MARKUP)}"]
    paths += [f"/runs/{quote(failed, safe='')}", f"/runs/{asking}?version=2&against=0"]
    paths += [f"/runs/{debated}", f"/runs/{debated}?pod=panel", f"/runs/x{quote(MARKUP)}"]
    paths += [f"/inbox/{shop.entry(id)}" for id in (asking, debated)]
    pages = {path: Page(shop.get(path).text) for path in paths}
    pages["form"] = act(shop, paths[-2], "answer", 422, by=MARKUP, **{"value.4": MARKUP})
    for path, page in pages.items():
        assert "<img id=planted" in page.text, path
        assert "planted" not in page.values("id"), path
        assert len(page.values("tag", "script")) == 1, path
        assert all(one[0] in "/#" for one in page.values("src") + page.values("href")), path


def test_control_characters_are_spelt_out(shop):
    id = shop.run("orders", {"units": 1, "fate": "fail", "note": "a\u202eb\x00"})
    assert "no truck a\\u202eb\\x00" in shop.page(f"/runs/{id}").text


def test_a_large_value_is_cut_and_says_so(shop):
    id = shop.run("orders", {"units": 1, "note": "x" * 2_000_000})
    for query in ({}, {"version": 2}):
        page = shop.page(f"/runs/{id}", **query)
        assert len(page.text) < 100_000
        assert "This is only its beginning" in page.text


def visit_with_odd_values(shop):
    waiting, stuck = shop.run("delivery", 1), shop.run("payment", 1)
    entry = shop.entry(shop.run("orders", {"units": 1, "fate": "ask"}))
    shop.run("quote", 1), shop.run("review", "x"), shop.publish("lost glove")
    names = {
        "/": "status pipeline owner since until past",
        f"/runs/{stuck}": "pod version against first",
        f"/runs/{stuck}?version=0&": "against raw",
        "/runs/": "id",
        "/inbox": "owner kind past",
        "/pods": "last",
        "/costs": "days by",
        "/traces": "id",
        "/dead-letters": "subscriber first",
    }
    forms = [(f"/runs/{waiting}", "signal", "arrived"), (f"/runs/{stuck}", "resolve", "pay")]
    forms += [(f"/inbox/{entry}", "answer", ""), ("/dead-letters", "redeliver", "x")]
    for odd in ("%00", "%FF", "-1", "9" * 5000, "nan"):
        for path, parameters in names.items():
            for name in parameters.split():
                reply = shop.get(f"{path}{'' if '?' in path else '?'}{name}={odd}")
                assert reply.status_code in (200, 404, 422), (path, name, odd)
        for path, action, about in forms:
            for field in ("about", "finding", "by"):
                body = f"action={action}&about={about}&by=x&value=1e999&value.0=nan&{field}={odd}"
                assert shop.post(path, content=body).status_code in (404, 409, 422), (path, body)
    for path in ("/", "/inbox", "/breakers", "/pods", "/traces", "/dead-letters"):
        assert "empty" not in shop.page(path).values("class")


def test_odd_values_are_refused_and_break_nothing(shop):
    visit_with_odd_values(shop)


@pytest.mark.servers
def test_the_pages_work_on_postgresql_and_temporal(tmp_path, postgres_url, temporal):
    options = ("--ledger", postgres_url, "--engine", temporal.url)
    with serving(shop_in(tmp_path), "serve", "app.py", *options) as shop:
        visit_with_odd_values(shop)
