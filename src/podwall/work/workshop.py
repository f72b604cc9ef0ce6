"""What the attempts of one worker share."""

import itertools
import os
import re
import secrets
import socket
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from podwall.define.context import Resource
from podwall.ledger.journal import Author
from podwall.ledger.store import Ledger
from podwall.work.clock import Clock
from podwall.work.code import Catalog, Code
from podwall.work.gates import Gates
from podwall.work.shelf import Shelf
from podwall.work.tracing import Tracing


class Workshop:
    def __init__(
        self,
        ledger: Ledger,
        clock: Clock,
        catalog: Catalog,
        resources: Mapping[Resource[Any], object],
        serves: frozenset[str],
    ) -> None:
        self.ledger, self.clock, self.catalog = ledger, clock, catalog
        self.resources = resources
        self.serves = serves  # the pipelines whose unfinished runs it takes up
        host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0])[:24]
        self.name = f"{host}-{os.getpid()}-{secrets.token_hex(3)}"
        self.shelf = Shelf(ledger)
        self.gates = Gates(ledger, clock)
        self.tracing: Tracing | None = None
        # The context variables that a run's attempts get. Only a Sandbox has any to give.
        self.variables_of: Callable[[str], Mapping[ContextVar[Any], Any]] = lambda run_id: {}
        self._tokens = itertools.count(1)

    def author(self, code: Code | None = None) -> Author:
        return Author(self.name, code.program.revision if code else None)

    def new_token(self) -> str:
        return f"{self.name}:{next(self._tokens)}"

    def owns(self, token: str) -> bool:
        return worker_of(token) == self.name


def worker_of(token: str) -> str:
    return token.rpartition(":")[0]
