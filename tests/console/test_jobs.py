"""The jobs of an approver and of the person on call, in a real browser, on both engines."""

import re
import secrets
from datetime import datetime, timedelta

import pytest

from podwall.ledger import inbox
from tests.cli.shell import until
from tests.console.browsing import button, expect, fold, freeze, press_twice, tab_to
from tests.console.serving import serving, shop_in

pytestmark = [pytest.mark.servers, pytest.mark.timeout(900)]

PHONE = {"width": 390, "height": 844}
TOKEN = "0123456789abcdef"
UNTOUCHED = {"limits": None, "signers": ["ann", "bo"], "due": None}
UNTOUCHED |= {"fee": "0", "code": "none", "note": ""}


@pytest.fixture(scope="module", params=["local", "temporal"])
def office(request, tmp_path_factory):
    """Tests share it, so each minds only its own runs. `options` lead to the same ledger."""
    shell, options = shop_in(tmp_path_factory.mktemp("office")), ()
    shell.write("office.py", "from tests.console.office import *")
    if request.param == "temporal":
        ledger = request.getfixturevalue("postgres").new_database()
        options = ("--ledger", ledger, "--engine", request.getfixturevalue("temporal").url)
    with serving(shell, "serve", "office.py", *options) as served:
        served.options = options
        yield served


@pytest.fixture(scope="module")
def console(office):
    """It has none of the code, and a token."""
    with serving(office.shell, "console", *office.options, env={"PODWALL_TOKEN": TOKEN}) as served:
        yield served


def sign_in(tab, token=TOKEN):
    tab.get_by_label("Token").fill(token)
    button(tab, "Sign in").click()


def open_grant(tab, office, console=None):
    id = office.run("grant", {"name": "Mill & Sons"})
    tab.goto(f"{(console or office).address}/inbox/{office.entry(id)}")
    if console:
        sign_in(tab)
    tab.get_by_label("Your name").fill("ann")
    return id


def answered(tab, office, id):
    button(tab, "Send the answer").click()
    expect(tab.get_by_role("status")).to_contain_text("Your answer is recorded.")
    return office.reaches(id, "completed")["output"]


def count_of(office, id, kind):
    return sum(event["kind"] == kind for event in office.read(id, whole=True)["events"])


def dead_letter(tab, office):
    event = office.publish(f"lost {secrets.token_hex(4)}")
    tab.goto(f"{office.address}/traces/{event}")
    tab.get_by_role("link", name="See the dead letter").click()
    return event, tab.locator("section", has_text=event)


# What is shown is what is sent.


def test_an_optional_group_is_given_by_a_choice_that_can_be_taken_back(tab, office):
    id = open_grant(tab, office)
    expect(tab.get_by_label("Daily cap")).to_be_hidden()
    tab.get_by_label("Fill it in").check()
    expect(tab.get_by_label("Daily cap")).to_have_value("500")
    assert answered(tab, office, id)["limits"] == {"daily_cap": 500, "currency": "EUR"}
    id = open_grant(tab, office)
    tab.get_by_label("Fill it in").check()
    tab.get_by_label("Daily cap").fill("0.5")  # which is hidden next, and must not block the form
    tab.get_by_label("None", exact=True).check()
    assert answered(tab, office, id) == UNTOUCHED


def test_a_factorys_list_is_shown_without_the_code_and_can_be_emptied(tab, office, console):
    id = open_grant(tab, office, console)
    expect(tab.get_by_label("Signers")).to_have_value("ann\nbo")
    tab.get_by_label("Signers").fill("")
    assert answered(tab, office, id)["signers"] == []


