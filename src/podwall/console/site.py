"""What every route needs: the Runtime, a way to read its ledger, and who is asking."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from podwall.console.access import Access
from podwall.define.choreography import Choreography, programs_of
from podwall.define.contracts import Contract
from podwall.define.pipeline import AnyPipeline, Pipeline
from podwall.define.program import Program
from podwall.ledger.bus.routing import Bus
from podwall.ledger.sql import Tx
from podwall.ledger.users import User
from podwall.runtime import Runtime
from podwall.work.runs.requests import author_of

T = TypeVar("T")


class Site:
    def __init__(self, runtime: Runtime, access: Access) -> None:
        self.runtime, self.access = runtime, access
        self.is_closing = False  # streams end, so that the server need not wait for them
        self.pod_owners: dict[str, str | None] = {}  # by graph: its owner, if it has a pod

    @property
    def pipelines(self) -> dict[str, AnyPipeline]:
        """Only those that the Runtime serves can be started."""
        return {each.name: each for each in self.runtime._served if isinstance(each, Pipeline)}

    @property
    def events(self) -> dict[str, Contract]:
        choreographies = (each for each in self.runtime._served if isinstance(each, Choreography))
        return {name: one for each in choreographies for name, one in each._contracts.items()}

    @property
    def programs(self) -> list[Program]:
        return [program for each in self.runtime._served for program in programs_of(each)]

    @property
    def ledger_name(self) -> str:
        return self.runtime._worker.ledger.database.name

    @property
    def ledger_location(self) -> str | None:
        return self.runtime._worker.ledger.database.location

    def read(self, read: Callable[[Tx], T]) -> T:
        """Read on the calling thread, so that a slow page takes no thread from the worker."""
        return self.runtime._worker.ledger.read_blocking(read)

    async def read_async(self, read: Callable[[Tx], T]) -> T:
        return await run_in_threadpool(self.read, read)

    async def write(self, write: Callable[[Tx], T]) -> T:
        return await run_in_threadpool(self.runtime._worker.ledger.write_blocking, write)

    async def on_bus(self, change: Callable[[Bus], T], by: str) -> T:
        journal = self.runtime._worker.ledger.journal
        return await self.write(lambda tx: change(Bus(tx, journal, author_of(by))))


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def root_of(request: Request) -> str:
    """The path at which the app is mounted."""
    return str(request.scope.get("root_path", "")).rstrip("/")


def path_of(request: Request) -> str:
    return str(request.scope["path"]).removeprefix(root_of(request))


def user_of(request: Request) -> User:
    """If the user has a name, the request cannot act under another."""
    user: User = request.scope["podwall.user"]
    return user
