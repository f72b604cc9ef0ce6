"""Starting a run, or joining the one that has its id."""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from podwall.base.errors import ConflictError, ContractError, InputError
from podwall.core.graph import QueueSpec
from podwall.core.labels import labels_of
from podwall.core.limits import NAME_LENGTH
from podwall.core.queueing import check_priority
from podwall.core.values import ENDED, Value
from podwall.define.contracts import Payload
from podwall.define.queues import check_memory
from podwall.ledger import history, payloads, runs, workers
from podwall.ledger.journal import OpenRun
from podwall.ledger.queues import places
from podwall.ledger.queues.gate import Gate, refuse_if_full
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


def configure_queue(tx: Tx, worker: WorkerContext, queue: QueueSpec) -> None:
    """Make this worker's settings of a queue hold. It does so once, or it would undo a deploy's."""
    if queue not in worker.configured_queues:
        worker.configured_queues.add(queue)
        tx.on_rollback.append(partial(worker.configured_queues.discard, queue))
        Gate(worker.ledger.journal).configure(tx, queue, worker.author())


def awaitable_run(tx: Tx, run_id: str, caller: str | None) -> RunSummary:
    """A run that is about to be awaited, by a stage of the run `caller` if there is one."""
    run = runs.get(tx, run_id)
    if caller and run.status not in ENDED and (place := places.find(tx, run_id)):
        _refuse_deadlock(tx, caller, place.queue, place.sequence)
    return run


def _refuse_deadlock(tx: Tx, caller: str, queue: str | None, sequence: str | None) -> None:
    """A stage of the run `caller` is about to await a run of this queue and sequence."""
    own = places.find(tx, caller)
    if own and ((queue and own.queue == queue) or (sequence and own.holds == sequence)):
        what = f"queue, '{queue}'" if queue and own.queue == queue else "sequence"
        raise ConflictError(
            f"A stage cannot await a run of its own {what}: that run may need the place which this "
            "one holds. Use `start` and do not wait, or call the pipeline from an orchestrator."
        )


@dataclass(frozen=True, slots=True)
class Start:
    """A request to start a run, whose input has been checked."""

    run_id: str
    code: Code
    payload: Payload
    links: Mapping[str, str] | None = None
    labels: dict[str, str] = field(default_factory=dict)
    priority: int = 0

    @classmethod
    def of(
        cls,
        code: Code,
        value: object,
        run_id: str | None,
        labels: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> "Start":
        if code.remembers:
            check_memory(code.graph)
        contract = code.program.inputs[0].contract
        try:
            payload = contract.seal(value, coerce=True)
        except ContractError as error:
            message = f"The input of '{code.graph.name}' is no valid {contract.name}: {error}."
            raise type(error)(message) from None
        return cls(
            new_id() if run_id is None else check_id(run_id),
            code,
            payload,
            labels=labels_of(code.graph, payload.raw, labels),
            priority=check_priority(priority),
        )

    def write(self, tx: Tx, worker: WorkerContext, *, hold: bool) -> tuple[OpenRun, bool]:
        """The run, and whether it is new. A new one is held by this worker, or else due now."""
        journal, stored, author = (
            worker.ledger.journal,
            self.code.stored,
            worker.author(self.code),
        )
        holder = worker.name if hold else None
        if stored.graph.queue:
            configure_queue(tx, worker, stored.graph.queue)
            tx.lock(f"run:{self.run_id}")
            if runs.find(tx, self.run_id) is None:
                refuse_if_full(tx, stored.graph, self.labels)
        run = journal.begin(
            tx,
            self.run_id,
            stored,
            self.payload.raw,
            self.payload.digest,
            author,
            links=self.links,
            worker=holder,
            labels=self.labels,
            priority=self.priority,
            queued=stored.graph.is_gated,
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

    def check_awaitable(self, tx: Tx, caller: str) -> None:
        """A stage of the run `caller` is about to start this run and await it."""
        graph = self.code.graph
        queue = graph.queue.name if graph.queue else None
        _refuse_deadlock(tx, caller, queue, places.sequence_of(graph, self.labels))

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
