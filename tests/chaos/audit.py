"""Checking the ledger that a campaign left against what the stages did in the outside world."""

import json
from collections import Counter, defaultdict
from contextlib import closing
from itertools import pairwise
from math import inf

from podwall import Status
from podwall.core.values import ENDED
from podwall.ledger import history, payloads, runs
from podwall.ledger.database import Database
from podwall.ledger.verify import verify
from tests.chaos.graphs import LARGE, POD_TOKENS, QUEUE, RUN_TOKENS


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
        erased = [run for (run,) in outside.sql("SELECT run FROM erasures WHERE done")]
        faults = {
            "runs lost": _lost(setup, outside, past),
            "sealed stages run again": _run_again(outside, sealed),
            "effects doubled": _doubled(outside),
            "effects left or missing": _left(outside, past),
            "budgets exceeded": _overspent(outside),
            "requests paid again": _paid_again(outside, sealed),
            "tool calls unchecked or unapproved": _let_through(outside),
            "sequences out of order": _out_of_order(outside, past),
            "queues over their bound": outside.sql(
                "SELECT runs FROM crowds WHERE runs > ?", QUEUE.concurrency
            ),
            "erased runs left": [run for run in erased if run in past],
            "ledger problems": [problem.message for problem in verify(database).problems],
        }
        seen = Counter(run.summary.status.value for run in past.values())
        seen += Counter(entry.event.kind for run in past.values() for entry in run.entries)
        [[seen["effects"]]] = outside.sql("SELECT count(*) FROM effects")
        [[seen["requests"]]] = outside.sql("SELECT count(*) FROM requests")
        [[seen["approvals"]]] = outside.sql("SELECT count(*) FROM tools WHERE passed = 'approval'")
        seen["erased"], seen["scheduled"] = len(erased), sum("@" in run for run in past)
    return faults, seen


def _lost(setup, outside, past):
    started = [run for (run,) in outside.sql("SELECT run FROM starts")]
    started += [note.name.partition(" ")[2] for note in setup.folder.glob("started *")]  # by forks
    to_be_erased = {run for (run,) in outside.sql("SELECT run FROM erasures")}
    missing = [run for run in started if run not in past and run not in to_be_erased]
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
    return sorted(
        due ^ {(run, step) for run, step in standing if run in past and past[run].state.ended}
    )


def _overspent(outside):
    over = "SELECT {0}, sum(tokens) FROM tokens GROUP BY {0} HAVING sum(tokens) > ?"
    by_pod = outside.sql(over.format("run, work"), POD_TOKENS)
    return by_pod + outside.sql(over.format("run"), RUN_TOKENS)


def _paid_again(outside, sealed):
    """Requests to the model that came after the one whose reply was sealed."""
    last = outside.sql("SELECT run, step, max(id) FROM requests GROUP BY run, step")
    return [
        (run, step)
        for run, step, number in last
        if (reply := sealed.get((run, step))) and reply["provider_response_id"] != str(number)
    ]


def _let_through(outside):
    calls = "SELECT run, tool, given, amount FROM tools WHERE passed = "
    unchecked = outside.sql(f"{calls} 'made' EXCEPT {calls} 'check'")
    return unchecked + outside.sql(
        f"{calls} 'made' AND amount = ? EXCEPT {calls} 'approval'", LARGE
    )


def _out_of_order(outside, past):
    """Runs of a sequence whose calls overlap, or of which the one that was started later led."""
    spans = defaultdict(list)
    for run, first, last in outside.sql("SELECT run, min(id), max(id) FROM calls GROUP BY run"):
        if run in past and past[run].graph.sequence:
            spans[past[run].graph.name].append((first, last, run))
    found = []
    for sequence in map(sorted, spans.values()):
        found += [(one[2], after[2]) for one, after in pairwise(sequence) if after[0] < one[1]]
        place = {run: number for number, (*_, run) in enumerate(sequence)}
        found += [
            run
            for run in place
            if run.endswith("a") and place.get(f"{run[:-1]}b", inf) < place[run]
        ]
    return found
