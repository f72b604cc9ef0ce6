"""Runs' outcomes in words: what became of each, and what a person can do next."""

import json
from collections import Counter
from collections.abc import Collection, Mapping

from podwall.cli import output
from podwall.core.values import ErrorKind, Failure, Status
from podwall.investigate.views import View
from podwall.ledger.inbox import Item

_LISTED = 20
_WIDTH = 140
_BAD = (Status.FAILED, Status.CANCELLED, Status.STUCK)


def exit_code(statuses: Collection[Status]) -> int:
    if any(status in _BAD for status in statuses):
        return 1
    return 0 if all(status is Status.COMPLETED for status in statuses) else 3


def tally(counts: Mapping[Status, int]) -> str:
    """Such as "998 completed, 2 waiting"."""
    order = sorted(Status, key=lambda status: status is not Status.COMPLETED)
    return ", ".join(f"{counts[status]:,} {status}" for status in order if counts.get(status))


def state(run_id: str, status: str) -> str:
    verb = {Status.COMPLETED: "", Status.FAILED: "", Status.CANCELLED: "was "}
    return f"Run '{run_id}' {verb.get(Status(status), 'is ')}{status}"


def cause(failure: Failure | None, width: int = 100) -> str:
    if failure is None:
        return ""
    message = failure.message
    if failure.kind in (ErrorKind.COMPENSATION, ErrorKind.IN_DOUBT):
        message = message.partition("\n")[0]  # the rest is commands, which one line would garble
    return output.line(f"{failure.stage} ({failure.kind}): {output.on_ledger(message)}", width)


def worker_command() -> str:
    return output.command("worker", "APP", options=["--until-idle"])


def warn_of_fallbacks(served: Counter[tuple[str, str]]) -> None:
    """Without this, a run that completed on a fallback would hide that something was down."""
    for (stage, fallback), times in served.most_common(_LISTED):
        often = f" {times:,} times" if times > 1 else ""
        output.warn(output.line(f"Stage '{stage}' was served by its fallback '{fallback}'{often}."))


def show_outcome(run: View, items: list[Item]) -> None:
    headline = state(run["id"], run["status"])
    if error := run["error"]:
        output.say(f"{headline} at stage '{error['stage']}' ({error['kind']}).")
        output.say(output.on_ledger(error["message"]))
    else:
        output.say(f"{headline}.")
    if run["status"] == Status.COMPLETED:
        output.say(json.dumps(run["output"], indent=2, ensure_ascii=False))
    for item in items:
        if item.kind == "question":
            output.say(output.line(f"It asks {item.owner}: {output.on_ledger(item.text)}", 500))
            output.say(f"See the question: {output.command('inbox', item.id)}")
        else:
            output.say(
                output.line(f"It has paged {item.owner}: {output.command('inbox', item.id)}")
            )
    label, command = ("The whole story", "why") if error else ("Its history", "show")
    if run["status"] == Status.QUEUED:
        label, command = "What it waits for", "why"
    output.warn(f"{label}: {output.command(command, run['id'])}")


class BatchSummary:
    """A short batch is listed. Of a long one, the runs that need attention are grouped by cause."""

    def __init__(self, total: int) -> None:
        self.first_not_completed: str | None = None
        self._lists_all = total <= _LISTED
        self._rows: dict[object, tuple[str, Status, str]] = {}
        self._alike: Counter[object] = Counter()

    def add(self, run: View, items: list[Item]) -> None:
        status, error = Status(run["status"]), run["error"]
        asked = next((item for item in items if item.kind == "question"), None)
        if error:
            kind, detail = (error["stage"], error["kind"]), cause(Failure(**error), _WIDTH)
        elif asked:
            kind = (asked.owner, asked.subject)
            detail = output.line(f"{asked.id} asks {asked.owner}: {asked.text}", _WIDTH)
        else:
            kind = ("", "")
            detail = output.brief(run["output"], _WIDTH) if status is Status.COMPLETED else ""
        if status is not Status.COMPLETED:
            self.first_not_completed = self.first_not_completed or run["id"]
        if self._lists_all or status is not Status.COMPLETED:
            group = run["id"] if self._lists_all else (status, kind)
            self._rows.setdefault(group, (run["id"], status, detail))
            self._alike[group] += 1

    def show(self) -> None:
        if not self._rows:
            return
        if self._lists_all:
            output.table(("run", "status", "result"), self._rows.values())
        else:
            rows = [(f"{n:,}", *self._rows[group]) for group, n in self._alike.most_common(_LISTED)]
            output.table(("runs", "such as", "status", "cause"), rows)
        output.say()
