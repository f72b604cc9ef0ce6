"""Writes the runs of a two-stage pipeline through the journal, with no worker."""

import json

from podwall import Ref, pipeline, stage
from podwall.core import events
from podwall.core.values import ErrorKind, Failure, digest_of
from podwall.define.pipeline import program_of
from podwall.ledger import payloads
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.journal import Author, Journal

BY = Author("recorder", "r1")


@stage
def first(text: str) -> str:
    return text


@stage
def second(text: str) -> str:
    return text


@pipeline(owner="desk")
def relay(text: Ref[str]) -> Ref[str]:
    return second(first(text))


GRAPH = StoredGraph(program_of(relay).graph)


class RunRecorder:
    def __init__(self, database):
        self.database, self.journal = database, Journal()

    def begin(self, run_id, text="in", **options):
        raw = json.dumps(text).encode()
        with self.database.write() as tx:
            self.journal.begin(tx, run_id, GRAPH, raw, digest_of(raw), BY, **options)

    def append(self, run_id, *new):
        with self.database.write() as tx:
            for event in new:
                self.journal.open(tx, run_id).append(tx, event, BY)

    def seal(self, run_id, step, text, **fields):
        raw = json.dumps(text).encode()
        with self.database.write() as tx:
            run = self.journal.open(tx, run_id)
            run.append(tx, events.AttemptStarted(step, "token"), BY)
            payloads.put(tx, digest_of(raw), raw)
            run.append(tx, events.Sealed(step, "token", digest_of(raw), "str", **fields), BY)

    def complete(self, run_id, text=None):
        self.begin(run_id, text or f"{run_id} in")
        self.seal(run_id, "first", text or f"{run_id} between", parents=(0,))
        self.seal(run_id, "second", text or f"{run_id} out", parents=(1,))

    def fail(self, run_id, message="no"):
        self.begin(run_id, f"{run_id} in")
        failure = Failure("first", ErrorKind.EXCEPTION, message)
        self.append(
            run_id,
            events.AttemptStarted("first", "token"),
            events.AttemptFailed("first", "token", failure, traceback=message),
        )
