"""The process behind `Site.spawn`. It serves until it gets SIGTERM."""

import asyncio
import json
import signal
import sys
from pathlib import Path
from pkgutil import resolve_name

from tests.conformance.site import Site


async def serve(settings):
    folder, ledger, engine = settings["site"]
    site = Site(Path(folder), ledger, engine)
    served = [resolve_name(address) for address in settings["serve"]]
    if settings["prepare"]:
        resolve_name(settings["prepare"])(site)
    leave = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leave.set)
    async with site.runtime(*served, drain=settings.get("drain", 2)) as runtime:
        starts = settings["start"].items()
        await asyncio.gather(*(runtime.start(served[0], value, id=id) for id, value in starts))
        site.world.note("worker ready")
        await leave.wait()


if __name__ == "__main__":
    asyncio.run(serve(json.loads(sys.argv[1])))
