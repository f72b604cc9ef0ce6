"""The payloads that this worker used last. They never change, so a copy is never stale."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from podwall.core.values import Value
from podwall.ledger import payloads
from podwall.ledger.store import Ledger

_BYTES = 32 * 1024 * 1024
_PARSED_PER_RUN = 32
_OVERHEAD = 256  # bytes charged per entry, so that tiny payloads cannot pile up


class PayloadCache:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._raw: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()  # the writer's thread also calls `put`, for deliveries

    def put(self, digest: str, raw: bytes) -> None:
        with self._lock:
            if digest not in self._raw:
                self._size += len(raw) + _OVERHEAD
                self._raw[digest] = raw
            self._raw.move_to_end(digest)
            while self._size > _BYTES:
                self._size -= len(self._raw.popitem(last=False)[1]) + _OVERHEAD

    def clear(self) -> None:
        with self._lock:
            self._raw, self._size = OrderedDict(), 0

    async def parts(
        self, values: Sequence[Value], run_id: str | None = None
    ) -> Callable[[Value], bytes]:
        """Load some values, and return a function from each to its canonical JSON.

        Every item of an `each` is a part of one list, which must not be parsed once per item. So
        with a `run_id`, the parsed payloads are kept on that run, where other runs cannot evict
        them.
        """
        run = self._ledger.journal.in_memory(run_id) if run_id else None
        kept = run.parsed if run else OrderedDict()
        parsed = {v.digest: kept[v.digest] for v in values if v.digest and v.digest in kept}
        raws = await self._load(
            {v.digest for v in values if v.digest and not (v.path and v.digest in parsed)}
        )

        def part(value: Value) -> bytes:
            digest = value.digest
            if digest is None:
                whole = payloads.constant(value)
                return payloads.pick(json.loads(whole), value.path) if value.path else whole
            if not value.path:
                return raws[digest]
            if digest not in parsed:  # a sibling may have parsed it during the read
                parsed[digest] = kept[digest] if digest in kept else json.loads(raws[digest])
            kept[digest] = parsed[digest]
            kept.move_to_end(digest)
            if len(kept) > _PARSED_PER_RUN:
                kept.popitem(last=False)
            return payloads.pick(parsed[digest], value.path)

        return part

    async def _load(self, digests: Iterable[str]) -> dict[str, bytes]:
        found = {digest: self._raw.get(digest, b"") for digest in digests}
        if missing := [digest for digest, raw in found.items() if not raw]:
            found |= await self._ledger.read(
                lambda tx: {digest: payloads.raw(tx, digest) for digest in missing},
                retry_forever=True,
            )
        for digest, raw in found.items():
            self.put(digest, raw)
        return found
