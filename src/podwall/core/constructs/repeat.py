"""`repeat`: one frame after another, each on the last one's result, until a test holds."""

from podwall.core import events, frames, jobs
from podwall.core.commands import Task
from podwall.core.graph import Node, Source
from podwall.core.state import Construct, Frame, Job
from podwall.core.values import ErrorKind, Failure, Value


class Repeat(Construct):
    is_loop = True
    takes_signals_in_turn = True
    tests_each_frame = True

    _opened = 0

    @staticmethod
    def describe(node: Node) -> str:
        return f"until {node.function}, at most {node.bound} times"

    @staticmethod
    def function_inputs(node: Node) -> tuple[Source, ...]:
        return (node.blocks[0].result,)

    @staticmethod
    def last_dry_index(node: Node, block: int) -> int:
        return node.bound - 1

    def begin(self) -> None:
        self._open_iteration(self.step.inputs[0])

    def frame_closed(self, frame: Frame, value: Value) -> None:
        jobs.issue(self.state, Job(self.step, Task.CHOOSE, (value,)))

    def reported(self, job: Job, event: events.Report) -> None:
        assert isinstance(event, events.Chose)
        node, [value] = self.step.node, job.inputs
        if event.arm == "true" or (self.is_at_last_job() and node.keep_last):
            frames.deliver(self.state, self.step, value)
        elif not self.is_at_last_job():
            self._open_iteration(value)
        else:
            message = f"'{node.function}' was still false after at_most={node.bound} iterations."
            failure = Failure(node.stage, ErrorKind.LIMIT, message)
            frames.fail_for_good(self.state, self.step, failure)

    def is_at_last_job(self) -> bool:
        return self._opened >= self.step.node.bound

    def dry_reports(self, job: Job, token: str, arm: str | None) -> list[events.Report]:
        return [events.Chose(self.step.id, token, "true" if self.is_at_last_job() else "false")]

    def _open_iteration(self, value: Value) -> None:
        frame = frames.inner_frame(self.step, self.step.node.blocks[0], self._opened)
        frame.iteration = self._opened
        self._opened += 1
        frames.open_frame(self.state, frame, value)
