"""The cancel, retry and findings that a run can take just now, each with what would follow."""

from collections.abc import Iterator
from dataclasses import dataclass

from podwall.base.shell import command, resolve_command
from podwall.core import events
from podwall.core.admission import refusal, stuck_steps
from podwall.core.events import Event, Finding
from podwall.core.requests import is_cancelled
from podwall.core.state import RunState
from podwall.investigate.forecast import forecast
from podwall.ledger.history import History
from podwall.ledger.sql import Tx
from podwall.work.runs.requests import late_result_refusal

_FINDINGS = {
    Finding.RESULT: ("It happened, with this result", "--result", "JSON"),
    Finding.NOT_DONE: ("It never happened, so there is nothing to undo", "--not-done"),
    Finding.UNDONE: ("It happened, and I have undone it by hand", "--undone"),
    Finding.KEEP: ("Let its effect stand, and undo the rest", "--keep"),
}


@dataclass(frozen=True)
class Offer:
    request: Event
    command: str
    meaning: str  # what a person says by choosing it
    follows: str


def offers(tx: Tx, history: History, max_steps: int) -> list[Offer]:
    """Findings are offered for the first `max_steps` blockers, since each costs a whole fold."""
    state = history.state
    steps = list(state.blockers)[:max_steps]
    findings = [resolution(step, finding) for step in steps for finding in Finding]
    single = [
        Offer(request, *_words_for(state, request), str(forecast(history, request)))
        for request in (events.RetryRequested(), *findings, events.CancelRequested())
        if not (refusal(state, request) or late_result_refusal(tx, state.run_id, request))
    ]
    stages = dict.fromkeys(state.blockers[step].step.node.stage for step in steps)
    return [*single, *_offers_to_keep_all(history, [*stages])]


def _offers_to_keep_all(history: History, stages: list[str]) -> Iterator[Offer]:
    """One for each of these stages that is stuck in several steps. Its request names the stage."""
    state = history.state
    for stage in stages:
        steps = stuck_steps(state, stage, Finding.KEEP)
        requests = [resolution(step, Finding.KEEP) for step in steps]
        if steps[1:] and not any(refusal(state, request) for request in requests):
            yield Offer(
                resolution(stage, Finding.KEEP),
                resolve_command(state.run_id, stage, "--keep"),
                f"Let the effects of all {len(steps):,} steps stand, and undo the rest",
                str(forecast(history, *requests)),
            )


def resolution(step: str, finding: Finding) -> events.Resolved:
    """A request for forecasts only. Its digest is a dummy, since the core never reads payloads."""
    return events.Resolved(step, finding, "a result" if finding is Finding.RESULT else None)


def _words_for(state: RunState, request: Event) -> tuple[str, str]:
    if isinstance(request, events.Resolved):
        meaning, *options = _FINDINGS[request.finding]
        return resolve_command(state.run_id, request.step, *options), meaning
    if isinstance(request, events.CancelRequested):
        return command("cancel", state.run_id), "Give the run up"
    if state.stranded:
        meaning = "A worker's code fits the run now"
    elif state.saga.landed and is_cancelled(state):
        meaning = "Undo nothing after all"
    else:
        meaning = "The cause is mended"
    return command("retry", state.run_id), meaning
