"""Starting a run, or joining the one that has its id."""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from podwall.base.errors import ConflictError, ContractError, InputError
from podwall.core.limits import NAME_LENGTH
from podwall.core.values import Value
from podwall.define.contracts import Payload
from podwall.ledger import history, payloads, runs, workers
from podwall.ledger.journal import OpenRun
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.work.programs import Code
from podwall.work.worker_context import WorkerContext


def new_id() -> str:
    """Ids sort by time, so that new runs are neighbours in the database's indexes."""
    return f"{time.time_ns() // 1_000_000:011x}{secrets.token_hex(5)}"


def check_id(given: object, of: str = "A run's id") -> str:
    if not isinstance(given, str) or not given.isprintable() or not given.strip():
        raise InputError(f"{of} must be printable text, not {given!r:.80}.")
    if len(given) > NAME_LENGTH:
        raise InputError(f"{of} is past the limit of {NAME_LENGTH} characters.")
    return given


@dataclass(frozen=True, slots=True)
class Start:
    """A request to start a run, whose input has been checked."""

    run_id: str
    code: Code
    payload: Payload
    links: Mapping[str, str] | None = None

    @classmethod
    def of(cls, code: Code, value: object, run_id: str | None) -> "Start":
        contract = code.program.inputs[0].contract
        try:
            payload = contract.seal(value, coerce=True)
        except ContractError as error:
            message = f"The input of '{code.graph.name}' is no valid {contract.name}: {error}."
            raise type(error)(message) from None
        return cls(new_id() if run_id is None else check_id(run_id), code, payload)

    def write(self, tx: Tx, worker: WorkerContext, *, hold: bool) -> tuple[OpenRun, bool]:
        """The run, and whether it is new. A new one is held by this worker, or else due now."""
        journal, stored, author = (
            worker.ledger.journal,
            self.code.stored,
            worker.author(self.code),
        )
        holder = worker.name if hold else None
        run = journal.begin(
            tx,
            self.run_id,
            stored,
            self.payload.raw,
            self.payload.digest,
            author,
            links=self.links,
            worker=holder,
        )
        is_new = run is not None
        if run is None:
            run = journal.open(tx, self.run_id)
            self._check_same(tx, run.summary, run.state.input)
        if not (run.state.ended or (is_new and hold)):
            workers.join(tx, run.id, worker.name)
        return run, is_new

    def check(self, tx: Tx) -> None:
        """Refuse what `write` would refuse, without starting anything."""
        if (run := runs.find(tx, self.run_id)) is None:
            runs.refuse_pruned(tx, self.run_id)
        else:
            self._check_same(tx, run, history.input_of(tx, run.id))

    def _check_same(self, tx: Tx, run: RunSummary, first: Value) -> None:
        if run.pipeline != self.code.graph.name:
            raise ConflictError(
                f"Run '{run.id}' exists, and is of the pipeline '{run.pipeline}'. Use another id."
            )
        if first.digest == self.payload.digest:
            return
        contract = self.code.program.inputs[0].contract
        with suppress(ContractError):  # today's contract may serialise the same input differently
            earlier = contract.read(payloads.raw(tx, first), first.contract_versions)
            if contract.seal(earlier, require=False) == self.payload:
                return
        raise ConflictError(f"Run '{run.id}' exists with another input. Use another id.")
