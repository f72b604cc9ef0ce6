"""The crash campaign: `python -m tests.chaos [--kills N] [--seed S] [--engine E] [--planted]`."""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from tests.backends import Postgres, Temporal
from tests.chaos import plants
from tests.chaos.campaign import campaign
from tests.chaos.graphs import random_pipelines
from tests.chaos.roles import Setup

GRAPHS = 25
SHOWN = [
    "completed",
    "failed",
    "cancelled",
    "sealed",
    "crashed",
    "compensated",
    "resolved",
    "wall_decided",
    "effects",
    "call_made",
    "requests",
    "approvals",
    "admitted",
    "scheduled",
    "erased",
    "forked",
    "unlocked",
]


def setup_of(engine, seed, stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="podwall-chaos-")))
    pipelines = random_pipelines(seed, GRAPHS)
    (folder / "skipped").touch()
    import_module(f"podwall.engines.{engine}.engine")  # once here, and not in every fork
    if engine == "local":
        return Setup(folder, str(folder / "ledger.db"), "local", pipelines)
    # Few workers here live long enough to wait, and kills must also land in takeovers.
    import_module("podwall.ledger.liveness.database_lease").NEWCOMERS_WAIT = 0
    ledger = stack.enter_context(Postgres()).new_database()
    return Setup(folder, ledger, stack.enter_context(Temporal(folder)).url, pipelines)


def is_clean(engine, seed, kills, plant):
    began = time.monotonic()
    with ExitStack() as stack:
        faults, seen = campaign(setup_of(engine, seed, stack), seed, kills, plant)
    print(f"{engine}, seed {seed}: {kills:,} kills in {time.monotonic() - began:.0f} s")
    print("  " + ", ".join(f"{kind} {seen[kind]:,}" for kind in SHOWN))
    for kind, found in faults.items():
        print(f"  {kind}: {len(found)}", *found[:3], flush=True)
    untried = [kind for kind in ("completed", "crashed", "compensated") if not seen[kind]]
    if untried:
        print(f"  It proves nothing, since nothing has {' or '.join(untried)}.")
    return not (untried or any(faults.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="on each engine")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--engine", choices=["local", "temporal"], help="by default, both")
    parser.add_argument("--planted", action="store_true", help="with a fault for each count")
    options = parser.parse_args()
    plant = plants.everything if options.planted else plants.nothing
    engines = [options.engine] if options.engine else ["local", "temporal"]
    verdicts = [is_clean(engine, options.seed, options.kills, plant) for engine in engines]
    sys.exit(0 if all(verdicts) else 1)


main()
