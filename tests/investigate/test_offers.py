"""Each way in which a run is stuck, by each request: it is refused, or says what will follow."""

import os

import pytest

from podwall import Ref, Retry, Status, ask, pipeline, stage, wait_for
from podwall.core import events
from podwall.core.admission import refusal
from podwall.core.decide import fold
from podwall.core.events import Entry, Finding
from podwall.core.values import ErrorKind, Failure
from podwall.define.pipeline import program_of
from podwall.investigate import wording
from podwall.investigate.effects import effects_of
from podwall.investigate.forecast import forecast
from podwall.investigate.offers import resolution
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.history import History
from podwall.ledger.runs import RunSummary
from tests.core.driver import Driver
from tests.core.simulation import Simulation


def same(number: int) -> int: ...
def undo(result): ...


plain, spare = (stage(same, name=name) for name in ("plain", "spare"))
hold, book = (
    stage(same, name=name, compensate=undo, compensate_retry=Retry(1)) for name in ("hold", "book")
)
pay, ship = (stage(same, name=name, irreversible=True) for name in ("pay", "ship"))


def beside_waits(number):
    waits = ask("desk", "How many?", number, answer=int), wait_for("go", int)
    return plain.after(*waits)(pay(hold(number)))


def side_by_side(number):
    return plain.after(book(number), ship(number))(pay(number))


def played(draw, script):
    """`hold` succeeds, `hold!` fails, `hold?` starts, `hold+` overruns, `hold=` is undone by hand,
    and `hold*` is kept.
    """

    @pipeline
    def drawn(number: Ref[int]) -> Ref[int]:
        return draw(number)

    run = Driver(program_of(drawn).outline)
    links = {"closed_by": "letter"} if script.startswith("closed") else {}
    run.append(events.RunStarted("", "", "", events.FORMAT, events.RULES, links=links))
    for word in script.removeprefix("closed").split():
        step = word.rstrip("!?+=*")
        if word == "cancel":
            run.append(events.CancelRequested())
        elif word == "strand":
            run.append(events.Stranded(Failure("plain", ErrorKind.INCOMPATIBLE, "It is gone.")))
        elif word.endswith("!"):
            run.fail(step, fatal=step == "ship")
        elif word.endswith("?"):
            run.start(step)
        elif word.endswith("+"):
            run.append(events.Overran(step, run.start(step)))
        elif word.endswith("="):
            run.append(events.Resolved(step, Finding.UNDONE))
        elif word.endswith("*"):
            run.append(events.Resolved(step, Finding.KEEP))
        else:
            run.succeed(step)
    return run


def history_of(run):
    summary = RunSummary("run", "drawn", "operator", "", run.state.status, 0.0, 0.0)
    return History(summary, run.state.graph, run.entries, [])


def accepted(run):
    """What follows from each request that is not refused."""
    requests = {"cancel": events.CancelRequested(), "retry": events.RetryRequested()}
    for step in run.state.steps:
        requests |= {f"{step} {finding}": resolution(step, finding) for finding in Finding}
    if "ask" in run.state.steps:
        requests |= {"answer": events.Answered("ask", "5"), "signal": events.Signalled("go", "5")}
    return {
        name: str(forecast(history_of(run), request))
        for name, request in requests.items()
        if refusal(run.state, request) is None
    }


FAILS, CANCELLED = "The run ends as failed.", "The run ends as cancelled."
UNDOES_HOLD = "A worker undoes hold. "
PAY_STANDS, BOOK_STANDS = "What pay did stands. ", "What book did stands. "
PAID = "The run is stuck at pay, which cannot be undone."
DOUBT = "The run is stuck at pay, which may or may not have happened."
HOLD_STAYS = " Until that is settled, nothing undoes hold."
TAKEN_BACK = "This takes the cancellation back. "
NO_CODE = "No stage is called until a worker has code that fits the run. "
OVERRUN = "book, which is past its timeout and still running"


def sale(number):
    return plain(pay(hold(number)))


def booking(number):
    return plain(book(hold(number)))


