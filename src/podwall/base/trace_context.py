"""A run's trace id. It follows from the run's first event, so every process finds the same one."""

import hashlib
import re
from collections.abc import Mapping
from typing import NamedTuple

TRACEPARENT = "traceparent"  # the key in `RunStarted.links`

# W3C Trace Context. Ids of all zeros are invalid, and versions after 00 may add fields.
_HEADER = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})"
    r"-(?!0{16})(?P<span>[0-9a-f]{16})-(?P<flags>[0-9a-f]{2})(?P<more>-.*)?"
)


class Parent(NamedTuple):
    trace_id: str
    span_id: str
    flags: int


def parent_of(links: Mapping[str, str]) -> Parent | None:
    """The span that caused a run, if it came with a valid trace context."""
    found = _HEADER.fullmatch(links.get(TRACEPARENT, ""))
    if found is None or (found["version"] == "00" and found["more"]):
        return None
    return Parent(found["trace"], found["span"], int(found["flags"], 16))


def trace_id(run_id: str, started: float, links: Mapping[str, str]) -> str:
    """32 hex digits. `started`, the time of `RunStarted`, tells apart two ledgers' runs."""
    if parent := parent_of(links):
        return parent.trace_id
    return hashlib.sha256(f"{run_id}\n{float(started)!r}".encode()).hexdigest()[:32]