@pytest.mark.parametrize("form", ["answer", "resolve"])
def test_times_decimals_and_codes_arrive_as_typed(new_tab, office, form):
    tab = new_tab(timezone_id="America/New_York")
    if form == "answer":
        id = open_grant(tab, office)
    else:
        tab.goto(f"{office.address}/runs/{(id := office.run('transfer', 1))}")
        fold(tab, "Resolve wire").click()
        tab.get_by_label("It happened, with this result").check()
    expect(tab.get_by_label("Due")).to_have_attribute("type", "datetime-local")
    expect(tab.get_by_label("Time zone")).to_have_value("America/New_York")
    for label, text in {"Due": "2030-01-31T09:30", "Fee": "12.50", "Code": "007"}.items():
        tab.get_by_label(label).fill(text)
    button(tab, "Send the answer" if form == "answer" else "Record the finding").click()
    typed = {"due": "2030-01-31T09:30:00-05:00", "fee": "12.50", "code": "007"}
    assert office.reaches(id, "completed")["output"] == UNTOUCHED | typed


# Every action is safe to send twice.


def open_signal(tab, office, id, name):
    tab.goto(f"{office.address}/runs/{id}")
    fold(tab, "Give the signal paid").click()
    tab.get_by_label("Value").fill("100")
    tab.locator("[open]").get_by_label("Your name").fill(name)


def test_a_signal_in_a_loop_counts_once_however_often_it_is_sent(new_tab, office):
    id, ann, bo = office.run("instalments", 0), new_tab(), new_tab()
    for tab, name in ((ann, "ann"), (bo, "bo")):
        freeze(tab)
        open_signal(tab, office, id, name)
    press_twice(button(ann, "Send the signal"))
    expect(ann.get_by_role("status")).to_contain_text("The signal 'paid' is recorded.")
    until(lambda: count_of(office, id, "awaiting_signal") == 2)
    button(bo, "Send the signal").click()
    expect(bo.locator("#notices")).to_contain_text("ann gave this signal before you did")
    assert count_of(office, id, "signalled") == 1
    button(bo, "Send the signal").dblclick()  # now that he has been told, it is a second payment
    expect(bo.get_by_role("status")).to_be_visible()
    until(lambda: count_of(office, id, "awaiting_signal") == 3)
    path, key = f"/api/runs/{id}/signals/paid", {"Idempotency-Key": "payment-3"}
    statuses = [office.post(path, json=paid, headers=key).status_code for paid in (800, 800, 1)]
    assert statuses == [202, 202, 409]
    assert office.reaches(id, "completed")["output"] == 1000
    assert office.post(path, json=800, headers=key).status_code == 202


def test_a_refresh_never_moves_a_typed_signal_on_to_the_next_wait(tab, office):
    open_signal(tab, office, id := office.run("instalments", 0), "bo")
    office.post(f"/api/runs/{id}/signals/paid", json=100)
    expect(tab.locator(".unsent")).to_contain_text(re.compile(r"Value\s*100"))
    expect(fold(tab, "Give the signal paid")).to_be_visible()
    expect(button(tab, "Send the signal")).to_be_hidden()


def test_an_answer_sent_twice_succeeds_and_a_rival_keeps_what_he_typed(new_tab, office):
    ann, bo = new_tab(), new_tab()
    freeze(ann), freeze(bo)
    id = open_grant(ann, office)
    bo.goto(ann.url)
    bo.get_by_label("Note").fill("Only with a guarantor.")
    press_twice(button(ann, "Send the answer"))
    expect(ann.get_by_role("status")).to_contain_text("Your answer is recorded.")
    assert ann.url.endswith(f"/runs/{id}")
    button(bo, "Send the answer").click()
    expect(bo.locator("#notices")).to_contain_text("ann answered this question before you did")
    expect(bo.locator(".unsent")).to_contain_text("Only with a guarantor.")
    assert count_of(office, id, "answered") == 1


