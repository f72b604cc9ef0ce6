"""Checking the ledger that a campaign left against what the stages did in the outside world."""

import json
from collections import Counter
from contextlib import closing

from podwall import Status
from podwall.core.values import ENDED
from podwall.ledger import history, payloads, runs
from podwall.ledger.database import Database
from podwall.ledger.verify import verify
from tests.chaos.graphs import POD_TOKENS, RUN_TOKENS


def audit(setup):
    """The faults found, by kind, and counts of what happened."""
    with closing(Database(setup.ledger)) as database, closing(setup.outside()) as outside:
        with database.read() as tx:
            past = {summary.id: history.load(tx, summary.id) for summary in runs.search(tx)}
            sealed = {
                (run, version.step): payloads.data(tx, version.digest)
                for run in past
                for version in past[run].versions
            }
        faults = {
            "runs lost": _lost(setup, outside, past),
            "sealed stages run again": _run_again(outside, sealed),
            "effects doubled": _doubled(outside),
            "effects left or missing": _left(outside, past),
            "budgets exceeded": _overspent(outside),
            "ledger problems": [problem.message for problem in verify(database).problems],
        }
        seen = Counter(run.summary.status.value for run in past.values())
        seen += Counter(entry.event.kind for run in past.values() for entry in run.entries)
        [[seen["effects"]]] = outside.sql("SELECT count(*) FROM effects")
    return faults, seen


def _lost(setup, outside, past):
    started = [run for (run,) in outside.sql("SELECT run FROM starts")]
    started += [note.name.partition(" ")[2] for note in setup.folder.glob("started *")]  # by forks
    missing = [run for run in started if run not in past]
    return missing + [run for run in past if past[run].summary.status not in ENDED]


def _run_again(outside, sealed):
    """Calls that came after one whose result was sealed, or was handed to another stage."""
    calls = outside.sql("SELECT id, run, step, inputs FROM calls ORDER BY id")
    last = {(run, step): number for number, run, step, _ in calls}
    final = {number for *_, inputs in calls for number in json.loads(inputs)}
    final |= {data.get("call") for data in sealed.values() if isinstance(data, dict)}
    return [(run, step) for n, run, step, _ in calls if n in final and last[run, step] != n]


def _doubled(outside):
    return outside.sql("SELECT run, work FROM effects GROUP BY run, work HAVING count(*) > 1")


def _left(outside, past):
    """Nothing stands after a failure. After a success, just what gave a result that was kept."""
    due = {
        (run.summary.id, step.id)
        for run in past.values()
        if run.summary.status is Status.COMPLETED
        for step in run.state.steps.values()
        if (step.node.compensation or step.node.irreversible) and step.result and not step.undone
    }
    standing = outside.sql("SELECT run, step FROM effects WHERE NOT undone")
    return sorted(due ^ {(run, step) for run, step in standing if past[run].state.ended})


def _overspent(outside):
    over = "SELECT {0}, sum(tokens) FROM tokens GROUP BY {0} HAVING sum(tokens) > ?"
    by_pod = outside.sql(over.format("run, work"), POD_TOKENS)
    return by_pod + outside.sql(over.format("run"), RUN_TOKENS)
