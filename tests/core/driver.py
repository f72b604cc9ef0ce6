"""A run with no ledger and no worker: the test says what happens, and the core what follows."""

from podwall.core import events
from podwall.core.admission import refusal
from podwall.core.commands import Note, Task
from podwall.core.decide import decide
from podwall.core.events import Entry
from podwall.core.state import RunState
from podwall.core.values import ErrorKind, Failure
from podwall.define.pipeline import program_of

RUN_STARTED = events.RunStarted("graph", "input", "Any", events.FORMAT, events.RULES)


def start_of(call, token):
    kind = events.CompensationStarted if call.task is Task.COMPENSATE else events.AttemptStarted
    return kind(call.step, token, call.attempt, call.id)


class Driver:
    def __init__(self, graph):
        self.state = RunState("run", graph)
        self.entries = []
        self.now = 0.0

    @classmethod
    def started(cls, pipeline):
        driver = cls(program_of(pipeline).outline)
        driver.append(RUN_STARTED)
        return driver

    def append(self, event):
        """Append an event and its notes, as a ledger does, and give the commands."""
        assert refusal(self.state, event) is None, (event, refusal(self.state, event))
        commands = self._enter(event)
        for command in commands:
            if isinstance(command, Note):
                assert self._enter(command.event) == []
        return commands

    def _enter(self, event):
        self.entries.append(Entry(len(self.entries), self.now, event))
        return decide(self.state, self.entries[-1])

    def calls(self):
        return {step: job.call.task for step, job in self.state.jobs.items() if job.call}

    def start(self, step):
        job = self.state.jobs[step]
        if job.token is None:
            self.append(start_of(job.call, job.call.id))
        return job.token

    def succeed(self, step):
        token = self.start(step)
        if self.state.jobs[step].task is Task.COMPENSATE:
            return self.append(events.Compensated(step, token))
        return self.append(events.Sealed(step, token, "d", "Any", version=self.state.version_count))

    def fail(self, step, **how):
        failure = Failure(step, ErrorKind.EXCEPTION, "It broke.")
        return self.append(events.AttemptFailed(step, self.start(step), failure, **how))
