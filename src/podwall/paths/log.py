"""Who spoke to whom, run by run."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, islice
from operator import itemgetter
from typing import Any, NamedTuple

from podwall.base.errors import InputError
from podwall.base.spreadsheets import ROUNDED, may_be_rounded

MAX_EDGES = 100_000
_MOST_NAMED = 5

Route = str
"""A sequence of edges, one character each: small in memory, and quick to hash and search."""


class Edge(NamedTuple):
    sender: str
    recipient: str


Edges = Mapping[str, Edge]
"""The edge that each character of a route stands for."""


class BadRecord(ValueError):
    """A line or item that cannot be used. The reader adds where it was."""


@dataclass(frozen=True)
class Log:
    edges: Edges
    signatures: Counter[Route]
    skipped: int
    remarks: list[str]
    """What the user should know of the input."""


class LogBuilder:
    """Takes messages in any order."""

    def __init__(self, *, skip_bad: bool = False) -> None:
        self._skip_bad = skip_bad
        self._skipped = 0
        self._first_skipped: list[str] = []
        self._remarks: list[str] = []
        self._codes: dict[tuple[str, str], str] = {}
        # Times and edges alternate in one list: a tuple per message would double the memory.
        self._runs: dict[object, list[Any]] = {}

    def add(self, run: Any, time: Any, sender: Any, recipient: Any) -> None:
        """Add one message, or raise `BadRecord` and add nothing."""
        if type(time) is not int:
            time = parse_time(time)
        if type(run) is not str or not run:
            run = name(run, "the run id")
        if (messages := self._runs.get(run)) is None and may_be_rounded(run):
            raise BadRecord(f"the run id {run} {ROUNDED}")
        try:
            code = self._codes[sender, recipient]
        except (KeyError, TypeError):
            sender = name(sender, "the sender")
            if isinstance(recipient, list) and recipient:
                for one in [name(one, "a recipient") for one in recipient]:
                    self.add(run, time, sender, one)
                return
            code = self._code(sender, name(recipient, "the recipient"))
        if messages is None:
            self._runs[run] = [time, code]
        else:
            messages += time, code

    def refuse(self, where: str, why: object) -> None:
        """Fail on a broken line, or count it if the user asked to skip those."""
        if not self._skip_bad:
            raise InputError(f"{where}: {why}. Mend it, or pass --skip-bad to skip and count it.")
        self._skipped += 1
        if len(self._first_skipped) < _MOST_NAMED:
            self._first_skipped.append(f"{where}: {why}")

    def remark(self, text: str) -> None:
        self._remarks.append(text)

    def finish(self, origin: str) -> Log:
        if not self._runs:
            why = f"The log is empty: there are no messages in {origin}."
            if self._skipped:
                why += f" Broken lines skipped: {self._skipped:,}, from {self._first_skipped[0]}."
            raise InputError(why)
        # Edges are renumbered by name, so that no result depends on the order of the lines.
        pairs = sorted(self._codes)
        renumber = {ord(self._codes[pair]): index for index, pair in enumerate(pairs)}
        found = Counter(map(_signature, self._runs.values()))
        self._runs.clear()
        self._remarks += islice(_lookalikes(chain.from_iterable(pairs)), _MOST_NAMED)
        return Log(
            {chr(index): Edge(*pair) for index, pair in enumerate(pairs)},
            Counter({route.translate(renumber): runs for route, runs in found.items()}),
            self._skipped,
            [*(f"Skipped {skipped}" for skipped in self._first_skipped), *self._remarks],
        )

    def _code(self, sender: str, recipient: str) -> str:
        code = self._codes.setdefault((sender, recipient), chr(len(self._codes)))
        if len(self._codes) > MAX_EDGES:
            raise InputError(
                f"The log has more than {MAX_EDGES:,} different sender and recipient pairs, which "
                "is the limit. Point --from and --to at agents' names, not at per-run ids."
            )
        return code


def _signature(messages: list[Any]) -> Route:
    times, codes = messages[::2], messages[1::2]
    if times == sorted(times):
        return "".join(codes)
    return "".join(map(itemgetter(1), sorted(zip(times, codes, strict=True), key=itemgetter(0))))


def _lookalikes(agents: Iterable[str]) -> Iterator[str]:
    """Names are never merged, since two agents may well be called so. The user can tell."""
    first: dict[str, str] = {}
    for agent in dict.fromkeys(agents):
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", agent).casefold()))
        if letters and (other := first.setdefault(letters, agent)) != agent:
            yield (
                f"{other!a:.60} and {agent!a:.60} are counted as two agents. "
                "If they are one, spell its name in one way."
            )


def name(value: object, role: str) -> str:
    if type(value) is int:
        return str(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise BadRecord(f"{role} is empty")
    if not isinstance(value, str):
        raise BadRecord(f"{role} must be text or a whole number, not {value!r:.60}")
    try:
        value.encode()
    except UnicodeError:
        raise BadRecord(f"{role}, {value!r:.60}, is not UTF-8 text") from None
    return value


def parse_time(value: object) -> float:
    """A number as it is, or an ISO time as seconds since 1970. No offset means UTC."""
    if type(value) is str and ("E" in value or "e" in value) and may_be_rounded(value):
        raise BadRecord(f"the time {value} {ROUNDED}")
    try:
        if type(value) is str:
            # 2025-03-01... or 20250301T..., but not 1.5e-05.
            if (value[4:5] == "-" and value[:4].isdigit()) or value[8:9] in ("T", "t"):
                time = datetime.fromisoformat(value.upper())
                return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
            # Nanoseconds since 1970 do not fit a float.
            value = int(value) if value.isdigit() else float(value)
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            return value
    except ValueError:
        pass
    raise BadRecord(
        f"the time {value!r:.60} is neither a number nor an ISO time like 2025-03-01T09:30:00Z"
    )
