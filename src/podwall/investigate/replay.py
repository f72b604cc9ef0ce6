"""Today's code on the stored inputs of past runs, as JSON data. The ledger is only read."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from podwall.base.errors import ContractError, InputError, NotFoundError
from podwall.core import events
from podwall.core.commands import Task
from podwall.core.constructs import construct_of
from podwall.core.events import RecordRead, RecordWritten
from podwall.core.graph import OTHERWISE, NodeKind, Role
from podwall.core.state import Step
from podwall.define.context import Resource
from podwall.define.program import Program
from podwall.investigate.debates import replay_checkpoint
from podwall.investigate.diff import changes
from podwall.investigate.effects import effects_handed_on, has_effect
from podwall.investigate.replay_call import PastAttempt, RecordKey, replay_call, scratch_worker
from podwall.investigate.replay_loop import LoopReplay
from podwall.investigate.replay_orchestrator import replay_orchestrator
from podwall.investigate.views import View
from podwall.ledger import codec, graphs, history, payloads
from podwall.ledger.analysis import (
    AttemptRecord,
    RunAnalysis,
    is_named,
    listing,
    loop_around,
    subcalls_around,
)
from podwall.ledger.database import Database
from podwall.work.calls.attempt import Ending
from podwall.work.prices import GivenPrices, Prices
from podwall.work.programs import Code, Overrides, ProgramRegistry
from podwall.work.worker_context import WorkerContext

_CONCURRENT_RUNS = 8  # runs


async def replay(
    source: Database,
    programs: Sequence[Program],
    run_ids: Sequence[str],
    stage: str | None = None,
    after_each: Callable[[str], None] = lambda run_id: None,
    *,
    resources: Mapping[Resource[Any], object] | None = None,
    overrides: Overrides | None = None,
    prices: GivenPrices | None = None,
) -> View:
    """Each step has a `verdict`: `same`, `changed`, or `skipped` with the `reason`.

    `before` and `after` hold a `result`, an `error`, or a pod's `accepted` and `reason`. `flipped`
    marks a pod that would now be accepted instead of rejected, or the other way round, and an agent
    loop that would now act differently. `LoopReplay.run` explains a loop's `calls` and `after`.
    """
    registry = ProgramRegistry(overrides)
    for program in programs:
        functions = registry.add(program).functions
        functions |= {name: replace(one, breaker=None) for name, one in functions.items()}
    found: dict[str, list[View]] = {run_id: [] for run_id in run_ids}
    pending = iter(found)

    async def take_runs(worker: WorkerContext) -> None:
        for run_id in pending:
            found[run_id] = await _Replay(source, worker, run_id).steps(stage)
            after_each(run_id)

    async with scratch_worker(registry, resources or {}, Prices(prices)) as worker:
        tasks = [asyncio.create_task(take_runs(worker)) for _ in range(_CONCURRENT_RUNS)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    steps = [step for each in found.values() for step in each]
    return {"runs": len(found), "stages": _totals(steps), "steps": steps}


def _totals(steps: list[View]) -> list[View]:
    counts: dict[tuple[str, str], Counter[str]] = {}
    for step in steps:
        count = counts.setdefault((step["stage"], step["kind"]), Counter())
        count.update([step["verdict"], *["flipped"] * step["flipped"]])
    words = ("same", "changed", "flipped", "skipped")
    return [
        {"stage": stage, "kind": kind, **{word: count[word] for word in words}}
        for (stage, kind), count in counts.items()
    ]


class _Replay:
    def __init__(self, source: Database, worker: WorkerContext, run_id: str) -> None:
        self._source, self._worker = source, worker
        with source.read() as tx:
            self._analysis = RunAnalysis(history.load(tx, run_id))
            run = self._analysis.history.summary
            code = worker.programs.bind(graphs.get(tx, run.graph))
        if code is None:
            raise InputError(
                f"Run '{run_id}' is of '{run.pipeline}', which this app does not have."
            )
        self._code: Code = code
        self._handed_on = effects_handed_on(self._analysis)
        self._records: dict[str, dict[RecordKey, int]] = {}
        for _, _, event, *_ in self._analysis.history.entries:
            if isinstance(event, RecordRead):
                seen = self._records.setdefault(event.step, {})
                before = event.version - isinstance(event, RecordWritten)
                seen.setdefault((event.name, event.key), before)

    async def steps(self, name: str | None) -> list[View]:
        analysis, found = self._analysis, []
        if name is not None:
            self._check_name(name)
        for step in map(analysis.state.steps.__getitem__, analysis.attempts):
            if _is_wanted(step, name):
                for attempt in self._attempts(step):
                    found.append(
                        await self._replay_attempt(step, attempt, is_named=name is not None)
                    )
        return found

    def _check_name(self, name: str) -> None:
        graphs = (self._analysis.history.graph, self._code.program.graph)
        nodes = [node for graph in graphs for node in graph.nodes.values() if node.function]
        nodes += (step.node for step in self._analysis.state.steps.values() if step.node.role)
        if not any(name.partition("[")[0] in (n.id, n.stage, n.function) for n in nodes):
            known = listing([node.function or "" for node in nodes])
            raise NotFoundError(f"'{graphs[0].name}' has no stage {name!r:.80}. It has {known}.")

    def _attempts(self, step: Step) -> list[AttemptRecord]:
        """A stage's last attempt that came to an end of its own, or each choice of a test."""
        ended = events.Sealed | events.Chose | events.AttemptFailed
        tries = [
            one
            for one in self._analysis.attempts[step.id]
            if one.task in (Task.STAGE, Task.CHOOSE, Task.ORCHESTRATE)
            and isinstance(one.ending, ended)
        ]
        return tries if construct_of(step.node).tests_each_frame else tries[-1:]

    async def _replay_attempt(self, step: Step, attempt: AttemptRecord, *, is_named: bool) -> View:
        node = step.node
        kind = "pod" if node.pod else "test" if node.blocks else "stage"
        kind = node.kind.value if attempt.task is Task.ORCHESTRATE else kind
        today = self._code.functions.get(node.function or "")
        kind = Role.AGENT.value if today and today.role is Role.AGENT else kind
        view: View = {
            "run": self._analysis.id,
            "step": step.id,
            "stage": node.stage if node.role else node.function,
            "kind": kind,
        }
        view |= {"verdict": "skipped", "reason": None, "flipped": False}
        view |= {"before": None, "after": None, "changes": [], "calls": []}
        if reason := self._reason_to_skip(step, is_named=is_named):
            return view | {"reason": reason}
        if node.pod:
            return view | await asyncio.to_thread(self._checkpoint, step)
        if kind == Role.AGENT:
            view |= await self._loop(step, attempt, is_named=is_named)
        after = view["after"] or await self._today(step, attempt)
        before = self._stored(step, attempt)
        if "result" in before and "result" in after:
            view["changes"] = changes(before["result"], after["result"])
            same = not view["changes"]
        else:
            same = before == after
        verdict = "same" if same and not view["flipped"] else "changed"
        return view | {"verdict": verdict, "before": before, "after": after}

    async def _loop(self, step: Step, last: AttemptRecord, *, is_named: bool) -> View:
        first = self._analysis.attempts[step.id][0]  # records are read as they were at its start
        past = PastAttempt(self._analysis.id, step, replace(last, start=first.start), {})
        where = (self._source, self._worker, self._code, past)
        handed_on = self._handed_on.get(step)
        return await LoopReplay(*where, is_named=is_named, handed_on=handed_on).run()

    async def _today(self, step: Step, attempt: AttemptRecord) -> View:
        if attempt.task is Task.ORCHESTRATE:
            with self._source.read() as tx:
                return replay_orchestrator(tx, self._code, self._analysis.id, step, attempt)
        past = PastAttempt(self._analysis.id, step, attempt, self._records.get(step.id, {}))
        return _outcome(await replay_call(self._source, self._worker, self._code, past))

    def _reason_to_skip(self, step: Step, *, is_named: bool) -> str | None:
        node, today = step.node, self._code.program.graph.nodes.values()
        if node.role not in (None, Role.AGENT) and (loop := loop_around(step)):
            return f"it runs only inside the agent of {loop.step.node.stage}"
        if any(has_effect(one) for one in (node, *today) if one.function == node.function):
            return "it is compensable or irreversible"
        if (function := self._code.functions.get(node.function or "")) is None:
            return "today's code does not have it"
        least = sum(wanted.required for wanted in function.inputs)
        is_test = node.blocks and node.kind is not NodeKind.ORCHESTRATOR
        if not is_test and not least <= len(step.inputs) <= len(function.inputs):
            return "today's code takes other inputs"
        if node.role and not function.role:
            return "today's code does not have it as an agent loop"
        if not (is_named or node.pod) and function.has_tools():
            return "its tools may have effects; --stage calls it"
        if node.kind is NodeKind.ORCHESTRATOR or function.role:  # whose calls are held back
            return None
        if not (is_named or node.pod) and (producer := self._handed_on.get(step)):
            takes = "may take" if subcalls_around(step) or subcalls_around(producer) else "takes"
            stage = producer.node.stage
            return f"it {takes} the result of {stage}, and may act on it; --stage calls it"
        return None

    def _checkpoint(self, step: Step) -> View:
        analysis = self._analysis
        debate = analysis.state.debates.get(step.id)
        if debate is None or debate.decision is None or debate.decision.digest is None:
            return {"reason": "it did not reach its checkpoint"}
        program = replace(self._code.program, functions=self._code.functions)
        try:
            with self._source.read() as tx:
                rejection = replay_checkpoint(tx, analysis.history, step.id, program)
        except (ContractError, NotFoundError) as error:
            return {"reason": f"today's code cannot read its proposal: {error}"}
        was, now = debate.decision.reason, rejection and rejection.reason
        return {
            "verdict": "same" if was == now else "changed",
            "flipped": (was is None) != (now is None),
            "before": {"accepted": was is None, "reason": was, "detail": debate.decision.detail},
            "after": {"accepted": now is None, "reason": now, "detail": rejection and rejection[1]},
        }

    def _stored(self, step: Step, attempt: AttemptRecord) -> View:
        ending = attempt.ending
        assert isinstance(ending, events.Report)
        if not isinstance(ending, events.Sealed):
            return _outcome(Ending(ending))
        with self._source.read() as tx:
            raw = payloads.raw(tx, ending.digest)
        contract = self._code.contract(step.node)
        if ending.versions != contract.versions:  # a new version's shape alone is no change
            with suppress(ContractError):
                raw = contract.seal(contract.read(raw, ending.versions), require=False).raw
        return {"result": json.loads(raw)}


def _is_wanted(step: Step, name: str | None) -> bool:
    """A stage that a model chose to call is called again only if it is named."""
    if name is not None:
        return is_named(step, name) or name == step.node.function
    calls_nothing = step.node.pod or step.node.kind is NodeKind.ORCHESTRATOR
    return bool(calls_nothing or loop_around(step) is None)


def _outcome(ending: Ending) -> View:
    match ending.event:
        case events.AttemptFailed(failure=failure):
            return {"error": codec.plain(failure)}
        case events.Chose(arm=arm):
            return {"result": arm if arm == OTHERWISE else json.loads(arm)}
    assert ending.payload is not None
    return {"result": json.loads(ending.payload.raw)}