def test_a_redelivery_sent_twice_starts_one_run_and_links_to_it(new_tab, office):
    ann, bo = new_tab(), new_tab()
    freeze(ann), freeze(bo)
    event, letter = dead_letter(ann, office)
    expect(ann.locator("main section")).to_have_count(1)
    bo.goto(ann.url)
    fold(letter, "Redeliver").click()
    letter.locator("[open]").get_by_label("Your name").fill("ann")
    press_twice(button(letter, "Deliver it again"))
    ann.get_by_role("status").get_by_role("link", name="Open its new run").click()
    assert ann.url.endswith("%3A2")
    until(lambda: "dead (try 2)" in office.page(f"/traces/{event}").text)
    fold(bo.locator("section", has_text=event), "Redeliver").click()
    button(bo, "Deliver it again").click()
    expect(bo.locator("#notices")).to_contain_text("ann redelivered this dead letter before you")
    assert "dead (try 2)" in office.page(f"/traces/{event}").text


def test_of_two_people_who_reset_a_breaker_the_second_is_told(new_tab, office):
    office.run("quote", 1)
    tabs = {"first": new_tab(), "second": new_tab()}
    for name, tab in tabs.items():
        freeze(tab)
        tab.goto(f"{office.address}/breakers")
        fold(tab, "Reset").click()
        tab.get_by_label("Your name").fill(name)
    press_twice(button(tabs["first"], "Close the breaker"))
    expect(tabs["first"].get_by_role("status")).to_contain_text("You have closed the breaker")
    button(tab, "Close the breaker").click()
    expect(tab.locator("#notices")).to_contain_text("first closed the breaker 'exchange' before")
    history = tab.locator(".finding").inner_text()
    assert (history.count("by first"), history.count("by second")) == (1, 0)


@pytest.mark.parametrize(
    ("start", "opener", "sender", "kind"),
    [
        (("delivery", 1), "Cancel", "Cancel the run", "cancel_requested"),
        (("orders", {"units": 1, "fate": "stick"}), "Retry", "Retry the run", "retry_requested"),
        (("payment", 1), "Resolve pay", "Record the finding", "resolved"),
    ],
)
def test_a_request_sent_twice_is_recorded_once(tab, office, start, opener, sender, kind):
    freeze(tab)
    tab.goto(f"{office.address}/runs/{(id := office.run(*start))}")
    fold(tab, opener).click()
    if kind == "resolved":
        tab.get_by_label("It never happened").check()
    press_twice(button(tab, sender))
    expect(tab.get_by_role("status")).to_contain_text("is recorded.")
    assert count_of(office, id, kind) == 1


def test_an_approval_a_dismissal_and_a_discard_sent_twice_succeed(tab, office):
    freeze(tab)
    tab.goto(f"{office.address}/inbox/{office.entry(office.run('eventful', {'text': 'Help'}))}")
    press_twice(button(tab, "Approve"))
    expect(tab.locator("#notices")).to_contain_text("You have approved the call.")
    failed = office.run("orders", {"units": 1, "fate": "fail"})
    tab.goto(f"{office.address}/inbox/{office.entry(failed)}")
    fold(tab, "Dismiss").click()
    press_twice(button(tab, "Close the page"))
    expect(tab.get_by_role("status")).to_contain_text("You have dismissed the page.")
    _, letter = dead_letter(tab, office)
    fold(letter, "Discard").click()
    press_twice(button(letter, "Give it up"))
    tab.get_by_role("link", name="Open its trace").click()
    expect(tab.locator("#events")).to_contain_text("dead, and discarded")


