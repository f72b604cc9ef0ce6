"""Workers, clocks and people who do whatever they may, in any order, to a random pipeline."""

import random
from dataclasses import replace
from functools import partial

from podwall.core import events
from podwall.core.admission import refusal
from podwall.core.commands import Call, Interrupt, Task
from podwall.core.decide import outstanding
from podwall.core.events import Finding
from podwall.core.graph import NodeKind, QueueSpec
from podwall.core.values import ErrorKind, Failure, Status
from tests.core.driver import RUN_STARTED, Driver, start_of
from tests.core.graphs import random_graph
from tests.core.guarantees import Guarantees

STORMY_MOVES = 400  # after these, nothing more goes wrong and the run must end
MOST_MOVES = 20_000


class Simulation(Driver):
    """It knows what to do only from the commands, as an engine does."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        queue = QueueSpec("q", 1, 1) if seed % 3 == 0 else None
        super().__init__(replace(random_graph(rng), queue=queue))
        self.is_admitted = queue is None  # as the ledger would know it
        self.trouble = rng.choice([0, 0.03, 0.1, 0.1, 0.25, 0.5])
        self.crashiness = rng.choice([1, 1, 1, 40])
        self.cancelling = rng.choice([0, 0, 0, 0.02, 0.2])
        self.offered = {}  # calls by id
        self.running = {}  # calls by token, which is the call's id
        self.stopping = set()
        self.taken_back = []
        self.ended = []
        self.snapshots = []
        self.guarantees = Guarantees(self.state)

    def run(self):
        self.append(replace(RUN_STARTED, queued=not self.is_admitted))
        for move in range(MOST_MOVES):
            if self.state.ended:
                self.guarantees.check_ending()
                assert refusal(self.state, events.CancelRequested())
                return self
            if move == STORMY_MOVES:
                self.trouble = self.cancelling = 0
            self.now += self.rng.random()
            self.meddle()
            if not self.state.ended:
                moves = list(self.moves())
                assert moves, f"nothing can move this {self.state.status} run"
                self.rng.choice(moves)()
        raise AssertionError("the run never ends")

    def append(self, event, call=None):
        self.guarantees.see_event(event, call)
        commands = super().append(event)
        self.is_admitted |= isinstance(event, events.Admitted)
        for command in commands:
            if isinstance(command, Call):
                assert self.is_admitted or command.task in (Task.COMPENSATE, Task.ACCEPT)
                self.offered[command.id] = command
            elif isinstance(command, Interrupt) and command.call in self.offered:
                self.taken_back.append(self.offered.pop(command.call))
            elif isinstance(command, Interrupt):
                self.guarantees.see_interrupt(self.running[command.call])
                self.stopping.add(command.call)
        if self.state.graph.queue and self.state.status in (Status.WAITING, Status.STUCK):
            self.is_admitted = False
        self.guarantees.see_commands(commands, self.offered | self.running)
        expected = outstanding(self.state)
        assert {c.id for c in expected if isinstance(c, Call)} == {*self.offered, *self.running}
        assert {c.call for c in expected if isinstance(c, Interrupt)} == self.stopping
        self.snapshots.append((len(self.entries), snapshot(self.state)))

    def offer(self, event):
        if refusal(self.state, event) is None:
            self.append(event)

    def unlucky(self, share=1.0):
        return self.rng.random() < self.trouble * share

    def moves(self):
        state = self.state
        yield from (partial(self.begin, call) for call in self.offered.values())
        yield from (partial(self.finish, call) for call in self.running.values())
        if state.next_timer():
            yield self.fire_timer
        yield from (partial(self.satisfy, step) for step in state.waits.values())
        needy = (step for step in state.blockers if step not in state.overrun)
        yield from (partial(self.operate, step) for step in needy)
        if state.status is Status.QUEUED:
            yield partial(self.append, events.Admitted())
        if state.stranded:
            yield partial(self.append, self.rng.choice([events.Adopted(), events.RetryRequested()]))

    def meddle(self):
        """What comes unasked for, or too late."""
        rng, state = self.rng, self.state
        if self.ended:
            call = rng.choice(self.ended)
            assert refusal(state, events.Sealed(call.step, call.id, "late", "Any"))
        for call in self.taken_back[-3:]:
            assert refusal(state, start_of(call, call.id)), "a call that was taken back starts"
        if self.unlucky(0.2):
            self.offer(events.Signalled(rng.choice(["go", "stop"]), rng.choice("ab")))
        if self.unlucky(0.1):
            self.offer(events.RetryRequested())
        if self.unlucky(0.02):
            self.offer(events.Stranded(Failure("any", ErrorKind.INCOMPATIBLE, "No code.")))
        if rng.random() < self.cancelling / 3:
            self.offer(events.CancelRequested())

    def begin(self, call):
        self.running[call.id] = self.offered.pop(call.id)
        self.append(start_of(call, call.id), call)

    def finish(self, call):
        has_effect = call.node.compensation or call.node.irreversible
        if has_effect and call.task in (Task.STAGE, Task.COMPENSATE) and self.unlucky(0.2):
            self.append(events.Overran(call.step, call.id))
            return
        ending = self.ending(call)
        del self.running[call.id]
        self.stopping.discard(call.id)
        self.ended.append(call)
        self.append(ending, call)

    def ending(self, call):
        rng, who = self.rng, (call.step, call.id)
        if (call.id in self.stopping and rng.random() < 0.6) or self.unlucky(0.15):
            return events.Interrupted(*who, called=rng.random() < 0.7)
        if self.trouble and rng.random() < min(0.75, self.trouble * self.crashiness / 5):
            return events.Crashed(*who)
        if self.unlucky(1 if call.task in (Task.STAGE, Task.COMPENSATE, Task.RECALL) else 0.4):
            undoing = call.task is Task.COMPENSATE
            return (events.CompensationFailed if undoing else events.AttemptFailed)(
                *who,
                Failure(call.node.stage, ErrorKind.EXCEPTION, "It broke."),
                called=rng.random() < 0.8,
                fatal=rng.random() < 0.3,
                retry_after=rng.choice([None, None, 0, 3]),
            )
        if call.task is Task.COMPENSATE:
            return events.Compensated(*who)
        if call.task is Task.COUNT:
            return events.Counted(*who, rng.randint(0, 3))
        if call.task is Task.CHOOSE and call.node.kind is NodeKind.REPEAT:
            return events.Chose(*who, rng.choice(["true", "true", "false"]))
        if call.task is Task.CHOOSE:
            return events.Chose(*who, rng.choice(call.node.blocks).label)
        return events.Sealed(*who, "d", "Any", version=self.state.version_count)

    def fire_timer(self):
        at, step = self.state.next_timer()
        self.now = max(self.now, at)
        self.append(events.TimerFired(step))

    def satisfy(self, step):
        if step.node.kind is NodeKind.ASK:
            self.append(events.Answered(step.id, "answer"))
        else:
            self.append(events.Signalled(step.node.text, self.rng.choice("ab")))

    def operate(self, step):
        requests = [events.RetryRequested()] * 2 + [
            events.Resolved(step, finding, "found" if finding is Finding.RESULT else None)
            for finding in Finding
        ]
        allowed = [request for request in requests if refusal(self.state, request) is None]
        assert allowed, f"no operator can help '{step}'"
        self.append(self.rng.choice(allowed))


def snapshot(state):
    """What a worker that takes a run over acts on."""
    waiting = dict(state.timers), list(state.waits), list(state.blockers)
    return outstanding(state), waiting, state.status, state.error, state.output
