"""Pipelines that fail after they have sent what cannot be taken back."""

from podwall import Fatal, Ref, each, orchestrator, pipeline, stage


def release(held: list[int] | None) -> None: ...


@stage(compensate=release)
async def hold(numbers: list[int]) -> list[int]:
    return numbers


@stage(irreversible=True)
async def send(number: int) -> int:
    return number


@stage
async def report(sent: list[int]) -> int:
    raise Fatal("no report")


@pipeline(owner="desk")
def mailing(numbers: Ref[list[int]]) -> Ref[int]:
    return report(each(hold(numbers), send))


@orchestrator(uses=[hold, send, report], at_most=10)
async def plan(numbers: list[int]) -> int:
    return await report.call([await send.call(number) for number in await hold.call(numbers)])


@pipeline(owner="desk")
def planned_mailing(numbers: Ref[list[int]]) -> Ref[int]:
    return plan(numbers)
