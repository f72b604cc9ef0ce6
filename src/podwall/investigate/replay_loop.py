"""Today's agent on a past loop's inputs, so that no effect is repeated.

The loop runs through the real core on a throwaway ledger, with today's prompt, model and checks.
In its graph, every tool and approval is one plain step, which is ended here: with the outcome of an
equal call on record, or else by a real call if that has no effect. Otherwise the replay stops.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from podwall.base.errors import ContractError
from podwall.core import events
from podwall.core.commands import Call, Task
from podwall.core.graph import INPUT, Backoff, Block, Graph, Node, Role, Source
from podwall.core.state import RunState, Step
from podwall.core.subcalls import Subcall, SubcallOutcome
from podwall.core.values import Failure
from podwall.define.contracts import Contract, Payload
from podwall.define.functions import Callee
from podwall.investigate.effects import has_effect
from podwall.investigate.replay_call import PastAttempt, PastRecords, within_caps
from podwall.investigate.views import View
from podwall.ledger import codec, payloads
from podwall.ledger.analysis import orchestrator_of
from podwall.ledger.database import Database
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.loops import asks_for_approval, role_of
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.calls.faults import Fault
from podwall.work.orchestrators.replay import arguments_of
from podwall.work.programs import Code
from podwall.work.runs.starts import new_id
from podwall.work.tasks import perform
from podwall.work.worker_context import WorkerContext

DIFFERENCES = ("new", "stopped", "blocked", "dropped")  # the fates in which an agent acts otherwise
_ASKED = "; --stage calls it"

Handler = Callable[[RunState, Attempt], Awaitable[Ending]]


class _StopError(Exception):
    """The replay cannot go on without an effect or a person. The message says why."""


@dataclass(eq=False)
class _Request:
    """A tool call, or the question whether one is approved."""

    tool: str
    arguments: Any  # as people read them
    identity: object  # equal for equal requests
    is_approval: bool
    outcome: SubcallOutcome | None = None  # of one on record

    def view(self, fate: str, reason: str | None = None) -> View:
        return {"tool": self.tool, "arguments": self.arguments, "fate": fate, "reason": reason}


class LoopReplay:
    def __init__(
        self,
        source: Database,
        worker: WorkerContext,
        code: Code,
        past: PastAttempt,
        *,
        is_named: bool,
        handed_on: Step | None,
    ) -> None:
        """`handed_on` is a step with an effect, whose result the loop takes."""
        self._source, self._worker, self._code, self._past = source, worker, code, past
        self._is_named, self._effect = is_named, handed_on and handed_on.node.stage
        self._graph = graph = code.program.graph
        name = past.step.node.function
        namesakes = [node for node in graph.nodes.values() if node.function == name]
        self._node = next((n for n in namesakes if n.id == past.step.node.id), namesakes[0])
        self._function = code.function(self._node)
        self._callees = {callee.label: callee for callee in self._function.callees}
        self._records = PastRecords(source, past)
        with source.read() as tx:
            self._inputs = [payloads.raw(tx, value) for value in past.attempt.inputs]
        names = (one.name for one in self._function.inputs)
        self._given = dict(zip(names, map(json.loads, self._inputs), strict=False))
        self._unused = self._recorded()
        self._calls: list[View] = []

    async def run(self) -> View:
        """`after` has a `result`, an `error`, or why it `stopped`. The `fate` of each of `calls`:

        same       it is on record, and got its recorded outcome
        new        it is not, has no effect, and was made
        stopped    it is not, and the replay stopped there
        refused    it is not, and a check, a contract or the recorded approval refused it
        blocked    it is on record, and today's check refuses it
        dropped    it is on record, and today's agent ended without it
        unreached  it is on record, and the replay stopped without it
        """
        inputs = self._past.attempt.inputs
        versions = {k: n for one in inputs for k, n in self._code.versions_of(one).items()}
        whole = Payload.of(b"[%b]" % b",".join(self._inputs))
        after: View
        try:
            graph = self._with_stand_ins()
            ended = self._refusal() or await self._run(graph, whole, versions, self._in_loop)
            if isinstance(ended, Failure):
                after = {"error": codec.plain(ended)}
            else:
                after = {"result": json.loads(ended.raw)}
        except _StopError as error:
            after = {"stopped": str(error)}
        fate = "unreached" if "stopped" in after else "dropped"
        calls = self._calls + [one.view(fate) for one in self._unused if _is_action(one)]
        flipped = any(call["fate"] in DIFFERENCES for call in calls)
        return {"after": after, "calls": calls, "flipped": flipped}

    def _refusal(self) -> Failure | None:
        """Of an input. The throwaway run would refuse it too, but not know where it came from."""
        try:
            with self._source.read() as tx:
                arguments_of(self._code, self._past.step, partial(payloads.raw, tx))
        except Fault as fault:
            return fault.failure_of(self._past.step.node.stage)
        return None

    # The record.

    def _recorded(self) -> list[_Request]:
        step, graph = self._past.step, self._code.graph
        if (loop := orchestrator_of(step)) is None:  # it was one stage then
            return []
        outcomes, found = {one.index: one for one in loop.outcomes}, []
        with self._source.read() as tx:
            for subcall in loop.subcalls:
                if _is_served(graph, block := step.node.block(subcall.callee)):
                    arguments = self._upgraded(subcall, payloads.data(tx, subcall.arguments))
                    found.append(self._request(graph, block, subcall.tool or "", arguments))
                    found[-1].outcome = outcomes.get(subcall.index)
        return found

    def _upgraded(self, subcall: Subcall, arguments: list[Any]) -> Any:
        """Today's contracts may spell the same arguments differently, as with a new default."""
        if callee := self._callees.get(subcall.callee):
            versions = subcall.arguments.contract_versions
            with suppress(ContractError):
                values = [
                    wanted.contract.read(payloads.compact(item), versions)
                    for wanted, item in zip(callee.inputs, arguments, strict=False)
                ]
                if len(values) == len(arguments):
                    return json.loads(callee.seal(values).raw)
        return arguments

    def _request(self, graph: Graph, block: Block, tool: str, arguments: list[Any]) -> _Request:
        first = graph.nodes[block.nodes[0]] if block.nodes else None
        if first and first.role is Role.APPROVAL:
            [shown] = arguments  # which also has the latest turns
            asked = (first.owner or graph.owner, _text(shown["arguments"]))
            return _Request(tool, shown["arguments"], (tool, *asked), is_approval=True)
        is_own = first is not None and first.role is Role.TOOL
        named = arguments[1] if is_own else self._named(self._callees.get(block.label), arguments)
        return _Request(tool, named, (tool, _text(arguments)), is_approval=False)

    def _named(self, callee: Callee | None, arguments: list[Any]) -> Any:
        """By their names if today's code knows those, and without the ones that were given."""
        if callee is None or len(callee.inputs) != len(arguments):
            return arguments
        pairs = zip((one.name for one in callee.inputs), arguments, strict=True)
        return {name: data for name, data in pairs if (name, data) not in self._given.items()}

    # The steps of the loop.

    async def _in_loop(self, state: RunState, attempt: Attempt) -> Ending:
        step = state.steps[attempt.call.step]
        loop = orchestrator_of(step.frame.opener)
        if loop is None or step.node.role not in (None, Role.TOOL, Role.CHECK):
            return await perform(attempt)
        subcall = loop.subcalls[step.frame.index]
        arguments = await self._worker.ledger.read(lambda tx: payloads.data(tx, subcall.arguments))
        if step.node.role is Role.CHECK:
            return self._checked(subcall, arguments[1], await perform(attempt))
        block = self._node.block(subcall.callee)
        request = self._request(self._graph, block, subcall.tool or "", arguments)
        equal = (one for one in self._unused if one.identity == request.identity)
        if (recorded := next(equal, None)) and recorded.outcome:
            self._unused.remove(recorded)
            return self._serve(attempt, recorded, block)
        try:
            ending = await self._call(attempt, request, block, subcall, arguments)
        except _StopError as error:
            self._calls.append(request.view("stopped", str(error)))
            raise
        if not asks_for_approval(getattr(ending.event, "failure", None)):
            self._calls.append(request.view("new"))
        return ending

    def _checked(self, subcall: Subcall, arguments: Any, ending: Ending) -> Ending:
        verdict = json.loads(ending.payload.raw) if ending.payload else {}
        failure = getattr(ending.event, "failure", None)
        reason = f"Its check failed: {failure.message}" if failure else verdict.get("refusal")
        if subcall.tool and reason:
            call = _Request(subcall.tool, arguments, None, is_approval=False)
            actions = filter(_is_action, self._unused)
            made = [one for one in actions if (one.tool, one.arguments) == (call.tool, arguments)]
            if made:
                self._unused.remove(made[0])
            self._calls.append(call.view("blocked" if made else "refused", reason))
        return ending

    def _serve(self, attempt: Attempt, recorded: _Request, block: Block) -> Ending:
        outcome = recorded.outcome
        assert outcome is not None
        if _is_action(recorded):
            self._calls.append(recorded.view("same"))
        if outcome.result is None:
            assert outcome.failure is not None
            return _failed(attempt, outcome.failure, outcome.may_have_happened)
        with self._source.read() as tx:
            raw = payloads.raw(tx, outcome.result)
        if recorded.is_approval and not json.loads(raw)["approved"]:
            self._calls.append(recorded.view("refused", "It was not approved."))
        if any(map(has_effect, self._graph.within(block))):
            self._effect = self._effect or recorded.tool
        return _sealed(attempt, Payload.of(raw), self._code.versions_of(outcome.result))

    async def _call(
        self, attempt: Attempt, request: _Request, block: Block, subcall: Subcall, arguments: Any
    ) -> Ending:
        """Make a call that has no outcome on record. Raises `_StopError` if it must not be made."""
        if request.is_approval:
            owner = self._graph.nodes[block.nodes[0]].owner or self._graph.owner
            raise _StopError(f"{request.tool} needs the approval of {owner}")
        nodes = list(self._graph.within(block))
        if any(map(has_effect, nodes)):
            raise _StopError(f"{request.tool} is compensable or irreversible")
        if not self._is_named:
            if any(self._code.function(node).has_tools() for node in nodes if node.function):
                raise _StopError(f"the tools of {request.tool} may have effects{_ASKED}")
            if self._effect:
                raise _StopError(f"{request.tool} may act on the result of {self._effect}{_ASKED}")
        if attempt.call.node.role is Role.TOOL:
            return await self._perform(attempt)
        graph = self._scratch(block, self._graph.nodes)
        whole, versions = (
            Payload.of(payloads.compact(arguments)),
            subcall.arguments.contract_versions,
        )
        ended = await self._run(graph, whole, versions, lambda _, inner: self._perform(inner))
        if isinstance(ended, Failure):
            return _failed(attempt, ended, may_have_happened=False)
        return _sealed(attempt, ended, self._callees[block.label].output.versions)

    async def _perform(self, attempt: Attempt) -> Ending:
        """Nothing says what an agent's own tool does, in this loop or in one that it calls."""
        if attempt.call.node.role is Role.TOOL and not self._is_named:
            raise _StopError(f"{attempt.call.node.stage} may have an effect{_ASKED}")
        return await perform(attempt)

    # Throwaway runs.

    def _with_stand_ins(self) -> Graph:
        """The loop alone, in which no tool or approval can be undone, be in doubt or wait."""
        loop, nodes, blocks = self._node, dict(self._graph.nodes), []
        for block in loop.blocks:
            if _is_served(self._graph, block):
                plain = Node(f"{loop.id}${block.label}$", block.label)
                if block.nodes and (own := nodes[block.nodes[0]]).role is Role.TOOL:
                    plain = replace(own, compensation=None, irreversible=False)
                nodes[plain.id] = plain
                block = replace(block, nodes=(plain.id,), result=Source(plain.id))
            blocks.append(block)
        inputs = tuple(Source(INPUT, (n,)) for n in range(len(self._inputs)))
        nodes[loop.id] = replace(loop, inputs=inputs, after=(), fallbacks=(), blocks=tuple(blocks))
        return self._scratch(Block((loop.id,), Source(loop.id), argument=INPUT), nodes)

    def _scratch(self, root: Block, nodes: Mapping[str, Node]) -> Graph:
        """With single attempts. It may spend what the tightest cap around the loop allows."""
        graph = self._graph
        around = next(n for n in graph.inside(self._node) if n.role is Role.REQUEST).caps
        uses = {cap.use for cap in around}
        return replace(
            within_caps(graph, around),
            root=root,
            nodes={
                name: replace(
                    node, retry=Backoff(), caps=tuple(c for c in node.caps if c.use not in uses)
                )
                for name, node in nodes.items()
            },
            contracts=graph.contracts | {"": Contract.of(list[Any]).spec},
            input="",
        )

    async def _run(
        self, graph: Graph, given: Payload, versions: Mapping[str, int], handle: Handler
    ) -> Payload | Failure:
        """One call at a time, in the order in which the core issues them."""
        worker, ledger = self._worker, self._worker.ledger
        code = Code(self._code.program, StoredGraph(graph), self._code.functions, own=True)
        start = (new_id(), code.stored, *given, worker.author(code))
        run = await ledger.write(lambda tx: ledger.journal.begin(tx, *start, versions={**versions}))
        assert run is not None
        worker.originals[run.id] = (self._source, self._past.run)
        try:
            while call := _next_call(run.state):
                await self._attempt(Attempt(worker, code, run.id, call), run.state, handle)
                if diverged := worker.diverged.pop(run.id, None):
                    message = diverged.failure.message.rpartition(" Start a worker ")[0]
                    return replace(diverged.failure, message=message)
        finally:
            del worker.originals[run.id]
            run.orchestrators.clear()  # which stops its agents
        if (output := run.state.output) is not None:
            return Payload.of(await ledger.read(lambda tx: payloads.raw(tx, output)))
        if run.state.error is None:
            raise _StopError("the call waits for a person or a signal")
        return run.state.error

    async def _attempt(self, attempt: Attempt, state: RunState, handle: Handler) -> None:
        ledger, run_id = self._worker.ledger, attempt.run_id
        attempt.other_records = self._records
        is_stand_in = attempt.call.task is Task.STAGE and attempt.call.node.function is None
        async with nullcontext() if is_stand_in else self._worker.limiter.admitted(attempt):
            await ledger.write(lambda tx: attempt.begin(tx, ledger.journal.open(tx, run_id)))
            ending = await handle(state, attempt)
            await ledger.write(
                lambda tx: attempt.finish(tx, ledger.journal.open(tx, run_id), ending)
            )


def _next_call(state: RunState) -> Call | None:
    return next((job.call for job in state.jobs.values() if job.call), None)


def _is_served(graph: Graph, callee: Block) -> bool:
    return role_of(graph, callee) in (Role.TOOL, Role.APPROVAL)


def _is_action(recorded: _Request) -> bool:
    """Not an approval, nor a tool's own request for one."""
    failure = recorded.outcome.failure if recorded.outcome else None
    return not recorded.is_approval and not asks_for_approval(failure)


def _text(data: object) -> str:
    """Unlike the data, it tells 1 from true."""
    return json.dumps(data, sort_keys=True)


def _sealed(attempt: Attempt, payload: Payload, versions: Mapping[str, int]) -> Ending:
    call = attempt.call
    sealed = events.Sealed(call.step, attempt.token, payload.digest, "", call.parents, {**versions})
    return Ending(sealed, payload)


def _failed(attempt: Attempt, failure: Failure, may_have_happened: bool) -> Ending:
    return Ending(
        events.AttemptFailed(attempt.call.step, attempt.token, failure, may_have_happened)
    )
