import json
import subprocess
import sys

import pytest

from tests.cli.shell import ROOT, Shell
from tests.console.browsing import expect
from tests.console.serving import MARKUP, serving, shop_in

pytestmark = [pytest.mark.servers, pytest.mark.timeout(900)]

EXAMPLES = ROOT / "examples"


def test_a_rejected_triage_is_followed_to_its_evidence(tab, tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "triage/demo.py", tmp_path / "shop"], check=True)
    job = json.loads((tmp_path / "shop/job.json").read_text()) | {"runs": 3}
    shell = Shell(tmp_path)
    shell("run", f"{EXAMPLES}/triage/app.py:triage", json.dumps(job), "--id", "build-1")
    with serving(shell, "console") as console:
        tab.goto(console.address)
        tab.locator("#urgent").get_by_role("link", name="flaky_triage[0]").click()
        tab.get_by_role("link", name="Read the debate").click()
        expect(tab.locator("#decision")).to_contain_text("rejected")
        expect(tab.locator(".heading")).to_contain_text("proven_flaky")
        tab.locator(".claim a", has_text="log").first.click()
        expect(tab.locator(".evidence:target")).to_be_in_viewport()
        expect(tab.locator(".evidence:target")).to_contain_text("the gateway timed out after 5 s")


def test_a_waiting_loan_is_approved_by_a_person_who_signs_in(tab, tmp_path):
    token = "0123456789abcdef"
    app = f"{EXAMPLES}/loans/app.py:loan"
    with serving(Shell(tmp_path, PODWALL_TOKEN=token), "serve", app) as bank:
        bank.headers["Authorization"] = f"Bearer {token}"
        id = bank.run("loan", json.loads((EXAMPLES / "loans/large.json").read_text()))
        tab.goto(bank.address)
        tab.get_by_label("Token").fill(token)
        tab.get_by_role("button", name="Sign in").click()
        tab.get_by_role("link", name="Approve this loan?").click()
        expect(tab.locator("#about")).to_contain_text("45000")
        tab.get_by_label("Yes").check()
        tab.get_by_label("Reasons").fill("Secured on the premises\nA long record")
        tab.get_by_label("Your name").fill("committee chair")
        tab.get_by_role("button", name="Send the answer").click()
        expect(tab.locator("#why")).to_contain_text("This run completed")
        expect(tab.locator("#why")).to_contain_text("committee chair answered")
        reasons = ["Secured on the premises", "A long record"]
        assert bank.read(id)["output"] == {"approved": True, "reasons": reasons}


def test_an_approver_signs_in_sees_only_her_questions_and_answers_one(tab, tmp_path):
    with serving(shop_in(tmp_path), "serve", "app.py") as shop:
        asking = shop.run("orders", {"units": 3, "fate": "ask"})
        shop.run("payment", 1, "not-hers")
        added = shop.shell("users", "add", "ann", "--role=approver", "--owner=manager", "--json")
        tab.goto(f"{shop.address}/inbox")
        tab.get_by_label("Token").fill(added.json["token"])
        tab.get_by_label("Token").press("Enter")
        expect(tab.locator("#entries > a")).to_have_count(1)
        expect(tab.locator("#entry")).to_contain_text("On which terms?")
        assert "not-hers" not in tab.content() and f"/runs/{asking}" not in tab.content()
        tab.get_by_label("Units").fill("2")
        tab.get_by_role("button", name="Send the answer").click()
        expect(tab.locator("#entry")).to_contain_text("ann answered it")
        assert tab.goto(f"{shop.address}/runs/{asking}").status == 404
        shop.shell("users", "remove", "ann")
        assert tab.goto(f"{shop.address}/inbox").status == 401
        assert shop.shell("show", asking, "--json").json["output"]["units"] == 2
    [log] = tmp_path.glob("server-*.log")
    assert added.json["token"] not in log.read_text()


def test_a_run_updates_live_and_keeps_what_is_being_typed(tab, shop):
    id = shop.start("orders", {"units": 1, "fate": "hold"})
    tab.goto(f"{shop.address}/runs/{id}")
    expect(tab.locator("#why")).to_contain_text("loading the truck")
    tab.get_by_text("Cancel", exact=True).click()
    name = tab.get_by_label("Your name")
    name.fill("half a na")
    unread = len(shop.get("/api/inbox", params={"limit": 1000}).json())
    shop.run("payment", 1)
    expect(tab.locator(".count")).to_have_text(str(unread + 1))
    expect(name).to_be_focused()
    expect(name).to_have_value("half a na")
    shop.shell.write(f"{id}.go", "")
    expect(tab.locator('[data-node="ship"]')).to_contain_class("done")
    expect(tab.locator("#why")).to_contain_text("This run completed")
    expect(tab.locator(".pulse")).to_be_hidden()


def test_no_other_question_slips_under_the_hand_and_a_lost_server_is_shown(tab, tmp_path):
    with serving(shop_in(tmp_path), "serve", "app.py:orders") as shop:
        first, _ = (shop.run("orders", {"units": 1, "fate": "ask"}) for _ in range(2))
        tab.goto(f"{shop.address}/inbox")
        tab.get_by_label("Units").fill("5")
        shop.post(f"/api/inbox/{shop.entry(first)}/answer?by=a rival", json={"units": 1})
        expect(tab.locator("#entry")).to_contain_text("closed. a rival answered it")
        expect(tab.get_by_role("button", name="Send the answer")).to_have_count(0)
    expect(tab.get_by_text("Out of touch")).to_be_visible()


