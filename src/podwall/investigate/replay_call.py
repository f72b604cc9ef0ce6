"""Calling today's code for a past attempt, so that nothing reaches the real ledger.

The call is carried out like any attempt, but on a throwaway ledger, which receives its progress and
token counts. It has the original's idempotency keys, and sees records as they were then.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from podwall.core import money
from podwall.core.commands import Call
from podwall.core.graph import INPUT, Block, Cap, Graph, Node, NodeKind, Source
from podwall.core.state import Step
from podwall.define.context import Resource
from podwall.define.contracts import Contract, Payload
from podwall.ledger import lookups, payloads
from podwall.ledger.analysis import AttemptRecord
from podwall.ledger.database import Database
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.location import MEMORY
from podwall.ledger.sql import Tx
from podwall.ledger.store import Ledger
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.clock import Clock
from podwall.work.prices import Prices
from podwall.work.programs import Code, ProgramRegistry
from podwall.work.records import Records
from podwall.work.runs.starts import new_id
from podwall.work.tasks import perform
from podwall.work.worker_context import WorkerContext

RecordKey = tuple[str, str]  # the name of a `Records`, and a key in it


@dataclass(frozen=True)
class PastAttempt:
    run: str
    step: Step
    attempt: AttemptRecord
    records: dict[RecordKey, int]  # each record's version when the step first used it


@asynccontextmanager
async def scratch_worker(
    programs: ProgramRegistry, resources: Mapping[Resource[Any], object], prices: Prices
) -> AsyncIterator[WorkerContext]:
    ledger = Ledger(Database(MEMORY))
    worker = WorkerContext(ledger, Clock(), programs, resources, frozenset(), prices)
    try:
        yield worker
    finally:
        await worker.stop_agents()
        await ledger.close()


async def replay_call(
    source: Database, worker: WorkerContext, code: Code, past: PastAttempt
) -> Ending:
    """One attempt, with no retry, breaker or fallback. Rates and caps hold."""
    node = _with_current_limits(code, past.step.node)
    inputs, journal = past.attempt.inputs, worker.ledger.journal
    with source.read() as tx:
        raws = {v.digest: payloads.raw(tx, v.digest) for v in inputs if v.digest}
    stage = _single_node_graph(code, node)

    def open_run(tx: Tx) -> tuple[str, Call]:
        for digest, raw in raws.items():
            payloads.put(tx, digest, raw)
        run = journal.begin(tx, new_id(), stage, *Payload.of(b"null"), worker.author(code))
        assert run is not None
        call = run.state.jobs[node.id].call
        assert call is not None
        return run.id, call

    run_id, call = await worker.ledger.write(open_run)
    call = replace(call, node=node, task=past.attempt.task, inputs=inputs)
    call = replace(call, origin=(past.run, past.step.id), iteration=past.step.frame.iteration)
    attempt = Attempt(worker, code, run_id, call)
    attempt.other_records = PastRecords(source, past)
    async with worker.limiter.admitted(attempt):
        await worker.ledger.write(lambda tx: attempt.begin(tx, journal.open(tx, run_id)))
        return await perform(attempt)


def _with_current_limits(code: Code, node: Node) -> Node:
    now = code.program.graph.nodes.get(node.id, node)
    return replace(node, timeout=now.timeout, caps=now.caps)


def _single_node_graph(code: Code, node: Node) -> StoredGraph:
    """A graph of this one node, which may spend what the tightest cap around it allows."""
    graph = code.program.graph
    nodes = {node.id: Node(node.id, node.stage, NodeKind.STAGE, node.function)}
    root = Block((node.id,), Source(node.id), argument=INPUT)
    contracts = {"": Contract.of(type(None)).spec}
    alone = replace(graph, root=root, nodes=nodes, contracts=contracts, input="")
    return StoredGraph(within_caps(alone, node.caps))


def within_caps(graph: Graph, caps: Sequence[Cap]) -> Graph:
    """The graph, with the tightest of its own caps and these."""
    tokens = filter(None, (graph.tokens, *(cap.tokens for cap in caps)))
    dollars = filter(None, (graph.dollars, *(cap.dollars for cap in caps)))
    least = min(dollars, key=money.amount, default=None)
    return replace(graph, tokens=min(tokens, default=None), dollars=least)


class PastRecords:
    """What an update stores is seen by the rest of this call, and by nothing else."""

    def __init__(self, source: Database, past: PastAttempt) -> None:
        self._source, self._past = source, past
        self._updated: dict[RecordKey, bytes] = {}

    def read(self, family: Records[Any], key: str) -> Any:
        contract, place = family._contract, (family.name, key)
        if place in self._updated:
            return contract.read(self._updated[place], contract.versions)
        version, at = self._past.records.get(place), self._past.attempt.start.at
        with self._source.read() as tx:
            stored = lookups.record_at(tx, *place, version, at)
        return contract.read(stored.raw, stored.versions) if stored else None

    def update(self, family: Records[Any], key: str, fn: Callable[[Any], Any]) -> Any:
        self._updated[family.name, key] = family._contract.seal(fn(self.read(family, key))).raw
        return self.read(family, key)
