"""The first version at which a check on a run's history turns bad. It needs only the check.

A binary search over the order of sealing finds the version. That order also holds whatever ran
beside it, so the blame is then tested on the version's own ancestors alone.
"""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial

from podwall.investigate import views
from podwall.investigate.views import View
from podwall.investigate.why import source
from podwall.ledger import payloads
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.history import History
from podwall.ledger.sql import Tx

Check = Callable[[list[View]], bool]  # true for a history that is good
Cut = frozenset[int]  # some versions, with all their ancestors

_LEAST_ALLOWED = 7  # so that a short run has checks to spare for testing the answer


def bisect(tx: Tx, history: History, check: Check, *, every: bool = False) -> View:
    """`check` gets versions as `show --json` gives them, the oldest first. `every` tries them all.

    first       the version that turns the history bad, or None
    together    set if `first` is good with its ancestors alone: the version that it clashes with
    healed      set if good and bad are not monotone: a bad history, and a longer one that is good
    """
    shown = cache(lambda number: json.dumps(views.version(tx, history.versions[number])))
    search = _Search(history, lambda cut: check([json.loads(shown(n)) for n in sorted(cut)]), every)
    first = search.first_bad()
    together = None
    if first is not None:
        first, together = search.blame(first)
    describe = partial(_describe, tx, RunAnalysis(history))
    healed = search.healed()
    return {
        "run": history.summary.id,
        "versions": len(history.versions),
        "checks": len(search.verdicts),
        "exhaustive": all(search.up_to(n) in search.verdicts for n in search.numbers),
        "first": None if first is None else describe(first),
        "together": None if together is None else describe(together),
        "healed": healed and {"bad": max(healed[0]), "good": max(healed[1])},
    }


class _Search:
    def __init__(self, history: History, check: Callable[[Cut], bool], every: bool) -> None:
        self.numbers = range(len(history.versions))
        self.verdicts: dict[Cut, bool] = {}  # true for bad
        self._parents = [version.parents for version in history.versions]
        self._check, self._every = check, every
        self._allowed = max(len(self.numbers).bit_length() + 1, _LEAST_ALLOWED)

    def up_to(self, number: int) -> Cut:
        return frozenset(range(number + 1))

    def first_bad(self) -> int | None:
        numbers = self.numbers
        if self._every:
            return min((n for n in numbers if self._is_bad(self.up_to(n))), default=None)
        found = self._earliest(numbers, self.up_to)
        if found is not None:
            return found
        # The end is good, but something may have been bad on the way, and put right.
        stride = -(-len(numbers) // (2 * self._allowed))
        bad = next((n for n in numbers[::stride] if self._is_bad(self.up_to(n))), None)
        return bad and self._earliest(numbers[: bad + 1], self.up_to)

    def blame(self, suspect: int) -> tuple[int, int | None]:
        own = self._lineage(suspect)
        if not self._is_bad(own):
            others = sorted(self.up_to(suspect) - own)
            return suspect, self._earliest(others, lambda n: own | self.up_to(n))
        if self._may_check():
            self._is_bad(self.up_to(self.numbers[-1]))
        # A check that is not monotone can pass a history in which a parent was bad already.
        while (parent := self._bad_parent(suspect)) is not None:
            ancestors = sorted(self._lineage(parent))
            earlier = self._earliest(ancestors, self._lineage)
            suspect = parent if earlier is None else earlier
        return suspect, None

    def healed(self) -> tuple[Cut, Cut] | None:
        cuts = sorted(self.verdicts, key=len)
        good = [cut for cut in cuts if not self.verdicts[cut]]
        pairs = ((bad, one) for bad in cuts if self.verdicts[bad] for one in good if bad < one)
        return next(pairs, None)

    def _bad_parent(self, number: int) -> int | None:
        parents = (parent for parent in self._parents[number] if self._may_check())
        return next((parent for parent in parents if self._is_bad(self._lineage(parent))), None)

    def _earliest(self, numbers: Sequence[int], cut_of: Callable[[int], Cut]) -> int | None:
        place = bisect_left(numbers, True, key=lambda number: self._is_bad(cut_of(number)))
        return numbers[place] if place < len(numbers) else None

    def _may_check(self) -> bool:
        return self._every or len(self.verdicts) < self._allowed or self.healed() is not None

    def _is_bad(self, cut: Cut) -> bool:
        if cut not in self.verdicts:
            self.verdicts[cut] = not self._check(cut)
        return self.verdicts[cut]

    def _lineage(self, last: int) -> Cut:
        found, pending = {0}, [last]
        while pending:
            if (number := pending.pop()) not in found:
                found.add(number)
                pending += self._parents[number]
        return frozenset(found)


def _describe(tx: Tx, analysis: RunAnalysis, number: int) -> View:
    version = analysis.history.versions[number]
    attempt = analysis.sealed_by(version)
    return {
        "version": number,
        "stage": version.stage,
        "step": analysis.place_of(version),
        "fallback": version.fallback,
        "revision": analysis.history.entries[version.seq].revision,
        "data": payloads.data(tx, version.digest),
        "inputs": [source(tx, analysis, value) for value in attempt.inputs] if attempt else [],
    }