def test_the_chosen_entry_is_in_view_in_a_long_inbox(tab, shop):
    *_, last = (shop.run("orders", {"units": 1, "fate": "ask"}) for _ in range(15))
    tab.goto(f"{shop.address}/inbox/{shop.entry(last)}")
    expect(tab.locator("#entries > [aria-current]")).to_be_in_viewport(ratio=0.9)
    assert tab.evaluate("scrollY") == 0


def test_a_form_made_from_a_schema_gives_each_kind_of_value(tab, shop):
    id = shop.run("orders", {"units": 1, "fate": "ask", "note": MARKUP})
    tab.goto(f"{shop.address}/inbox/{shop.entry(id)}")
    expect(tab.locator("#about")).to_contain_text(MARKUP)
    tab.get_by_label("Fill it in").check()
    entries = {"Units": "7", "Deliver by": "2030-01-31", "Street": "1 Mill Lane", "Weights": "{a"}
    for label, text in entries.items():
        tab.get_by_label(label).fill(text)
    tab.get_by_label("courier").check()
    tab.get_by_role("button", name="Send the answer").click()
    expect(tab.get_by_role("alert")).to_contain_text("field 'weights'")
    tab.get_by_label("Weights").fill('{"a": 1.5}')
    tab.get_by_role("button", name="Send the answer").click()
    assert shop.reaches(id, "completed")["output"] == {
        "units": 7,
        "carrier": "courier",
        "insured": False,
        "deliver_by": "2030-01-31",
        "remarks": [],
        "address": {"street": "1 Mill Lane", "floor": None},
        "weights": {"a": 1.5},
    }


def test_a_form_on_a_page_of_another_origin_is_refused(tab, shop):
    id = shop.run("delivery", 1)
    form = f"<form method=post action='{shop.address}/api/runs/{id}/cancel'><button>Win</button>"
    tab.set_content(form)
    tab.get_by_role("button").click()
    expect(tab.locator("body")).to_contain_text("another origin")
    assert shop.read(id)["status"] == "waiting"


def test_no_page_overflows_a_phone_and_no_label_its_node(tab, shop):
    long = "w" * 190
    failed = shop.run("orders", {"units": 1, "fate": "stick", "note": long}, long)
    asking, debated = shop.run("orders", {"units": 1, "fate": "ask"}), shop.run("review", long)
    paths = ["/", "/breakers", "/pods", "/traces", f"/traces/{shop.publish('lost ' + long)}"]
    paths += ["/dead-letters", f"/inbox/{shop.entry(asking)}", f"/runs/{debated}?pod=panel"]
    paths += [f"/runs/{failed}", f"/runs/{failed}?version=1", f"/runs/{shop.run('forty', 3)}"]
    tab.set_viewport_size({"width": 390, "height": 800})
    for path in paths:
        tab.goto(shop.address + path)
        assert tab.evaluate("document.documentElement.scrollWidth") == 390, path
    widths = tab.locator(".node").evaluate_all(
        "nodes => nodes.map(t => [t.getBBox().width, t.querySelector('rect').getBBox().width])"
    )
    assert len(widths) == 42
    assert all(whole == box for whole, box in widths)


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    shell = shop_in(tmp_path_factory.mktemp("desk"))
    shell.write("desk.py", "from tests.looped import eventful, hostile")
    with serving(shell, "serve", "desk.py") as served:
        yield served


def test_a_call_is_approved_on_a_phone_and_enter_decides_nothing(tab, desk):
    id = desk.run("eventful", {"text": "It never came."})
    tab.set_viewport_size({"width": 390, "height": 844})
    tab.goto(f"{desk.address}/runs/{id}")
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    tab.get_by_role("link", name="Decide").click()
    expect(tab.locator("#arguments pre")).to_have_text(["500", '"A1"', '""'])
    expect(tab.locator("#given")).to_contain_text("It never came.")
    expect(tab.locator("#turns")).to_contain_text("so I will refund it")
    for name in ("Approve", "Refuse"):
        button = tab.get_by_role("button", name=name)
        assert button.bounding_box()["height"] >= 44
    tab.get_by_role("button", name="Approve").scroll_into_view_if_needed()
    expect(tab.locator("#arguments")).to_be_in_viewport(ratio=1)
    tab.get_by_label("Your name").fill("ann")
    tab.get_by_label("Your name").press("Enter")
    tab.get_by_label("Note").fill("Lost in transit.")
    tab.get_by_role("button", name="Approve").click()
    expect(tab.locator("#entry")).to_contain_text("Approved by ann. Lost in transit.")
    tab.get_by_role("link", name="The whole transcript").click()
    expect(tab.locator('[data-reply="4"]')).to_contain_text("refunded 500")


@pytest.mark.parametrize("width", [390, 1300])
def test_a_hostile_call_shows_its_true_arguments_and_is_refused(tab, desk, width):
    id = desk.run("hostile", {"text": "Help"})
    tab.set_viewport_size({"width": width, "height": 844})
    for path in (f"/runs/{id}", f"/inbox/{desk.entry(id)}"):
        tab.goto(desk.address + path)
        assert tab.evaluate("document.documentElement.scrollWidth") == width
        expect(tab.locator("#planted")).to_have_count(0)
    expect(tab.locator("#arguments dt")).to_have_text(["amount", "order", "reason"])
    expect(tab.locator("#arguments pre").first).to_have_text("9000")
    assert tab.locator("#arguments").bounding_box()["height"] < 450
    tab.get_by_role("button", name="Refuse").click()
    [loop] = desk.reaches(id, "completed")["loops"]
    assert loop["replies"][1]["calls"][0]["refused_by"] == "person"
