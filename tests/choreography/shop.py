"""Events and subscribers whose calls show in the world's notes, and readers of the bus."""

from pydantic import BaseModel

from podwall import Choreography, Retry, context, stage
from podwall.investigate import traces
from podwall.ledger.bus import messages
from podwall.ledger.bus.routing import Bus
from tests.conformance.world import world


class Order(BaseModel):
    n: int


class Reserved(BaseModel):
    n: int


class Charged(BaseModel):
    n: int


class Shipped(BaseModel):
    n: int


def subscriber(name, takes, gives, *, undo=True, **options):
    """The flags `hold NAME`, `fail NAME` and `kill NAME` do that to it, or to `undo NAME`."""

    async def meet(label, n):
        world().note(f"{label} {n}")
        world().note(f"key {name} {context().key}")
        if world().has(f"kill {label}"):
            world().die_once(f"killed {label}")
        if world().has(f"hold {label}"):
            await world().wait_until(f"free {label}")
        if world().has(f"fail {label}"):
            raise RuntimeError(f"{label} broke")

    async def do(event):
        await meet(name, event.n)
        return gives and gives(n=event.n)

    async def compensate(result, event):
        assert result is None or result == gives(n=event.n)
        await meet(f"undo {name}", event.n)

    do.__annotations__ = {"event": takes, "return": gives}
    if undo:
        options |= {"compensate": compensate, "compensate_retry": Retry(1)}
    return stage(do, name=name, **options)


reserve = subscriber("reserve", Order, Reserved)
charge = subscriber("charge", Reserved, Charged)
ship = subscriber("ship", Charged, Shipped)
audit = subscriber("audit", Reserved, None, undo=False)

chain = Choreography("shop", owner="oncall", stages=[reserve, charge, ship])
hybrid = Choreography("shop", owner="oncall", stages=[audit], saga=[reserve, charge, ship])


def calls(site, prefix=""):
    return [note for note in site.world.notes(prefix) if not note.startswith(("key", "worker"))]


def trace(site, given):
    return site.read(lambda tx: traces.trace(tx, given))


def fates(site, given):
    return [(event["contract"], event["status"]) for event in trace(site, given)["events"]]


def dead(site):
    return site.read(lambda tx: [traces.dead_letter(tx, each) for each in messages.dead(tx)])


async def redeliver(runtime, delivery_id):
    ledger, by = runtime._worker.ledger, runtime._worker.context.author()
    await ledger.write(lambda tx: Bus(tx, ledger.journal, by).redeliver(delivery_id))
