"""`Sandbox`: a Runtime for tests, which takes faults, scripts and jumps in time."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial
from operator import itemgetter
from types import GenericAlias
from typing import Any, Self, TypeVar, TypeVarTuple

from podwall.base import text
from podwall.base.errors import ContractError, InputError, PodwallError
from podwall.core.graph import NodeKind
from podwall.core.state import RunState
from podwall.core.values import ErrorKind, Status
from podwall.define.choreography import Choreography
from podwall.define.context import Resource
from podwall.define.orchestrator import Orchestrator
from podwall.define.pipeline import AnyPipeline, Pipeline, pipeline
from podwall.define.policies import Duration, count, seconds
from podwall.define.positions import Claim, Position, Transcript, artifacts_in
from podwall.define.refs import Ref, pick
from podwall.define.stage import Stage
from podwall.ledger import history, inbox
from podwall.ledger.analysis import stable_id
from podwall.ledger.location import MEMORY
from podwall.ledger.runs import RunSummary
from podwall.runtime import Runtime
from podwall.testing.clock import SkippingClock
from podwall.testing.faults import Call, FaultyRegistry, Injection, orchestrator_fault_error
from podwall.work.calls.faults import Fault
from podwall.work.prices import GivenPrices
from podwall.work.programs import Overrides, name_of_key
from podwall.work.results import Run
from podwall.work.runs.starts import Start, new_id

R = TypeVar("R")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Variables = dict[ContextVar[Any], Any]


class Sandbox(Runtime):
    """A `Runtime` for tests: the real engine on a throwaway ledger, with faults and scripts.

    It sends no page, and waits for no backoff or rate. A run's stages see the context variables of
    the code that started it, so `agent.override(...)` around `run` holds inside them.

    Its methods take a stage as itself or by name. A test, a member or a checkpoint will do too, and
    one step, such as "check[2]" for an item of an `each` or an orchestrator's call. An agent's
    own tool goes by its name, and the requests of an agent loop by "LOOP.model". A name that no
    pipeline has raises `InputError` when the Sandbox closes.

    Args:
        resources: The value of each `Resource`. `provide` adds more.
        overrides: `{stage: function}`, to call in the stage's place. `override` adds more.
        serve: The choreographies that take published events, and pipelines, as for a `Runtime`.
        prices: Of models, as for a `Runtime`. A scripted model costs nothing.
    """

    _registry_type = FaultyRegistry
    _programs: FaultyRegistry

    def __init__(
        self,
        *,
        resources: Mapping[Resource[Any], object] | None = None,
        overrides: Overrides | None = None,
        serve: Iterable[AnyPipeline | Choreography] = (),
        prices: GivenPrices | None = None,
    ) -> None:
        self._clock, self._resources = SkippingClock(), dict(resources or {})
        self._replies: dict[str, list[object]] = {}
        self._unanswered: set[str] = (
            set()
        )  # `stable_id`s that get no reply, whatever the script says
        self._variables: dict[str, Variables] = {}  # by run
        self._publishers_variables: Variables = {}  # for the runs that events start
        super().__init__(
            MEMORY,
            engine="local",
            broker="local",
            notify={},
            resources=self._resources,
            overrides=overrides,
            serve=serve,
            clock=self._clock,
            drain=0,
            prices={"function:scripted": (0, 0), **(prices or {})},
        )

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._worker.ledger.journal.followers.append(self._clock.skip_backoffs)
        self._worker.ledger.journal.followers.append(self._programs.note_place)
        self._worker.context.variables_of = self._variables_of
        self._worker.context.replays_orchestrators = True
        return self

    async def __aexit__(self, *raised: object) -> None:
        await super().__aexit__()
        if not any(raised):
            self._programs.check_names()

    @property
    def calls(self) -> list[Call]:
        """Every attempt so far, in the order of their starts, also those that a fault failed."""
        return list(self._programs.calls)

    def provide(self, resource: Resource[T], value: T) -> T:
        """Have the stages get `value` for `resource`, and return `value`."""
        self._resources[resource] = value
        return value

    def override(self, stage: object, fake: Callable[..., Any]) -> None:
        """Call `fake` in the place of `stage`, in the runs that start from now on.

        The stage keeps its contracts and options. That includes its real compensation, unless
        `fake` is a stage with one of its own. An orchestrator's fake may call what that one uses.

        The fake of an agent's own tool gets the call's arguments by name, as plain data. That of
        "LOOP.model" gets a list of what the model has just been told, which is the prompt or the
        tools' results, and returns a reply as `script` takes it.
        """
        self._programs.override(name_of_key(stage), fake)

    def fail(
        self,
        stage: object,
        error: BaseException | None = None,
        *,
        times: int | None = None,
        after: bool = False,
        undoing: bool = False,
    ) -> None:
        """Make a stage raise.

        Args:
            stage: The stage or its name, or one step's id, such as "check[2]".
            error: An exception, and not its class. Default: a `ConnectionError`.
            times: How many attempts fail. Default: all of them.
            after: Call the function first, so that its effect lands and its result is lost. By
                default it is not called.
            undoing: Fail the stage's compensation instead.
        """
        if not isinstance(error, BaseException | None):
            raise InputError(f"fail takes an exception such as OSError('down'), not {error!r:.60}.")
        self._inject(stage, error or ConnectionError("an injected fault"), times, after, undoing)

    def time_out(
        self, stage: object, *, times: int | None = None, after: bool = False, undoing: bool = False
    ) -> None:
        """Make the attempts of `stage` end as timeouts, without taking the time.

        `times` is how many do, and by default all. With `after`, the function runs first, so its
        effect lands. With `undoing`, the stage's compensation times out instead.
        """
        late = Fault(ErrorKind.TIMEOUT, "It did not end within its timeout (injected).")
        self._inject(stage, late, times, after, undoing)

    def crash(
        self, stage: object, *, times: int | None = 1, after: bool = False, undoing: bool = False
    ) -> None:
        """Make an attempt of `stage` end as it does when its worker is killed.

        `times` is how many do: by default one, and with None all. With `after`, the function runs
        first, so its effect lands. With `undoing`, the stage's compensation crashes instead. The
        process lives on, and so does whatever the stage keeps in memory.
        """
        self._inject(stage, None, times, after, undoing)

    def script(self, member: object, *said: object) -> None:
        """Say what a pod's `member` says in each round, or an agent loop's model in each reply.

        Each run begins with the first item of `said`, and the last one repeats.

        For a member, an item is a `Position`, or a bare verdict. A bare verdict cites the case's
        first `Artifact`, so the case needs one.

        For a loop, it is text, a tool call such as `("refund", {"amount": 5})`, a list of calls and
        text, or else the agent's structured output. The real model is not used, and needs no key.
        """
        if not said:
            raise InputError(
                "script takes a verdict or a Position for at least one round, or for an agent loop "
                "at least one reply."
            )
        self._programs.override(name_of_key(member), _scripted_member(said), said)

    def reply(self, to: str, *values: object) -> None:
        """Script the answers of the owner `to`, or the values of the signal of that name.

        `values` are given in order, and the last one repeats. `run` and `wait` give them when the
        run waits, and `start` does not.
        """
        if not values:
            raise InputError("reply takes at least one value.")
        self._replies[to] = list(values)

    def skip(self, duration: Duration) -> None:
        """Move the clock on by `duration`, in seconds or a `timedelta`.

        `wait` then takes a run through the timeouts of its questions and signals that have passed.
        Cooldowns and cached results age too. A stage's own timeout does not: use `time_out`.
        """
        self._clock.skip_to(self._clock.now() + seconds(duration, "skip", zero=True))
        self._worker.ledger.loop.call_soon_threadsafe(self._worker.engine.wake, "")

    async def run(
        self,
        pipeline: Pipeline[R, T],
        value: T,
        *,
        id: str | None = None,
        labels: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> Run[R]:
        """Run `pipeline` on `value` until it ends, is stuck, or waits with no `reply` scripted.

        A failed run raises nothing. `id` is by default a new one, and the same id joins that run.
        `labels` are added to the run's own, and a higher `priority` goes first in its queue.
        """
        run = await super().run(pipeline, value, id=id, labels=labels, priority=priority)
        return await self._replied(run)

    def call(self, stage: Stage[R, *Ts] | Orchestrator[R, *Ts], *arguments: *Ts) -> R:
        """Run `stage` on `arguments` as a run of its own. Return its result, or raise its error.

        Unlike `stage.fn`, this has `context()`, resources, contracts, retries and fallbacks. It
        blocks, so for a Sandbox in `async with` use `acall`. It takes an orchestrator or an agent
        loop too, whose failure raises a `PodwallError` that names the stage.
        """
        __tracebackhide__ = True
        return self._blocking(self.acall(stage, *arguments), "acall")

    async def acall(self, stage: Stage[R, *Ts] | Orchestrator[R, *Ts], *arguments: *Ts) -> R:
        """Run `stage` on `arguments`, and return its result or raise its error: `call`, awaited."""
        __tracebackhide__ = True
        run_id, raised = new_id(), self._programs.raised
        raised[run_id] = None
        run = await self.run(_one_stage_pipeline(stage, len(arguments)), arguments, id=run_id)
        error = raised.pop(run_id)
        if run.status is Status.COMPLETED:
            return run.output  # type: ignore[return-value]
        if run.error is None:
            raise PodwallError(f"'{stage.name}' waits for an answer. Give one with reply.")
        if run.error.kind is ErrorKind.CONTRACT:
            raise ContractError(run.error.message)
        if isinstance(stage, Orchestrator):  # `error` may be one that it caught
            who = f"{stage._kind.capitalize()} '{stage.name}'"
            raise PodwallError(f"{who} failed at '{run.error.stage}': {run.error.message}")
        if error is not None and run.error.kind is not ErrorKind.TIMEOUT:
            raise PodwallError(error.message) if isinstance(error, Fault) else error
        raise PodwallError(f"Stage '{stage.name}' failed: {run.error.message}")

    async def publish(
        self,
        event: object,
        *,
        id: str | None = None,
        correlation: str | None = None,
        contract: Any = None,
    ) -> str:
        """Publish `event` and return its id, as `Runtime.publish` does. `idle` awaits its effects.

        `id` is by default a new one. `correlation` is one to join, and `contract` the event's type
        if it is no instance of that. Subscribers see the context variables of the latest call.
        """
        self._publishers_variables = dict(copy_context())
        return await super().publish(event, id=id, correlation=correlation, contract=contract)

    async def wait(self, id: str, *, ended: bool = False) -> Run[Any]:
        """Return the run with this `id` once it ends, is stuck, or waits with no `reply` scripted.

        With `ended` it waits for the end alone, and so for ever if nobody answers the run.
        """
        run = await self._replied(await super().wait(id))
        return await super().wait(id, ended=True) if ended else run

    def wait_sync(self, id: str) -> Run[Any]:
        """`wait` for the run with this `id`, in a Sandbox that was opened by a plain `with`."""
        return self._blocking(self.wait(id))

    def _blocking(self, work: Coroutine[Any, Any, T], instead: str = "wait") -> T:
        ledger = self._worker.ledger
        if ledger.is_on_loop():
            work.close()
            raise PodwallError(
                f"This would block the Sandbox's own loop. Use `await {instead}(...)`."
            )
        return asyncio.run_coroutine_threadsafe(work, ledger.loop).result()

    def _start_of(
        self,
        pipeline: object,
        value: object,
        run_id: str | None,
        labels: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> Start:
        start = super()._start_of(pipeline, value, run_id, labels, priority)
        self._add_variables(start.run_id)
        return start

    async def _woken(self, summary: RunSummary) -> Run[Any]:
        self._add_variables(summary.id)
        return await super()._woken(summary)

    def _add_variables(self, run_id: str) -> None:
        """Add the caller's context variables to those that the run already has."""
        self._variables[run_id] = self._variables.get(run_id, {}) | dict(copy_context())

    def _variables_of(self, run_id: str) -> Variables:
        return self._variables.get(run_id, self._publishers_variables)

    def _inject(
        self,
        stage: object,
        error: BaseException | None,
        times: int | None,
        after: bool,
        undoing: bool,
    ) -> None:
        if isinstance(stage, Orchestrator):
            raise orchestrator_fault_error(stage.name, is_loop=bool(stage._function.role))
        most = None if times is None else count(times, "times=")
        self._programs.injections.append(Injection(name_of_key(stage), error, most, after, undoing))

    async def _state(self, run_id: str) -> RunState:
        return (await self._read(partial(history.load, run_id=run_id))).state

    async def _replied(self, run: Run[R]) -> Run[R]:
        while run.status is Status.WAITING and self._replies and await self._reply_once(run.id):
            run = await super().wait(run.id)
        return run

    async def _reply_once(self, run_id: str) -> bool:
        state = await self._state(run_id)
        for step in state.waits.values():
            is_question = step.node.kind is NodeKind.ASK
            to = (step.node.owner or state.graph.owner) if is_question else step.node.text or ""
            if to in self._replies and stable_id(step) not in self._unanswered:
                values = self._replies[to]
                value = values.pop(0) if values[1:] else values[0]
                if is_question:
                    await self.answer(inbox.id_of(run_id, "question", step.id), value, by="script")
                else:
                    await self.signal(run_id, to, value, by="script")
                return True
        return False


