"""A worker on a ledger file, and the investigations as a test calls them."""

from podwall import Ref, Resource, Retry, context, pipeline, stage
from podwall.define.pipeline import program_of
from podwall.investigate.fork import Fork
from podwall.investigate.replay import replay
from podwall.investigate.reuse import NOTHING
from podwall.investigate.why import why
from podwall.ledger import history
from podwall.ledger.verify import verify

WORLD = Resource["World"]("world")


class World:
    def __init__(self):
        self.calls, self.down, self.holds, self.payments = [], set(), {}, []


def enter():
    """Note the running stage's call, and fail if the test has taken it down."""
    world, name = WORLD.get(), context().stage
    world.calls.append(name)
    if name in world.down:
        raise ConnectionError(f"{name} is down")
    return world


@stage(retry=Retry(attempts=2, delay=0))
async def score(amount: int) -> dict[str, int]:
    enter()
    return {"points": 700, "amount": amount}


async def release(held: int | None) -> None:
    if "release" in WORLD.get().down:
        raise ConnectionError("release is down")
    WORLD.get().holds.pop(context().key, None)


@stage(compensate=release, compensate_retry=Retry(attempts=1))
async def hold(amount: int) -> int:
    enter().holds[context().key] = amount
    return amount


@stage
async def decide(score: dict[str, int]) -> bool:
    enter()
    return score["points"] >= 600


@stage(irreversible=True)
async def pay(held: int) -> int:
    enter().payments.append(held)
    return held


@stage
async def notify(approved: bool) -> str:
    enter()
    return "yes" if approved else "no"


@pipeline(owner="credit")
def loan(amount: Ref[int]) -> Ref[str]:
    scored = score(amount)
    return notify(decide.after(hold.after(scored)(amount))(scored))


@pipeline(owner="credit")
def payout(amount: Ref[int]) -> Ref[str]:
    return notify.after(pay(hold(amount)))(Ref.of(True))


class Harness:
    def __init__(self, runtime, world):
        self.runtime, self.world = runtime, world
        self.database = runtime._worker.ledger.database

    async def run(self, pipeline, value, id="r", *, down=()):
        self.world.down = set(down)
        run = await self.runtime.run(pipeline, value, id=id)
        self.world.down, self.world.calls = set(), []
        return run

    def ask(self, question, *run_ids, **options):
        with self.database.read() as tx:
            return question(tx, *(history.load(tx, one) for one in run_ids), **options)

    def why(self, run_id="r"):
        return self.ask(why, run_id)

    async def fork(self, pipeline, *names, run="r", change=NOTHING, force=False, id=None):
        """The plan, and the run if one was started."""
        fork = Fork(run, program_of(pipeline), names, change, id)
        plan = await fork.start(self.runtime, "ann", despite_risks=force)
        forked = await self.runtime.wait(plan["id"]) if plan["started"] else None
        assert verify(self.database).problems == []
        return plan, forked

    async def replay(self, pipeline, *run_ids, stage=None):
        programs, resources = [program_of(pipeline)], {WORLD: self.world}
        return await replay(self.database, programs, run_ids or ["r"], stage, resources=resources)
