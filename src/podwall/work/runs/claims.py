"""Whether this worker may carry a run on, and what becomes of a run that no worker can."""

from podwall.core import events
from podwall.ledger import workers
from podwall.ledger.journal import OpenRun
from podwall.ledger.sql import Tx
from podwall.work.programs import Code
from podwall.work.worker_context import WorkerContext


def code_for(tx: Tx, run: OpenRun, worker: WorkerContext, since: int = 0) -> Code | None:
    """The code that fits an unfinished run. Without any, the worker has declined the run."""
    state = run.state
    code = worker.programs.bind(run.stored)
    incompatibility = code.incompatibility(tx, state, since) if code else None
    if code and not incompatibility:
        if state.stranded:
            run.append(tx, events.Adopted(), worker.author(code))
        return code
    if workers.decline(tx, run.id, run.summary.pipeline, worker.name) and incompatibility:
        if state.stranded != incompatibility:
            run.append(tx, events.Stranded(incompatibility), worker.author(code))
        run.wake_at(tx, None)  # a worker that comes or goes wakes it
    return None
