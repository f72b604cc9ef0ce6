"""`recover`: a block in a saga of its own, and another that takes its failure once it is undone."""

from podwall.core import events, frames, jobs
from podwall.core.commands import Task
from podwall.core.graph import OTHERWISE
from podwall.core.state import Construct, Frame, Job, Saga
from podwall.core.values import Value


class Recover(Construct):
    def begin(self) -> None:
        step = self.step
        frame = frames.inner_frame(step, step.node.blocks[0])
        frame.saga = Saga(step.frame.saga, opener=step)
        frames.open_frame(self.state, frame, None)

    def saga_undone(self, saga: Saga) -> None:
        # The failure becomes a sealed value first, since a block's argument must be one.
        self.step.failure = saga.failure
        jobs.issue(self.state, Job(self.step, Task.DESCRIBE, (), failure=saga.failure))

    def reported(self, job: Job, event: events.Report) -> None:
        assert isinstance(event, events.Sealed)
        frame = frames.inner_frame(self.step, self.step.node.block(OTHERWISE))
        frames.open_frame(self.state, frame, self.step.value_of(event))

    def frame_closed(self, frame: Frame, value: Value) -> None:
        frames.deliver(self.state, self.step, value)