def test_a_schedule_runs_once_for_two_clicks_and_the_second_to_pause_is_told(new_tab, office):
    ann, bo = new_tab(), new_tab()
    for tab, name in ((ann, "ann"), (bo, "bo")):
        freeze(tab)
        tab.goto(f"{office.address}/queues")
        fold(tab, "Run now").click()
        tab.locator("[open]").get_by_label("Your name").fill(name)
    press_twice(button(ann, "Start a run"))
    [run] = until(lambda: office.get("/api/runs", params={"pipeline": "stocktake"}).json())
    expect(ann.get_by_role("status")).to_contain_text(run["id"])
    button(bo, "Start a run").click()
    expect(bo.locator("#notices")).to_contain_text("ann asked for a run before you did this.")
    fold(ann, "Pause").click(), fold(bo, "Pause").click()
    press_twice(button(ann, "Pause the schedule"))
    expect(ann.get_by_role("status")).to_contain_text("is paused")
    button(bo, "Pause the schedule").click()
    expect(bo.locator("#notices")).to_contain_text("ann paused 'stocktake' before you did this.")
    office.post("/api/schedules/stocktake/resume").raise_for_status()
    assert len(office.get("/api/runs", params={"pipeline": "stocktake"}).json()) == 1


# Typed text is never lost.


def refreshed(tab):
    for _ in range(2):  # the second is asked for only once the first is on the page
        with tab.expect_response(lambda reply: "x-podwall-refresh" in reply.request.headers):
            pass


def test_a_refused_form_stays_live_and_keeps_its_text_and_its_size(tab, office):
    id, typed = open_grant(tab, office), "Call \u202a+44 20\u202c now!"
    tab.get_by_label("Note").fill(typed)
    button(tab, "Send the answer").click()
    expect(tab.get_by_role("alert")).to_contain_text("do not shout")
    box = tab.get_by_label("Signers")
    box.scroll_into_view_if_needed()
    place = box.bounding_box()
    x, y = place["x"] + place["width"] - 4, place["y"] + place["height"] - 4
    tab.mouse.move(x, y), tab.mouse.down(), tab.mouse.move(x, y + 80), tab.mouse.up()
    refreshed(tab)
    assert box.bounding_box()["height"] > place["height"] + 70
    expect(tab.get_by_role("alert")).to_contain_text("do not shout")
    expect(tab.get_by_label("Note")).to_have_value(typed)
    office.post(f"/api/inbox/{office.entry(id)}/answer?by=a rival", json={})
    expect(tab.locator("#entry")).to_contain_text("a rival answered it")
    expect(tab.locator(".unsent")).to_contain_text(typed)


def test_a_form_outlives_the_sign_in_and_a_workers_refusal(tab, office, console):
    id = open_grant(tab, office, console)
    tab.get_by_label("Note").fill("Two lines,\nand a shout!")
    tab.get_by_label("Fee").fill("12.50")
    tab.context.clear_cookies()
    expect(tab.locator("#stale")).to_contain_text("not live. You are signed out")
    expect(tab.locator("#stale")).to_be_in_viewport()
    button(tab, "Send the answer").click()
    sign_in(tab, "not the token")
    expect(tab.get_by_role("alert")).to_contain_text("not valid")
    sign_in(tab)
    expect(tab.get_by_role("alert")).to_contain_text("has not been sent yet")
    assert count_of(office, id, "answered") == 0
    button(tab, "Send the answer").click()  # this console cannot run the validator, and takes it
    expect(tab.locator("#why")).to_contain_text("A worker refused the value that ann gave")
    tab.get_by_role("link", name="Answer", exact=True).click()
    expect(tab.locator("#entry")).to_contain_text("do not shout")
    expect(tab.get_by_label("Note")).to_have_value("Two lines,\nand a shout!")
    tab.get_by_label("Note").fill("Two lines.")
    assert answered(tab, office, id) == UNTOUCHED | {"note": "Two lines.", "fee": "12.50"}


def test_a_form_works_without_scripts(new_tab, office):
    id = open_grant(tab := new_tab(java_script_enabled=False), office)
    tab.get_by_label("Due").fill("2030-01-31T09:30")
    expect(tab.get_by_label("Time zone")).to_have_value("UTC")
    assert answered(tab, office, id) == UNTOUCHED | {"due": "2030-01-31T09:30:00Z"}