def _scripted_member(said: Sequence[object]) -> Callable[[Any, Transcript[Any]], Any]:
    """A member that follows a script. A bare verdict gets a claim and dissent, to pass the wall."""

    def member(case: Any, talk: Transcript[Any]) -> Any:
        now = said[min(talk.round, len(said)) - 1]
        if isinstance(now, Position):
            return now
        cited = [artifact.id for artifact in artifacts_in(case)][:1]
        claim = Claim(statement="As scripted", evidence=cited)
        return Position(verdict=now, claims=[claim], dissent="The script may be wrong.")

    return member


def _one_stage_pipeline(stage: Any, arguments: int) -> Pipeline[Any, Any]:
    """A pipeline for `Sandbox.call`. Its input is a tuple of the stage's arguments."""
    if not isinstance(stage, Stage | Orchestrator):
        raise InputError(f"call takes a stage or an orchestrator, not {stage!r:.60}.")
    inputs = stage._function.inputs
    if not sum(each.required for each in inputs) <= arguments <= len(inputs):
        names = ", ".join(each.name for each in inputs) or "nothing"
        given = text.count(arguments, "argument")
        raise InputError(f"Stage '{stage.name}' takes {names}, and call was given {given}.")

    def single(given: Any) -> Any:
        return stage(*(pick(given, itemgetter(index)) for index in range(arguments)))

    kinds = GenericAlias(tuple, tuple(each.contract.annotation for each in inputs[:arguments]))
    single.__annotations__ = {"given": Ref[kinds]}  # type: ignore[valid-type]
    program = pipeline(name="call")(single)._program
    # A call is no part of a conversation, so a loop has nothing to remember.
    nodes = {name: replace(node, remember=0) for name, node in program.outline.nodes.items()}
    return Pipeline(replace(program, outline=replace(program.outline, nodes=nodes)))