TABLE = {
    "a compensation gave up, and the stage has a result": (
        booking,
        "hold book plain! book!",
        {
            "retry": f"A worker undoes book, then hold. {FAILS}",
            "book undone": UNDOES_HOLD + FAILS,
            "book keep": BOOK_STANDS + UNDOES_HOLD + FAILS,
        },
    ),
    "a compensation gave up, and the stage has no result": (
        booking,
        "hold book! book!",
        {
            "retry": f"A worker undoes book, then hold. {FAILS}",
            "book not_done": UNDOES_HOLD + FAILS,
            "book undone": UNDOES_HOLD + FAILS,
            "book keep": BOOK_STANDS + UNDOES_HOLD + FAILS,
        },
    ),
    "a compensation gave up before a fallback": (
        lambda number: book.or_use(spare)(hold(number)),
        "hold book! book!",
        {
            "cancel": f"The run is stuck at book, whose compensation failed.{HOLD_STAYS}",
            "retry": "A worker undoes book. The run goes on with book|spare.",
            "book not_done": "The run goes on with book|spare.",
            "book undone": "The run goes on with book|spare.",
        },
    ),
    "a compensation gave up before a fallback, and cancelled": (
        lambda number: book.or_use(spare)(hold(number)),
        "hold book! book! cancel",
        {
            "retry": f"A worker undoes book, then hold. {CANCELLED}",
            "book not_done": UNDOES_HOLD + CANCELLED,
            "book undone": UNDOES_HOLD + CANCELLED,
            "book keep": BOOK_STANDS + UNDOES_HOLD + CANCELLED,
        },
    ),
    "doubt": (
        sale,
        "hold pay!",
        {
            "cancel": DOUBT + HOLD_STAYS,
            "pay result": "The run goes on with plain.",
            "pay not_done": UNDOES_HOLD + FAILS,
            "pay undone": UNDOES_HOLD + FAILS,
        },
    ),
    "doubt before a fallback": (
        lambda number: pay.or_use(ship)(number),
        "pay!",
        {
            "cancel": DOUBT,
            "pay result": "The run completes.",
            "pay not_done": "The run goes on with pay|ship.",
            "pay undone": "The run goes on with pay|ship.",
        },
    ),
    "doubt, and cancelled": (
        sale,
        "hold pay! cancel",
        {
            "pay result": PAID + HOLD_STAYS,
            "pay not_done": UNDOES_HOLD + CANCELLED,
            "pay undone": UNDOES_HOLD + CANCELLED,
        },
    ),
    "landed, and failed": (
        sale,
        "hold pay plain!",
        {
            "retry": "The run goes on with plain.",
            "pay undone": UNDOES_HOLD + FAILS,
            "pay keep": PAY_STANDS + UNDOES_HOLD + FAILS,
        },
    ),
    "landed, and failed for good": (
        lambda number: ship(pay(number)),
        "pay ship!",
        {"retry": PAID, "pay undone": FAILS, "pay keep": PAY_STANDS + FAILS},
    ),
    "landed, and cancelled": (
        sale,
        "hold pay cancel",
        {
            "retry": f"{TAKEN_BACK}The run goes on with plain.",
            "pay undone": UNDOES_HOLD + CANCELLED,
            "pay keep": PAY_STANDS + UNDOES_HOLD + CANCELLED,
        },
    ),
    "landed twice, and one undone by hand": (
        lambda number: plain(ship(pay(number))),
        "pay ship plain! ship=",
        {"pay undone": FAILS, "pay keep": PAY_STANDS + FAILS},
    ),
    "landed twice, and one kept": (
        lambda number: plain(ship(pay(number))),
        "pay ship plain! ship*",
        {
            "retry": "The run goes on with plain.",
            "pay undone": FAILS,
            "pay keep": PAY_STANDS + FAILS,
        },
    ),
    "landed, failed, and incompatible": (
        sale,
        "hold pay plain! strand",
        {
            "retry": NO_CODE + PAID + HOLD_STAYS,
            "pay undone": NO_CODE + UNDOES_HOLD + FAILS,
            "pay keep": PAY_STANDS + NO_CODE + UNDOES_HOLD + FAILS,
        },
    ),
    "the undo run of a closed correlation": (
        lambda number: pay(hold(number)),
        "closed hold pay? cancel pay",
        {
            "retry": "This gives up undoing the correlation, whose effects stay. "
            "The run completes.",
            "pay undone": UNDOES_HOLD + CANCELLED,
            "pay keep": PAY_STANDS + UNDOES_HOLD + CANCELLED,
        },
    ),
    "overrun": (
        booking,
        "hold book+",
        {"cancel": f"The run is stuck at {OVERRUN}.{HOLD_STAYS}"},
    ),
    "incompatible": (
        booking,
        "hold strand",
        {
            "cancel": NO_CODE + UNDOES_HOLD + CANCELLED,
            "retry": f"{NO_CODE}The run goes on with book.",
        },
    ),
    "incompatible, with nothing to undo": (
        plain,
        "strand",
        {"cancel": CANCELLED, "retry": f"{NO_CODE}The run goes on with plain."},
    ),
    "doubt beside an overrun and a landed stage": (
        side_by_side,
        "ship book+ pay!",
        {
            "cancel": f"The run is stuck at {OVERRUN}; "
            "and at pay, which may or may not have happened.",
            "pay result": f"The run is stuck at {OVERRUN}.",
            "pay not_done": f"The run is stuck at {OVERRUN}.",
            "pay undone": f"The run is stuck at {OVERRUN}.",
        },
    ),
    "doubt beside a question and a wait": (
        beside_waits,
        "hold pay!",
        {
            "cancel": DOUBT + HOLD_STAYS,
            "pay result": "The run waits at ask, go.",
            "pay not_done": UNDOES_HOLD + FAILS,
            "pay undone": UNDOES_HOLD + FAILS,
            "answer": f"The run waits at go. {DOUBT}",
            "signal": f"The run waits at ask. {DOUBT}",
        },
    ),
    "landed and cancelled, beside a question and a wait": (
        beside_waits,
        "hold pay cancel",
        {
            "retry": f"{TAKEN_BACK}The run waits at ask, go.",
            "pay undone": UNDOES_HOLD + CANCELLED,
            "pay keep": PAY_STANDS + UNDOES_HOLD + CANCELLED,
        },
    ),
}