def test_two_consoles_on_one_host_keep_their_own_sign_ins(tab, office, console):
    other = {"PODWALL_TOKEN": TOKEN[::-1]}
    with serving(office.shell, "console", *office.options, env=other) as second:
        for served, token in ((console, TOKEN), (second, TOKEN[::-1])):
            assert tab.goto(f"{served.address}/sign-in").status == 200
            sign_in(tab, token)
            expect(button(tab, "Sign out")).to_be_visible()
        assert [tab.goto(one.address).status for one in (console, second)] == [200, 200]
    expect(tab.locator("#stale")).to_contain_text("not live. Out of touch")


# What was looked for is in view.


def test_the_changed_words_and_the_quoted_line_are_in_view(new_tab, office):
    text = "The buyer takes the goods as they are. " * 20 + "Payment is due in thirty days."
    revised, judged = office.run("contract", text), office.run("useful", "deadlock")
    for tab in (new_tab(), new_tab(viewport=PHONE)):
        tab.goto(f"{office.address}/runs/{revised}?version=1")
        for tag, word in (("del", "thirty"), ("ins", "ninety")):
            expect(tab.locator(tag)).to_have_text(word)
            expect(tab.locator(tag)).to_be_in_viewport(ratio=1)
        tab.goto(f"{office.address}/runs/{judged}?pod=useful_pod")
        for member, line in (("late", "1900 fatal"), ("early", "0700 first sign of")):
            tab.locator(".claim", has_text=member).first.get_by_role("link").click()
            expect(tab.locator(":target mark")).to_have_text(f"{line} deadlock")
            expect(tab.locator(":target mark")).to_be_in_viewport(ratio=1)


def test_tonights_failure_comes_first_among_pages(tab, office):
    older = [office.start("orders", {"units": 1, "fate": "fail", "note": "old"}) for _ in range(30)]
    for id in older:
        office.reaches(id, "failed")
    newest = office.run("orders", {"units": 1, "fate": "fail", "note": "tonight"})
    tab.goto(f"{office.address}/?owner=shop")
    expect(tab.locator("#urgent tr:has(.pill:text-is('page'))").first).to_contain_text(newest)
    failures = tab.locator("#failures tr").first
    expect(failures).to_contain_text(re.compile(r"3\d failed\s*orders at ship.*tonight", re.DOTALL))
    tab.locator(".tallies a", has_text="failed").click()
    tab.get_by_role("link", name="Older").click()
    for label, value in (("Owner", "shop"), ("Status", "failed"), ("Started within", "24h")):
        expect(tab.get_by_label(label)).to_have_value(value)
    expect(tab.locator("#runs")).to_contain_text(older[0])
    tab.get_by_role("link", name="Inbox").click()
    expect(tab.locator("#entry")).to_contain_text("tonight")


def test_a_dead_trace_is_found_among_many(tab, office):
    dead = office.publish("lost parcel")
    for _ in range(26):
        office.post("/api/events/Placed", json={"item": "pen"}).raise_for_status()
    tab.goto(f"{office.address}/traces")
    expect(tab.locator("tbody .pill")).to_have_text(["consumed"] * 25)
    tab.get_by_role("link", name="Older").click()
    expect(tab.locator("tr", has_text=dead)).to_contain_text("dead")
    tab.get_by_role("link", name="Dead", exact=True).click()
    expect(tab.locator("tbody tr").first).to_contain_text(dead)


def test_a_conversation_is_found_by_its_label_and_grows_on_the_page(tab, office):
    message = {"customer": "c7", "chat": "1"}
    office.run("chat", message | {"text": "Where is my parcel?"})
    office.run("chat", {"customer": "c8", "chat": "1", "text": "Somebody else."})
    tab.goto(office.address)
    tab.get_by_label("Label").fill("customer=c7")
    tab.get_by_label("Label").press("Enter")
    expect(tab.locator("#runs tbody tr")).to_have_count(1)
    tab.get_by_role("link", name="conversation").click()
    expect(tab.locator(".exchange")).to_contain_text(["Order A1 is at the depot."])
    office.start("chat", message | {"text": "Thank you."})
    said = ["Where is my parcel?", "It is at the depot.", "Thank you.", "You are welcome."]
    expect(tab.locator(".said:not(.code)")).to_have_text(said)


