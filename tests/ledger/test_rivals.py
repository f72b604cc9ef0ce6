"""What workers share stays right when real processes race for it."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from podwall.ledger import records
from podwall.ledger.database import Database
from podwall.ledger.verify import verify
from tests.ledger.rival import ROUNDS

RIVALS = 3


def test_processes_that_race_from_the_ledgers_creation_on(ledger_location):
    rivals = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.ledger.rival", ledger_location, f"rival-{number}"],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for number in range(RIVALS)
    ]
    assert [rival.stdout.readline() for rival in rivals] == ["ready\n"] * RIVALS
    for rival in rivals:
        print(file=rival.stdin, flush=True)
    reports = [json.loads(rival.communicate()[0]) for rival in rivals]
    won = {key: sorted(x for report in reports for x in report[key]) for key in reports[0]}

    assert won["probes"] == list(range(ROUNDS)), "each half-open breaker has one prober"
    assert won["starts"] == list(range(ROUNDS)), "each call is started once"
    assert won["slots"] == list(range(ROUNDS)), "each slot of a rate is taken once"
    with closing(Database(ledger_location)) as database:
        with database.read() as tx:
            assert int(records.latest(tx, "score", "ann").raw) == RIVALS * ROUNDS
        assert verify(database).problems == []
