"""Today's function of an orchestrator on a past run's outcomes. No stage is called."""

import json
from dataclasses import replace
from functools import partial

from podwall.base.errors import ContractError
from podwall.core import events
from podwall.core.state import Step
from podwall.core.values import ErrorKind, Failure
from podwall.investigate.views import View
from podwall.ledger import codec, payloads
from podwall.ledger.analysis import AttemptRecord, orchestrator_of
from podwall.ledger.sql import Tx
from podwall.work.calls import handoff
from podwall.work.calls.faults import Fault, fault_of
from podwall.work.orchestrators.attempt import uncaught
from podwall.work.orchestrators.replay import DivergedError, replayed
from podwall.work.programs import Code


def replay_orchestrator(tx: Tx, code: Code, run_id: str, step: Step, last: AttemptRecord) -> View:
    """Its `result`, or an `error`, which is `incompatible` if its calls are not those on record."""
    orchestrator, raw_of = orchestrator_of(step), partial(payloads.raw, tx)
    assert orchestrator is not None and last.log is not None
    log = last.log
    if isinstance(last.ending, events.Sealed):  # it may have made calls as it ended
        log = replace(log, subcall_count=len(orchestrator.subcalls))
    stage, contract = step.node.stage, code.function(step.node).output
    try:
        with replayed(code, run_id, step, log, raw_of) as replay:
            execution = replay.execution
            if not execution.is_over:
                index = next(iter(execution.open))
                callee = execution.made[index].callee.label
                raise DivergedError(f"waits for call {index}, to '{callee}', which had no result")
            result, raised = execution.outcome()
        if raised is None:
            return {"result": json.loads(contract.seal(result).raw)}
    except DivergedError as error:
        failure = Failure(stage, ErrorKind.INCOMPATIBLE, f"Today's code {error}.")
    except ContractError as error:
        failure = handoff.invalid(stage, contract, error).failure_of(stage)
    except Fault as fault:
        failure = fault.failure_of(stage)
    else:
        cause = uncaught(replay, raised)
        failure = cause.failure if cause else fault_of(raised).failure_of(stage)
    return {"error": codec.plain(failure)}
