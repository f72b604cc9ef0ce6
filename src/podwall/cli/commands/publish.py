"""`podwall publish`."""

from typing import Annotated

import typer

from podwall.base.errors import ContractError, InputError
from podwall.choreography.rules import DeliveryState
from podwall.cli import output
from podwall.cli.app import load
from podwall.cli.batch import read_json
from podwall.cli.options import AppName, Broker, Engine, Json, Ledger
from podwall.define import decimals
from podwall.define.choreography import Choreography
from podwall.investigate import traces
from podwall.investigate.views import View
from podwall.ledger import liveness
from podwall.ledger.bus import messages
from podwall.ledger.sql import Tx

_SEND_SECONDS = 10.0


async def publish(
    app: AppName,
    event: Annotated[str, typer.Argument(metavar="EVENT", help="The name of a contract.")],
    value: Annotated[
        str,
        typer.Argument(metavar="JSON", help="JSON text, - for standard input, or a .json file."),
    ],
    event_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="The same id again changes nothing.")
    ] = None,
    correlation: Annotated[
        str | None, typer.Option("--correlation", metavar="ID", help="Join this correlation.")
    ] = None,
    ledger: Ledger = None,
    engine: Engine = None,
    broker: Broker = None,
    as_json: Json = False,
) -> None:
    """Publish an event, and exit once it is durable. A worker delivers it."""
    loaded = load(app)
    choreographies = list(loaded.all_of(Choreography).values()) or [loaded.one_of(Choreography)]
    contracts = {name: c for each in choreographies for name, c in each._contracts.items()}
    if (contract := contracts.get(event)) is None:
        raise InputError(f"{app} has no event {event!r:.80}. Its events: {', '.join(contracts)}.")
    try:
        data = contract.parse(decimals.dumps(read_json(value)))
    except ContractError as error:
        raise ContractError(f"The event is no valid {contract.name}: {error}.") from None
    async with loaded.runtime(ledger=ledger, engine=engine, broker=broker, serve=[]) as runtime:
        worker = runtime._worker
        if worker.relay is None:  # with a broker, its subscribers may have ledgers of their own
            await worker.publisher.subscribe(*choreographies, whole=False)
        own, is_new = await worker.publisher.publish(
            data, event_id, correlation, contract.annotation
        )
        if worker.relay is not None:
            await worker.relay.flush(_SEND_SECONDS)
        report, is_served = await worker.ledger.read(lambda tx: _report(tx, own, is_new))
    if as_json:
        output.emit(report)
        return
    subscribers = ", ".join(report["subscribers"])
    if not is_new:
        output.say(f"{event} '{own}' had been published already. Nothing has changed.")
    else:
        output.say(f"Published {event} '{own}'" + (f" to {subscribers}." if subscribers else "."))
    if report["broker"] == "unsent":
        output.say("The broker does not have it yet. A worker on this ledger will send it.")
    elif not subscribers and not report["broker"]:
        output.say("Nobody subscribes to it yet. It is kept for the first who does.")
    if not is_served:
        output.say(f"No worker serves it. Start one: {output.command('worker', app)}")
    output.say(f"See: {output.command('trace', report['correlation'])}")


def _report(tx: Tx, event: str, is_new: bool) -> tuple[View, bool]:
    """The event as JSON data, and whether every pending delivery of it has a worker."""
    published = messages.find(tx, event)
    assert published is not None
    message = published.message
    own = [each for each in messages.deliveries_of(tx, message.correlation) if each.event == event]
    served = liveness.served(tx)
    return {
        "id": event,
        "correlation": message.correlation,
        "contract": message.contract,
        "duplicate": not is_new,
        "subscribers": [each.subscriber for each in own],
        "broker": traces.broker_status(published),
    }, all(each.subscriber in served for each in own if each.state is DeliveryState.PENDING)
