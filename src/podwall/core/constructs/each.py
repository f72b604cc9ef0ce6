"""`each`: one frame for every item of a list, `bound` at a time, and their results as one list."""

from podwall.core import events, frames, jobs
from podwall.core.commands import Task
from podwall.core.graph import Node
from podwall.core.state import Construct, Frame, Job, RunState, Step
from podwall.core.values import Value


class Each(Construct):
    is_loop = True
    maps_list = True

    def __init__(self, state: RunState, step: Step) -> None:
        super().__init__(state, step)
        self._results: list[Value | None] = []
        self._opened = self._closed = 0

    @staticmethod
    def describe(node: Node) -> str:
        return f"{node.bound} at a time"

    @staticmethod
    def last_dry_index(node: Node, block: int) -> int:
        return Construct.DRY_ITEMS - 1

    def begin(self) -> None:
        jobs.issue(self.state, Job(self.step, Task.COUNT, self.step.inputs))

    def reported(self, job: Job, event: events.Report) -> None:
        if isinstance(event, events.Counted):
            self._results = [None] * event.items
            for _ in range(min(event.items, self.step.node.bound)):
                self._open_item()
            self._gather_if_done()
        else:
            assert isinstance(event, events.Sealed)
            frames.deliver(self.state, self.step, self.step.value_of(event))

    def frame_closed(self, frame: Frame, value: Value) -> None:
        self._results[frame.index] = value
        self._closed += 1
        if self._opened < len(self._results):
            self._open_item()
        self._gather_if_done()

    def items(self) -> list[Value | None]:
        return self._results

    def dry_reports(self, job: Job, token: str, arm: str | None) -> list[events.Report]:
        is_counting = job.task is Task.COUNT
        return [events.Counted(self.step.id, token, self.DRY_ITEMS)] if is_counting else []

    def _open_item(self) -> None:
        step, index = self.step, self._opened
        self._opened += 1
        frame = frames.inner_frame(step, step.node.blocks[0], index)
        frame.lane += f"[{index}]"  # every item sees every signal
        frames.open_frame(self.state, frame, step.inputs[0].at((index,)))

    def _gather_if_done(self) -> None:
        if self._closed == len(self._results):
            jobs.issue(self.state, Job(self.step, Task.GATHER, tuple(filter(None, self._results))))
