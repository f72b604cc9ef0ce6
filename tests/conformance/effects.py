"""Stages whose calls and effects show in the world's notes."""

from podwall import Fatal, Ref, Retry, context, pipeline, stage
from tests.conformance.world import world

ONCE = Retry(1)


def effect(name, **options):
    """Adds 1. The flags `hold NAME`, `fail NAME` and `kill NAME` do that to it.

    Its compensation has the same flags, under the name `undo NAME`.
    """

    async def act(label, value):
        world().note(f"{label} {value}")
        if world().has(f"kill {label}"):
            world().die_once(f"killed {label}")
        if world().has(f"hold {label}"):
            await world().wait_until(f"free {label}")
        if world().has(f"fail {label}"):
            raise RuntimeError(f"{label} broke")

    async def do(n: int) -> int:
        await act(name, n)
        return n + 1

    async def undo(result: int | None) -> None:
        await act(f"undo {name}", result)

    if not options.get("irreversible"):
        options = {"compensate": undo, "compensate_retry": ONCE} | options
    return stage(do, name=name, **options)


def at_service(action, key):
    """An outside service that honours idempotency keys."""
    if not any(note.endswith(key) for note in world().notes("service")):
        world().note(f"service {action} {key}")


@stage
def refuse(n: int) -> int:
    world().note(f"refuse {context().attempt}")
    raise Fatal("refused")


@stage
async def total(left: int, right: int) -> int:
    world().note(f"total {left} {right}")
    return left + right


@stage
async def same(n: int) -> int:
    return n


@pipeline
def bystander(n: Ref[int]) -> Ref[int]:
    """A whole run of this gives a worker the time to do what it should not."""
    return same(same(same(n)))


def error_of(run):
    return run.status, run.error.stage, run.error.kind
