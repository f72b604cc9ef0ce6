"""Whether this worker's code can continue a run, and stranding a run that no worker's can."""

from podwall.core import events
from podwall.ledger import workers
from podwall.ledger.journal import OpenRun
from podwall.ledger.sql import Tx
from podwall.work.programs import Code
from podwall.work.worker_context import WorkerContext


def code_for(tx: Tx, run: OpenRun, worker: WorkerContext, since: int = 0) -> Code | None:
    """The code that fits an unfinished run. If there is none, decline the run and return None."""
    state = run.state
    code = worker.programs.bind(run.stored)
    incompatibility = code and (worker.divergence(state) or code.incompatibility(tx, state, since))
    if code and not incompatibility:
        if state.stranded:
            run.append(tx, events.Adopted(), worker.author(code))
        return code
    if workers.decline(tx, run.id, run.summary.pipeline, worker.name) and incompatibility:
        if state.stranded != incompatibility:
            run.append(tx, events.Stranded(incompatibility), worker.author(code))
        run.wake_at(tx, None)  # it is woken when a worker joins or leaves
    return None
