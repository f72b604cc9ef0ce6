"""Kills the support example at one write after another. `test_support.py` judges what is left.

    python -m tests.examples.support_kills FOLDER ENGINE

Each moment gets a folder, a ledger and two workers. The first dies at that moment, and the second
takes over. They are forks of this process, which has done the imports by making one whole run.
"""

import asyncio
import gc
import itertools
import json
import logging
import multiprocessing
import os
import signal
import sys
from contextlib import closing, contextmanager
from multiprocessing.connection import wait
from pathlib import Path

from podwall import Runtime
from podwall.ledger import history, runs
from podwall.ledger.database import Database
from podwall.work.calls.attempt import Attempt
from tests.cli.shell import ROOT

EXAMPLE = ROOT / "examples/support"
sys.path.insert(0, str(EXAMPLE))
import app  # noqa: E402
import scripted_model  # noqa: E402
from shop import Shop  # noqa: E402

FORKS = multiprocessing.get_context("fork")
# Calls that run side by side share commits by chance, so a number can miss these two moments.
AROUND_THE_MAIL = ("unsent", "sent")


def note(**what):
    with Path("notes.jsonl").open("a") as notes:
        notes.write(json.dumps(what) + "\n")


def counted_reply(messages, info):
    note(request=len(messages) // 2)
    return scripted_model.stream(messages, info)


def outside(name):
    """What changes with each request, refund, compensation and e-mail."""
    files = filter(Path.exists, map(Path, ("shop.db", "notes.jsonl")))
    return [file.stat().st_mtime_ns for file in files], is_mailed(name)


def is_mailed(name):
    return f'{name}"' in Path("../outbox.jsonl").read_text()


def die_at(moment, name):
    """A moment lies just after each commit, and just before each that follows an effect.

    Before any other commit, a kill would leave the same as it does after the last one.
    """
    moments, seen = itertools.count(), outside(name)
    write, invoke = Database.write, Attempt.invoke

    def pass_by(now):
        if now == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def mortal_write(self, *arguments):
        nonlocal seen
        with write(self, *arguments) as tx:
            yield tx
            if seen != (seen := outside(name)):
                pass_by(next(moments))
        pass_by(next(moments))

    async def mortal_invoke(self, *arguments):
        pass_by("unsent" if self.call.node.irreversible else None)
        result = await invoke(self, *arguments)
        pass_by("sent" if self.call.node.irreversible else None)
        return result

    Database.write, Attempt.invoke = mortal_write, mortal_invoke


def state_of_run():
    with closing(Database("ledger.db")) as database, database.read() as tx:
        return runs.find(tx, "r") and history.load(tx, "r").state


async def see_through(engine, name):
    """Do what the people around the run would: approve, look for the e-mail, and keep it."""
    ticket = app.Ticket(**json.loads((EXAMPLE / "large.json").read_text()) | {"id": name})
    with closing(Shop("shop.db")) as shop:
        options = {"engine": engine, "resources": {app.SHOP: shop}, "drain": 0}
        async with Runtime("ledger.db", serve=[app.desk], **options) as runtime:
            while (run := await runtime.run(app.desk, ticket, id="r")).status != "failed":
                if run.status == "waiting":
                    for question in await runtime.inbox("supervisors"):
                        await runtime.answer(question.id, {"approved": True}, by="test")
                    continue
                assert (run.error.stage, run.error.kind) == ("send_email", "in_doubt"), run.error
                if "may have happened" not in run.error.message:
                    note(refunds_before_undoing=shop.refunds())
                    await runtime.resolve("r", "send_email", keep=True, by="test")
                    continue
                finding = {"result": "Sent."} if is_mailed(name) else {"not_done": True}
                note(found=next(iter(finding)))
                await runtime.resolve("r", "send_email", **finding, by="test")
        note(failed_at=run.error.stage, refunds=shop.refunds())


def first_life(engine, name, moment):
    die_at(moment, name)
    asyncio.run(see_through(engine, name))


def both_lives(folder, engine, moment):
    """Exits with 3 if the run was over before the moment."""
    (folder := folder / f"T-{moment}").mkdir()
    os.chdir(folder)
    first = FORKS.Process(target=first_life, args=(engine, folder.name, moment))
    first.start()
    first.join()
    assert first.exitcode in (0, -signal.SIGKILL)
    state = state_of_run()
    steps = state.steps.values() if state else ()
    note(killed_with=sum(bool(one.result) for one in steps if one.node.role == "request"))
    asyncio.run(see_through(engine, folder.name))
    sys.exit(0 if first.exitcode else 3)


def main(folder, engine):
    scripted_model.MODEL.stream_function, scripted_model.SECONDS_PER_WORD = counted_reply, 0
    logging.getLogger("podwall").setLevel(logging.ERROR)  # every run fails, on purpose
    (first := folder / "first").mkdir()
    os.chdir(first)
    asyncio.run(see_through("local", first.name))  # Temporal's threads would not survive a fork
    if engine != "local":
        import podwall.engines.temporal.engine  # noqa: F401
    gc.freeze()  # or each fork would copy the memory that its collector visits
    # Most of a takeover on Temporal is waiting for a heartbeat that does not come.
    at_once, running, codes = 3 if engine == "local" else 10, {}, set()
    moments = itertools.chain(AROUND_THE_MAIL, itertools.count())
    while running or not codes - {0}:
        while len(running) < at_once and not codes - {0}:
            process = FORKS.Process(target=both_lives, args=(folder, engine, next(moments)))
            process.start()
            running[process.sentinel] = process
        for sentinel in wait(list(running)):
            (process := running.pop(sentinel)).join()
            codes.add(process.exitcode)
    sys.exit(bool(codes - {0, 3}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
