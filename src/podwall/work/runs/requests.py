"""What people and other programs ask of a run. None of it needs the user's code.

A request commits together with a wake-up, so it is carried out even if no worker is alive yet.
"""

import getpass
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from podwall.base.errors import ContractError, InputError, NotFoundError
from podwall.base.shell import command
from podwall.core import events
from podwall.core.admission import refusal, refused, stuck_steps
from podwall.core.events import Event, Finding
from podwall.core.graph import Node, NodeKind, Role
from podwall.core.state import RunState
from podwall.define import decimals
from podwall.define.contracts import Payload
from podwall.ledger import graphs, history, inbox, runs, workers
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.journal import Author
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.work.outside_values import as_json, check_against, check_spelling, takes_bytes
from podwall.work.runs.starts import check_id
from podwall.work.worker_context import WorkerContext

Check = Callable[[Tx, RunState], None]

_HOW_TO_APPROVE = ' Answer {"approved": true}, or {"approved": false, "note": "TEXT"}.'
_JOINER = re.compile("[\u200c\u200d]")


def check_person(name: str, of: str) -> str:
    """Like an id, but Persian and Indic names are spelt with joiners, which Python cannot print."""
    check_id(_JOINER.sub(" ", name) if isinstance(name, str) else name, of)
    return name


def author_of(by: str | None) -> Author:
    if by is not None:
        return Author(check_person(by, "The name of who acts"))
    try:
        return Author(getpass.getuser())
    except (KeyError, OSError):  # a container's user may have no name
        return Author("unknown")


def late_result_refusal(tx: Tx, run_id: str, request: Event) -> str | None:
    """Why a stage cannot be resolved as not done: it returned a result late.

    `admission.refusal` cannot know this, since a late result leaves a page and no event.
    """
    if isinstance(request, events.Resolved) and request.finding is Finding.NOT_DONE:
        with suppress(NotFoundError):
            page = inbox.get(tx, inbox.id_of(run_id, "page", f"late:{request.step}"))
            return (
                f"had a late result from '{request.step}', so it did happen. "
                f"See: {command('inbox', page.id)}"
            )
    return None


def check_admissible(tx: Tx, state: RunState, requests: Sequence[Event]) -> None:
    for request in requests:
        if reason := late_result_refusal(tx, state.run_id, request) or refusal(state, request):
            raise refused(state.run_id, reason)


class Requests:
    def __init__(self, worker: WorkerContext, check: Check | None = None) -> None:
        """`check` is called under the run's lock, and may raise to refuse a request."""
        self._worker, self._ledger, self._check = worker, worker.ledger, check

    async def cancel(self, run_id: str, by: str | None) -> RunSummary:
        return await self._commit(run_id, [events.CancelRequested()], by)

    async def retry(self, run_id: str, by: str | None) -> RunSummary:
        return await self._commit(run_id, [events.RetryRequested()], by)

    async def answer(self, item_id: str, value: object, by: str | None) -> RunSummary:
        item = await self._ledger.read(lambda tx: inbox.get(tx, item_id))
        if item.kind != "question" or item.run is None:
            raise InputError(f"{item_id} is a page, which takes no answer.")
        stored = await self._graph(item.run)
        payload = self._checked(value, "The answer", stored, [stored.graph.node_of(item.subject)])
        answered = events.Answered(item.subject, payload.digest)
        return await self._commit(item.run, [answered], by, payload)

    async def signal(
        self, run_id: str, name: str, value: object, by: str | None, key: str | None = None
    ) -> RunSummary:
        stored = await self._graph(run_id)
        waits = [node for node in stored.graph.nodes.values() if node.kind is NodeKind.WAIT]
        if not (receivers := [node for node in waits if node.text == name]):
            known = ", ".join(sorted({f"'{node.text}'" for node in waits})) or "none"
            raise NotFoundError(f"Run '{run_id}' takes no signal {name!r:.80}. It takes {known}.")
        payload = self._checked(value, "The signal", stored, receivers)
        signalled = events.Signalled(name, payload.digest, key)
        return await self._commit(run_id, [signalled], by, payload)

    async def resolve(
        self, run_id: str, stage: str, finding: Finding, result: object, by: str | None
    ) -> RunSummary:
        state = (await self._ledger.read(lambda tx: history.load(tx, run_id))).state
        steps, payload = stuck_steps(state, stage, finding), None
        if finding is Finding.RESULT:
            node = state.steps[steps[0]].node
            payload = self._checked(result, "The result", await self._graph(run_id), [node])
        digest = payload.digest if payload else None
        resolved = [events.Resolved(step, finding, digest) for step in steps]
        return await self._commit(run_id, resolved, by, payload)

    async def _graph(self, run_id: str) -> StoredGraph:
        return await self._ledger.read(lambda tx: graphs.get(tx, runs.get(tx, run_id).graph))

    def _checked(
        self, value: object, what: str, stored: StoredGraph, receivers: Sequence[Node]
    ) -> Payload:
        specs = [stored.graph.contracts[node.contract or ""] for node in receivers]
        payload = as_json(value, what, binary=all(map(takes_bytes, specs)))
        code = self._worker.programs.bind(stored)
        for node, spec in zip(receivers, specs, strict=True):
            contract = None
            with suppress(KeyError):  # today's code no longer has this contract
                contract = code.contract(node) if code else None
            try:
                if node.kind is not NodeKind.WAIT:  # a signal may have fields that the run ignores
                    check_spelling(spec, value)
                decimals.check(value, spec.schema)
                if contract is not None and contract.spec == spec:
                    contract.seal(contract.parse(payload.raw))
                check_against(spec, json.loads(payload.raw))
            except ContractError as error:
                how = _HOW_TO_APPROVE if node.role is Role.APPROVAL else ""
                raise ContractError(f"{what} is no valid {spec.label}: {error}.{how}") from None
        return payload

    async def _commit(
        self, run_id: str, requests: Sequence[Event], by: str | None, payload: Payload | None = None
    ) -> RunSummary:
        """Append all the requests, or none."""
        author = author_of(by)

        def write(tx: Tx) -> RunSummary:
            runs.get(tx, run_id)
            run = self._ledger.journal.open(tx, run_id)
            run.fire_timers(tx, self._worker.author())  # enforce deadlines that no worker saw
            run.wake_at(tx, tx.now)
            if self._check:
                self._check(tx, run.state)
            check_admissible(tx, run.state, requests)  # a refusal rolls back no earlier append
            for request in requests:
                run.append(tx, request, author, payload.raw if payload else None)
            workers.forget_declines(tx, run_id)
            return run.summary

        return await self._ledger.write(write)
