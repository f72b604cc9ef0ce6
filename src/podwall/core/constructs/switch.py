"""`branch` and `switch`: a test chooses one block, whose result is the construct's."""

from podwall.core import events, frames, jobs
from podwall.core.commands import Task
from podwall.core.state import Construct, Frame, Job
from podwall.core.values import Value


class Switch(Construct):
    has_chosen = False

    def begin(self) -> None:
        jobs.issue(self.state, Job(self.step, Task.CHOOSE, self.step.inputs))

    def reported(self, job: Job, event: events.Report) -> None:
        assert isinstance(event, events.Chose)
        self.has_chosen = True
        block = self.step.node.block(event.arm)
        frames.open_frame(self.state, frames.inner_frame(self.step, block), None)

    def frame_closed(self, frame: Frame, value: Value) -> None:
        frames.deliver(self.state, self.step, value)

    def may_open_more(self) -> bool:
        return not self.has_chosen

    def dry_reports(self, job: Job, token: str, arm: str | None) -> list[events.Report]:
        return [events.Chose(self.step.id, token, arm or self.step.node.blocks[0].label)]
