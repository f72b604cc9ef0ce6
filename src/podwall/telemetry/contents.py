"""The attributes that can hold users' data. They are sent only on request."""

import json
from collections.abc import Sequence
from functools import lru_cache, partial

from podwall.base.errors import ContractError
from podwall.core.values import Value
from podwall.ledger import payloads
from podwall.ledger.store import Ledger
from podwall.telemetry.outline import Span

_LONGEST = 16_384  # bytes of one attribute


class Contents:
    def __init__(self, ledger: Ledger) -> None:
        # Every item of an `each` is a part of the same list.
        self._parse = lru_cache(4)(json.loads)
        self._whole = lru_cache(4)(lambda d: ledger.read_blocking(partial(payloads.raw, address=d)))

    def of(self, span: Span) -> dict[str, str | None]:
        return {
            "mlflow.spanInputs": self._json_of(span.inputs),
            "mlflow.spanOutputs": self._json_of([span.output] if span.output else []),
            "podwall.message": span.message or None,
            "exception.stacktrace": span.traceback,
        }

    def _json_of(self, values: Sequence[Value]) -> str | None:
        """One value, or a list of several. What is too long becomes a string of its beginning."""
        raws, size = [], 0
        for value in values:
            whole = self._whole(value.digest) if value.digest else payloads.constant(value)
            try:
                raws.append(payloads.pick(self._parse(whole), value.path) if value.path else whole)
            except ContractError:  # a pick that found nothing, which failed the stage
                raws.append(b"null")
            if (size := size + len(raws[-1])) > _LONGEST:
                break
        raw = raws[0] if len(values) == 1 else b"[%b]" % b",".join(raws)
        if len(raw) > _LONGEST:
            return json.dumps(raw[:_LONGEST].decode(errors="ignore") + " [...]", ensure_ascii=False)
        return raw.decode() if values else None