def test_each_pod_gets_a_true_sentence(tab, office):
    numbers = {"useful": 20, "hopeless": 5, "brief": 20}
    for id in [office.start(name, "x") for name, number in numbers.items() for _ in range(number)]:
        office.reaches(id, "completed")
    tab.goto(f"{office.address}/pods")
    said = {name: tab.locator("section", has_text=f"{name}_pod") for name in numbers}
    expect(said["useful"].locator(".notice.good")).to_contain_text("One round would decide other")
    expect(said["hopeless"].locator(".notice.warn")).to_contain_text("rejected 5 of 5 debates")
    expect(said["brief"].locator(".notice")).to_contain_text("It has one round, whose vote")


def test_a_pasted_id_a_persons_value_and_a_timeout_are_understood(tab, office):
    id = open_grant(tab, office)
    tab.get_by_label("Your name").fill(name := "نیک\u200cپی")
    answered(tab, office, id)
    tab.goto(office.address)
    tab.get_by_label("A run's id").fill(f" {id} ")
    tab.get_by_label("A run's id").press("Enter")
    expect(tab.locator("#versions")).to_contain_text(f"given by {name}")
    office.reaches(id := office.start("hurried", 1), "completed")
    tab.goto(f"{office.address}/runs/{id}")
    expect(tab.locator("#why")).to_contain_text("so its default served: 250")
    expect(tab.locator("#versions")).to_contain_text("default, after a timeout")
    tab.goto(f"{office.address}/inbox/{inbox.id_of(id, 'question', 'ask')}%20")
    expect(tab.locator("#entry")).to_contain_text("so its default served: 250")


def test_a_worker_is_no_person_and_words_do_not_run_together(tab, office):
    event = office.post("/api/events/Booked", json={"seat": 1}).json()["id"]
    tab.goto(f"{office.address}/traces/{event}")
    tab.locator("p", has_text="The undoing is the run").get_by_role("link").click()
    expect(tab.locator("#why")).to_contain_text("A dead letter closed its correlation.")
    expect(tab.locator("#why")).not_to_contain_text("People")
    id = office.run("payment", 1)
    form = {"action": "resolve", "about": "pay", "finding": "result", "value": "ok", "by": "ann"}
    office.post(f"/runs/{id}", data=form)
    tab.goto(f"{office.address}/runs/{id}")
    expect(tab.locator("#why")).to_contain_text("cannot be undone key")


def test_times_are_in_the_readers_zone_with_utc_at_hand(new_tab, office):
    id, tab = office.run("delivery", 1), new_tab(timezone_id="Asia/Tokyo")
    created = datetime.fromisoformat(office.read(id)["created"])
    own, utc = f"{created + timedelta(hours=9):%F %T} GMT+9", f"{created:%F %T} UTC"
    tab.goto(f"{office.address}/runs/{id}")
    started = tab.locator(".heading time").first
    refreshed(tab)
    expect(started).to_have_text(own)
    expect(started).to_have_attribute("title", utc)
    button(tab, "Show UTC").click()
    expect(started).to_have_text(utc)
    tab.goto(office.address)
    for minutes, count in ((0, 0), (1, 1)):
        typed = f"{created + timedelta(hours=9, minutes=minutes):%FT%R}"
        tab.get_by_label("Before (Asia/Tokyo)").fill(typed)
        with tab.expect_navigation():
            button(tab, "Filter").click()
        expect(tab.get_by_label("Before (Asia/Tokyo)")).to_have_value(typed)
        expect(tab.locator("#runs tr", has_text=id)).to_have_count(count)


