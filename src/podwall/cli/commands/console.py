"""`podwall console` and `podwall serve`."""

import os
import socket
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from podwall.cli import output
from podwall.cli.app import load
from podwall.cli.options import AppName, Broker, Drain, Engine, Json, Ledger, has_ledger, reading
from podwall.cli.stopping import Stop
from podwall.console import server
from podwall.console.access import Access
from podwall.console.app import console_app, whole_app
from podwall.runtime import Runtime

if TYPE_CHECKING:
    from fastapi import FastAPI

Host = Annotated[
    str,
    typer.Option(
        "--host", metavar="ADDRESS", help="Any but loopback needs users or PODWALL_TOKEN."
    ),
]
Port = Annotated[
    int, typer.Option("--port", metavar="PORT", min=0, max=65_535, help="0 picks a free one.")
]


async def console(
    port: Port = 8720,
    host: Host = "127.0.0.1",
    ledger: Ledger = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Show the ledger in a browser, and take answers, retries and cancellations.

    It needs none of the pipelines' code, and runs no stage: that is for a worker.
    """
    access = Access(_token())
    if exists := has_ledger(ledger):
        with reading(ledger) as tx:
            access.look_for_users(tx)
    server.check_guarded(host, access)
    with Stop() as stop, closing(server.listen(host, port)) as listener:
        if not exists:
            output.warn(
                "There was no ledger there, so this one is new. Name another with --ledger."
            )
        async with Runtime(ledger, engine=engine) as runtime:
            await _serve(runtime, console_app(runtime, access), listener, stop, as_json)


async def serve(
    app: AppName,
    port: Port = 8720,
    host: Host = "127.0.0.1",
    drain: Drain = None,
    ledger: Ledger = None,
    engine: Engine = None,
    broker: Broker = None,
    as_json: Json = False,
) -> None:
    """Be a worker for the app, with the console and a JSON API: see /openapi.json.

    On SIGTERM or Ctrl-C it lets running stages finish, hands the rest back and exits with 0.
    """
    loaded = load(app)
    options = {"ledger": ledger, "engine": engine, "broker": broker, "drain": drain}
    access = Access(_token())
    with Stop() as stop, closing(server.listen(host, port)) as listener:
        async with loaded.runtime(serve=loaded.all_to_serve(), **options) as runtime:
            await runtime._read(access.look_for_users)  # only the app may know its ledger
            server.check_guarded(host, access)
            await _serve(runtime, whole_app(runtime, access), listener, stop, as_json)


def _token() -> str | None:
    """The token is not a flag, since every user of a machine can read a command line."""
    return os.environ.get("PODWALL_TOKEN", "").strip() or None


async def _serve(
    runtime: Runtime, app: "FastAPI", listener: socket.socket, stop: Stop, as_json: bool
) -> None:
    address, ledger = server.address_of(listener), app.state.site.ledger_name
    if as_json:
        output.emit({"url": address, "ledger": ledger})
    else:
        output.say(f"The console for {ledger} is at {address}")
    await stop.interrupts(server.serve(app, listener), runtime._worker.serve())
