"""Finds the first version at which a user's check of a run's history fails. No stage is called.

A binary search over the versions, in the order of sealing, finds a candidate. That order includes
unrelated parallel steps, so the candidate is then checked again with only its own ancestors.
"""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial

from podwall.investigate import views
from podwall.investigate.views import View
from podwall.investigate.why import source
from podwall.ledger import payloads
from podwall.ledger.analysis import RunAnalysis, tool_of
from podwall.ledger.history import History
from podwall.ledger.sql import Tx

Check = Callable[[list[View]], bool]  # true for a history that is good
VersionSet = frozenset[int]  # some versions, with all their ancestors

_MIN_CHECKS = 7  # so that even a short run has spare checks to confirm the answer


def bisect(tx: Tx, history: History, check: Check, *, every: bool = False) -> View:
    """`check` gets versions as `show --json` gives them, the oldest first. `every` tries them all.

    first       the version that turns the history bad, or None
    together    set if `first` is good with its ancestors alone: the version that it clashes with
    healed      set if good and bad are not monotone: a bad history, and a longer one that is good
    """
    shown = cache(lambda number: json.dumps(views.version(tx, history.versions[number])))
    search = _Search(
        history, lambda subset: check([json.loads(shown(n)) for n in sorted(subset)]), every
    )
    first = search.first_bad()
    together = None
    if first is not None:
        first, together = search.blame(first)
    describe = partial(_describe, tx, RunAnalysis(history))
    healed = search.healed()
    return {
        "run": history.summary.id,
        "versions": len(history.versions),
        "checks": len(search.results),
        "exhaustive": all(search.up_to(n) in search.results for n in search.numbers),
        "first": None if first is None else describe(first),
        "together": None if together is None else describe(together),
        "healed": healed and {"bad": max(healed[0]), "good": max(healed[1])},
    }


class _Search:
    def __init__(self, history: History, check: Callable[[VersionSet], bool], every: bool) -> None:
        self.numbers = range(len(history.versions))
        self.results: dict[VersionSet, bool] = {}  # true for bad
        self._parents = [version.parents for version in history.versions]
        self._check, self._every = check, every
        self._max_checks = max(len(self.numbers).bit_length() + 1, _MIN_CHECKS)

    def up_to(self, number: int) -> VersionSet:
        return frozenset(range(number + 1))

    def first_bad(self) -> int | None:
        numbers = self.numbers
        if self._every:
            return min((n for n in numbers if self._is_bad(self.up_to(n))), default=None)
        found = self._earliest(numbers, self.up_to)
        if found is not None:
            return found
        # The end is good, but something may have been bad on the way, and put right.
        stride = -(-len(numbers) // (2 * self._max_checks))
        bad = next((n for n in numbers[::stride] if self._is_bad(self.up_to(n))), None)
        return bad and self._earliest(numbers[: bad + 1], self.up_to)

    def blame(self, culprit: int) -> tuple[int, int | None]:
        """The version to blame, and the parallel version without which it is good, if any."""
        own = self._lineage(culprit)
        if not self._is_bad(own):
            others = sorted(self.up_to(culprit) - own)
            return culprit, self._earliest(others, lambda n: own | self.up_to(n))
        if self._may_check():
            self._is_bad(self.up_to(self.numbers[-1]))
        # A check that is not monotone can pass a history in which a parent was bad already.
        while (parent := self._bad_parent(culprit)) is not None:
            ancestors = sorted(self._lineage(parent))
            earlier = self._earliest(ancestors, self._lineage)
            culprit = parent if earlier is None else earlier
        return culprit, None

    def healed(self) -> tuple[VersionSet, VersionSet] | None:
        """A bad subset and a good superset of it, if the checks so far have met such a pair."""
        subsets = sorted(self.results, key=len)
        good = [subset for subset in subsets if not self.results[subset]]
        pairs = ((bad, one) for bad in subsets if self.results[bad] for one in good if bad < one)
        return next(pairs, None)

    def _bad_parent(self, number: int) -> int | None:
        parents = (parent for parent in self._parents[number] if self._may_check())
        return next((parent for parent in parents if self._is_bad(self._lineage(parent))), None)

    def _earliest(
        self, numbers: Sequence[int], subset_of: Callable[[int], VersionSet]
    ) -> int | None:
        place = bisect_left(numbers, True, key=lambda number: self._is_bad(subset_of(number)))
        return numbers[place] if place < len(numbers) else None

    def _may_check(self) -> bool:
        return self._every or len(self.results) < self._max_checks or self.healed() is not None

    def _is_bad(self, subset: VersionSet) -> bool:
        if subset not in self.results:
            self.results[subset] = not self._check(subset)
        return self.results[subset]

    def _lineage(self, last: int) -> VersionSet:
        found, pending = {0}, [last]
        while pending:
            if (number := pending.pop()) not in found:
                found.add(number)
                pending += self._parents[number]
        return frozenset(found)


def _describe(tx: Tx, analysis: RunAnalysis, number: int) -> View:
    version = analysis.history.versions[number]
    attempt, step = analysis.sealed_by(version), analysis.state.steps.get(version.step)
    return {
        "version": number,
        "stage": version.stage,
        "step": analysis.place_of(version),
        "tool": step and tool_of(step),
        "role": step and step.node.role and step.node.role.value,
        "fallback": version.fallback,
        "revision": analysis.history.entries[version.seq].revision,
        "data": payloads.data(tx, version.digest),
        "inputs": [source(tx, analysis, value) for value in attempt.inputs] if attempt else [],
    }
