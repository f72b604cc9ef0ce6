"""One of several processes that go for the same breaker, rate, record and run."""

import json
import sys
from functools import partial

from podwall import ConflictError
from podwall.core import breaker, events
from podwall.core.values import digest_of
from podwall.ledger import breakers, rates, records
from podwall.ledger.database import Database, UnavailableError
from tests.ledger.recorder import BY, GRAPH, RunRecorder

ROUNDS = 25
EMPTY = digest_of(b'""')


def main(location, me):
    print("ready", flush=True)
    sys.stdin.readline()
    database = Database(location)
    journal = RunRecorder(database).journal

    def write(job):
        while True:
            try:
                with database.write() as tx:
                    return job(tx)
            except UnavailableError:
                continue

    def probes(name, tx):
        def rule(circuit):
            if not circuit.generation:
                circuit = breaker.fail(circuit, 0, 1, reopen_at=0)
            return breaker.admit(circuit, 1.0) or circuit

        old, new = breakers.change(tx, name, rule, me)
        return new != old

    def add_one(call):
        swapped = False
        while not swapped:
            with database.read() as tx:
                old = records.latest(tx, "score", "ann") or records.Stored(0, b"0", {})
            new = records.Stored(old.version + 1, b"%d" % (int(old.raw) + 1), {})
            facts = {"name": "score", "key": "ann", "call": call, "actor": me, "run_id": None}
            swapped = write(partial(records.swap, new=new, **facts))

    def starts(run_id, tx):
        journal.begin(tx, run_id, GRAPH, b'""', EMPTY, BY)
        try:
            journal.open(tx, run_id).append(tx, events.AttemptStarted("first", me), BY)
        except ConflictError:
            return False
        return True

    won = {"probes": [], "slots": [], "starts": []}
    for number in range(ROUNDS):
        won["probes"] += [number] * write(partial(probes, f"breaker-{number}"))
        slot = write(partial(rates.take, name=f"rate-{number}", interval=1000))
        won["slots"] += [number] * slot.is_granted
        won["starts"] += [number] * write(partial(starts, f"run-{number}"))
        add_one(f"{me} {number}")
    print(json.dumps(won))


if __name__ == "__main__":
    main(*sys.argv[1:])
