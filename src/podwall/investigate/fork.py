"""A new run that reuses part of an old one, and what it would mean for the old one's effects."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from podwall.base.errors import ConflictError, InputError
from podwall.core import events
from podwall.core.graph import Role
from podwall.core.labels import labels_of
from podwall.core.state import RunState, Step
from podwall.core.values import ENDED, Value
from podwall.define.program import Program
from podwall.investigate.effects import GONE, Effect, effects_of, has_effect, producers_of
from podwall.investigate.reuse import NOTHING, Reuse
from podwall.investigate.views import View
from podwall.ledger import history, payloads, runs, workers
from podwall.ledger.analysis import SET, RunAnalysis, is_named, subcalls_around, tool_of
from podwall.ledger.history import History
from podwall.ledger.journal import Author, Journal
from podwall.ledger.loops import asks_for_approval
from podwall.ledger.origins import FORKED_FROM, forks_of
from podwall.ledger.sql import Tx
from podwall.runtime import Runtime
from podwall.work.programs import Code, ProgramRegistry
from podwall.work.runs.starts import check_id

_RISKS = ("repeated", "may_repeat", "reused_undone", "reused_open", "raced")


@dataclass(frozen=True)
class Fork:
    original: str
    program: Program
    names: Sequence[str]  # the stages that run again, with all that follows them
    change: object = NOTHING  # the result of the one named stage, or some of its fields
    id: str | None = None

    def plan(self, tx: Tx) -> View:
        """What the fork would do, without writing anything.

        Each of `effects` has one of these as its `fate`. The first five are `risky`.

        repeated        it stands, or may, and the fork would call its stage under a new key
        may_repeat      the same for an agent's own tool that declares no effect, and may have one
        reused_undone   the fork would build on its result, though it has been undone
        reused_open     the same, though its run has not ended and may yet undo it
        raced           the original has not ended, and may yet make it too
        reused          it stands, and stays its own run's: the fork never undoes it
        made_anew       it was undone, and the fork calls its stage again

        Two lists name what the ledger cannot see into. An effect's `handed_to` has the stages that
        took its result, and `tools` has the agents with tools that may run again.
        """
        return self._plan(tx, ProgramRegistry().add(self.program))[0]

    async def start(self, runtime: Runtime, by: str, *, despite_risks: bool = False) -> View:
        """Start the fork, or join it if it exists. Returns the plan, with `started`."""
        worker, code = runtime._worker, runtime._programs.add(self.program)
        author = Author(by, self.program.revision)

        def write(tx: Tx) -> View:
            tx.lock(f"forks:{code.graph.name}")
            tx.lock(f"run:{self.original}")  # so that it is not removed while it is copied
            plan, reuse = self._plan(tx, code)
            if runs.find(tx, plan["id"]):
                self._check_same(tx, plan["id"], reuse)
            elif plan["risky"] and not despite_risks:
                return plan | {"started": False}
            else:
                self._write(tx, worker.ledger.journal, code, plan["id"], reuse, author)
            if runs.get(tx, plan["id"]).status not in ENDED:
                workers.join(tx, plan["id"], worker.context.name)
            return plan | {"started": True}

        # Not `ledger.write`: an app's Runtime may live on another loop than its caller.
        plan = await asyncio.to_thread(worker.ledger.write_blocking, write)
        worker.ledger.loop.call_soon_threadsafe(worker.engine.wake, plan["id"])
        return plan

    @property
    def _links(self) -> dict[str, str]:
        return {FORKED_FROM: self.original, "at_stage": ", ".join(self.names)}

    def _plan(self, tx: Tx, code: Code) -> tuple[View, Reuse]:
        analysis = RunAnalysis(history.load(tx, self.original))
        if (pipeline := analysis.history.summary.pipeline) != code.graph.name:
            raise InputError(
                f"Run '{analysis.id}' is of the pipeline '{pipeline}', not '{code.graph.name}'."
            )
        if "correlation" in analysis.links:
            raise InputError(
                f"Run '{analysis.id}' is part of a choreography, where a fork would publish "
                "nothing. To deliver its event again, see: podwall dead-letters"
            )
        reuse = Reuse(tx, analysis, code, self.names, self.change)
        if reuse.dry.state.ended and reuse.given is None:
            raise InputError(self._why_nothing_would_run(analysis))
        new_id = self._free_id(tx) if self.id is None else check_id(self.id)
        reuse.check_orchestrators(new_id)
        effects = [*_fates(tx, analysis, reuse.dry.state)]
        effects += _own_tools(analysis, reuse.dry.state, self.names)
        listed = {(one["run"], one["step"]) for one in effects}
        for other in _family(tx, analysis.history):
            if other not in (analysis.id, new_id):
                relative = RunAnalysis(history.load(tx, other))
                theirs = [*_of_relative(relative, reuse.dry.state)]
                theirs += _own_tools(relative, reuse.dry.state, self.names)
                effects += (one for one in theirs if (other, one["step"]) not in listed)
        copies = [e for e in reuse.dry.appended if isinstance(e, events.Sealed) and e.origin]
        plan = {
            "id": new_id,
            "forked_from": analysis.id,
            "reused": [{"step": e.step, "version": e.origin and e.origin[1]} for e in copies],
            "effects": effects,
            "tools": _agents_with_tools(analysis, code, reuse.dry.state),
            "risky": any(effect["risky"] for effect in effects),
        }
        return plan, reuse

    def _why_nothing_would_run(self, analysis: RunAnalysis) -> str:
        for step in analysis.state.steps.values():
            if any(is_named(step, name) for name in self.names) and (
                callers := subcalls_around(step)
            ):
                caller = callers[0][1].step.id
                return (
                    f"In run '{analysis.id}', '{caller}' went on without {step.id}, so a fork "
                    f"would run nothing. Fork from a call whose result it used, or from '{caller}'."
                )
        return (
            f"Run '{analysis.id}' took a way that does not pass {', '.join(self.names)}, so a "
            "fork would run nothing. Fork from the test that chose the way."
        )

    def _free_id(self, tx: Tx) -> str:
        ids = (check_id(f"{self.original}-fork-{number}") for number in itertools.count(1))
        return next(one for one in ids if not (runs.find(tx, one) or runs.was_pruned(tx, one)))

    def _write(
        self, tx: Tx, journal: Journal, code: Code, run_id: str, reuse: Reuse, by: Author
    ) -> None:
        inherited = runs.get(tx, self.original).labels
        given = {name: text for name, text in inherited.items() if name not in code.graph.labels}
        labels = labels_of(code.graph, reuse.input.raw, given)
        run = journal.begin(
            tx, run_id, code.stored, *reuse.input, by, links=self._links, labels=labels
        )
        if run is None:
            raise ConflictError(f"Run '{run_id}' exists. Use another id.")
        if reuse.given:
            payloads.put(tx, reuse.given.digest, reuse.given.raw)
        for event in reuse.dry.appended:
            run.append(tx, event, by)
        if code.graph.is_gated and not run.state.ended:
            run.append(tx, events.Queued(), by)

    def _check_same(self, tx: Tx, run_id: str, reuse: Reuse) -> None:
        there = history.load(tx, run_id)
        was_set = [one.digest for one in there.versions if one.fallback == SET]
        sealed = (event for event in reuse.dry.appended if isinstance(event, events.Sealed))
        is_set = [one.digest for one in sealed if one.fallback == SET]
        same = (there.state.links, there.state.input.digest, was_set)
        if same != (self._links, reuse.input.digest, is_set):
            raise ConflictError(f"Run '{run_id}' exists, and is not this fork. Use another id.")


def _fates(tx: Tx, analysis: RunAnalysis, fork: RunState) -> Iterator[View]:
    ahead, consumers = _ahead(fork), _consumers(analysis)
    for step, own in effects_of(analysis).items():
        owner, effect = _original_effect(tx, analysis, step, own)
        there = fork.steps.get(step.id)
        if _may_call(fork, ahead, step):
            yield _fate(step, owner, effect, "made_anew" if effect in GONE else "repeated")
        elif there and _has_result_of(there, step) and not _is_caught(there):
            fate = _fate(step, owner, effect, _reuse_of(tx, step, owner, effect))
            yield fate | {"handed_to": consumers.get(step, [])}
    yield from _races(analysis, ahead)


def _own_tools(analysis: RunAnalysis, fork: RunState, names: Sequence[str]) -> Iterator[View]:
    """To name such a tool in `--from` is to ask for it to be called again."""
    ahead = _ahead(fork)
    for step in analysis.state.steps.values():
        if step.node.role is not Role.TOOL or has_effect(step.node) or not step.called:
            continue
        is_asked_for = any(is_named(step, name) for name in names)
        if _may_call(fork, ahead, step) and not (is_asked_for or asks_for_approval(step.failure)):
            effect = Effect.LANDED if step.result else Effect.IN_DOUBT
            yield _fate(step, analysis.id, effect, "may_repeat")


def _agents_with_tools(analysis: RunAnalysis, code: Code, fork: RunState) -> list[str]:
    """The steps that the original has called, and that the fork may call again."""
    ahead = _ahead(fork)
    return [
        step.id
        for step in analysis.state.steps.values()
        if (step.called or step.reused) and _may_call(fork, ahead, step)
        if (function := code.functions.get(step.node.function or "")) and function.has_tools()
    ]


def _reuse_of(tx: Tx, step: Step, owner: str, effect: Effect) -> str:
    if effect in GONE:
        return "reused_undone"
    run = runs.find(tx, owner)
    is_undoable = step.node.compensation and effect is not Effect.KEPT
    return "reused_open" if is_undoable and run and run.status not in ENDED else "reused"


def _consumers(analysis: RunAnalysis) -> dict[Step, list[str]]:
    """By step, the stages that were called with its result."""
    found: dict[Step, list[str]] = {}
    for step in analysis.state.steps.values():
        if step.called and not step.node.pod and step.node.role in (None, Role.TOOL):
            given = [*step.inputs, *map(Value, _waited_for(step))]
            for producer in set(producers_of(analysis, given)):
                found.setdefault(producer, []).append(step.id)
    return found


def _waited_for(step: Step) -> tuple[int, ...]:
    """The versions that stand in for an orchestrator's arguments among the step's inputs."""
    own = {value.version for value in step.inputs}
    return tuple(version for version in step.parents(step.inputs) if version not in own)


def _family(tx: Tx, run: History) -> list[str]:
    """The first run of a line of forks and all its descendants, which act on the same things."""
    while earlier := run.state.links.get(FORKED_FROM):
        if runs.find(tx, earlier) is None:  # pruned
            return forks_of(tx, earlier)
        run = history.load(tx, earlier)
    return [run.summary.id, *forks_of(tx, run.summary.id)]


def _of_relative(analysis: RunAnalysis, fork: RunState) -> Iterator[View]:
    ahead = _ahead(fork)
    for step, effect in effects_of(analysis).items():
        if effect not in (*GONE, Effect.REUSED) and _may_call(fork, ahead, step):
            yield _fate(step, analysis.id, effect, "repeated")
    yield from _races(analysis, ahead)


def _races(analysis: RunAnalysis, ahead: set[str]) -> Iterator[View]:
    """The effects that both this unfinished run and the fork may still make."""
    state = analysis.state
    # A run that has failed after an irreversible stage can still be sent forward.
    if not state.ended and (not state.saga.halted or state.saga.landed):
        begun = {step.id for step in effects_of(analysis)}
        for name in sorted((ahead & _ahead(state)) - begun):
            if has_effect(state.graph.nodes[name]):
                yield _fate(name, analysis.id, None, "raced")


def _may_call(fork: RunState, ahead: set[str], step: Step) -> bool:
    there = fork.steps.get(step.id)
    return step.node.id in ahead if there is None else _is_unfinished(there)


def _ahead(state: RunState) -> set[str]:
    """The nodes that may yet be called: unfinished steps, their fallbacks, and unopened blocks."""
    found: set[str] = set()
    for step in filter(_is_unfinished, state.steps.values()):
        found |= {step.node.id, *step.node.fallbacks}
        if step.construct is None or step.construct.may_open_more():
            found |= {one.id for one in state.graph.inside(step.node)}
    return found


def _has_result_of(new: Step, old: Step) -> bool:
    return bool(new.result and old.result and new.result.digest == old.result.digest)


def _is_unfinished(step: Step) -> bool:
    return step.promise.value is None and not _is_caught(step)


def _is_caught(step: Step) -> bool:
    return step.frame.saga.caught() is not None


def _original_effect(
    tx: Tx, analysis: RunAnalysis, step: Step, effect: Effect
) -> tuple[str, Effect]:
    """Follow a reused effect back through the forks, to the run that made it and its state."""
    while effect is Effect.REUSED:
        earlier = analysis.links.get(FORKED_FROM, "")
        if runs.find(tx, earlier) is None:  # it was pruned, so assume that the effect stands
            return earlier, Effect.LANDED
        analysis = RunAnalysis(history.load(tx, earlier))
        found = {one.id: state for one, state in effects_of(analysis).items()}
        effect = found.get(step.id, Effect.NOT_DONE)
    return analysis.id, effect


def _fate(step: Step | str, run: str, effect: Effect | None, fate: str) -> View:
    """A step that has not begun is given by its node's id."""
    name, tool = (step, None) if isinstance(step, str) else (step.id, tool_of(step))
    about: View = {"step": name, "tool": tool, "run": run}
    about |= {"state": effect and effect.value, "handed_to": []}
    return about | {"fate": fate, "risky": fate in _RISKS}