def test_a_phone_shows_every_page_whole_keys_and_the_facts_first(new_tab, office):
    tab, long = new_tab(viewport=PHONE), f"application-of-mill-and-sons-{secrets.token_hex(30)}"
    office.run("quote", 1), office.run("brief", "x"), office.publish("pen")
    office.run("grant", {"name": "Mill & Sons"}, long)
    tab.goto(f"{office.address}/?owner=credit")
    assert {"Breakers", "Dead letters", "Pods"} < {*tab.locator(".top nav a").all_inner_texts()}
    for link in tab.locator(".top nav a").all():
        expect(link).to_be_in_viewport(ratio=1)
    is_cut = "all => all.some(one => one.scrollWidth > one.clientWidth + 1)"
    assert not tab.locator(".card, .rows td, .rows .name").evaluate_all(is_cut)
    tab.goto(f"{office.address}/inbox/{office.entry(long)}")
    assert tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    facts, form = (tab.locator(one).bounding_box() for one in ("#about", "#entry form"))
    assert facts["y"] + facts["height"] <= form["y"]
    lines_of_words = """keys => keys.flatMap(key => [...key.childNodes]).filter(one => one.data)
        .map(word => { const range = new Range(); range.selectNode(word);
                       return range.getClientRects().length })"""
    assert set(tab.locator("#about dt").evaluate_all(lines_of_words)) == {1}


def test_every_action_can_be_done_by_keyboard_alone(tab, office, console):
    def send(opener, sender, *entries):
        if opener:
            tab_to(fold(tab, opener)).press("Enter")
        for label, keys in entries:
            keyboard = tab_to(tab.get_by_label(label))
            keyboard.press(keys) if keys == "Space" else keyboard.type(keys)
        tab_to(tab.locator("form:visible").get_by_label("Your name").first).type("kim")
        keyboard = tab_to(button(tab, sender))
        with tab.expect_navigation():
            keyboard.press("Enter")
        expect(tab.locator("#notices .good")).to_be_visible()

    def visit(*start, entry=False):
        id = office.run(*start)
        tab.goto(console.address + (f"/inbox/{office.entry(id)}" if entry else f"/runs/{id}"))
        return id

    id = visit("grant", {"name": "x"}, entry=True)
    tab_to(tab.get_by_label("Token")).type(f"{TOKEN}\n")
    tab_to(tab.get_by_label("None", exact=True)).press("ArrowRight")
    send(None, "Send the answer", ("Daily cap", "7"))
    assert office.reaches(id, "completed")["output"]["limits"]["daily_cap"] == 7
    visit("eventful", {"text": "Help"}, entry=True), send(None, "Refuse", ("Note", "No."))
    visit("orders", {"units": 1, "fate": "fail"}, entry=True), send("Dismiss", "Close the page")
    visit("delivery", 1), send("Give the signal", "Send the signal", ("Value", "1"))
    visit("delivery", 1), send("Cancel", "Cancel the run")
    visit("orders", {"units": 1, "fate": "stick"}), send("Retry", "Retry the run")
    visit("payment", 1)
    send(
        "Resolve",
        "Record the finding",
        ("with this result", "Space"),
        (re.compile(r"^\s*Result"), "x"),
    )
    visit("quote", 1)
    tab_to(tab.locator(".top").get_by_role("link", name="Breakers")).press("Enter")
    send("Reset", "Close the breaker")
    for opener, sender in (("Redeliver", "Deliver it again"), ("Discard", "Give it up")):
        tab.goto(f"{console.address}/traces/{office.publish('lost key')}")
        tab_to(tab.get_by_role("link", name="See the dead letter")).press("Enter")
        send(opener, sender)
    tab_to(tab.locator(".top").get_by_role("link", name="Queues")).press("Enter")
    for opener in ("Pause", "Resume"):
        send(opener, f"{opener} the schedule")
    send("Run now", "Start a run")
    tab_to(button(tab, "Sign out")).press("Enter")
    expect(tab.get_by_label("Token")).to_be_focused()