@pytest.mark.parametrize(("draw", "script", "expected"), TABLE.values(), ids=TABLE)
def test_a_stuck_run_takes_only_these_requests(draw, script, expected):
    run = played(draw, script)
    assert run.state.status is Status.STUCK
    assert accepted(run) == expected


@pytest.mark.parametrize(
    ("script", "follows"),
    [
        ("hold?", f"A worker stops hold. {UNDOES_HOLD}{CANCELLED}"),
        ("hold pay plain?", f"A worker stops plain. {PAID}{HOLD_STAYS}"),
        (
            "hold pay?",
            "pay cannot be stopped, and may yet succeed. "
            f"The run will be stuck at pay, which cannot be undone.{HOLD_STAYS}",
        ),
    ],
)
def test_cancelling_a_running_run_promises_only_what_can_be_undone(script, follows):
    assert accepted(played(sale, script)) == {"cancel": follows}


def test_a_stored_not_done_for_a_sealed_step_folds_as_before_and_hides_no_effect():
    run = played(lambda number: plain(hold(number)), "hold plain! hold!")
    run.entries.append(Entry(len(run.entries), 0.0, events.Resolved("hold", Finding.NOT_DONE)))
    assert fold("run", run.state.graph, run.entries).status is Status.FAILED
    effects = [{"state": state} for state in effects_of(RunAnalysis(history_of(run))).values()]
    found = {"status": "failed", "effects": effects, "pages": []}
    assert wording.leftovers(found) == "Effects: 0 undone, and 1 STILL STANDING."


@pytest.mark.servers
def test_in_random_runs_a_foretold_ending_comes_true_unless_something_else_goes_wrong():
    requests = events.CancelRequested | events.RetryRequested | events.Resolved
    surprises = requests | events.AttemptFailed | events.Crashed | events.Overran | events.Stranded
    compared = 0
    for seed in range(int(os.environ.get("PODWALL_SEEDS", 3000)) // 10):
        run = Simulation(seed).run()
        for seq, _, request, *_ in run.entries:
            if not isinstance(request, requests):
                continue
            found = forecast(history_of(run), request, before=seq)
            assert str(found), seed
            later = [entry.event for entry in run.entries[seq + 1 :]]
            if found.state.ended and not any(isinstance(event, surprises) for event in later):
                undone = {event.step for event in later if isinstance(event, events.Compensated)}
                assert found.state.ended is run.state.ended, seed
                # A stage that is stopped before its function is entered has nothing to undo.
                assert undone <= {*found.undone} <= {*undone, *found.stopped}, seed
                compared += 1
    assert compared > 20
