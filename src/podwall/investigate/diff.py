"""How two values, two versions or two runs differ, field by field, as JSON data."""

import json
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, NamedTuple

from podwall.core import events
from podwall.core.commands import Task
from podwall.core.graph import Role
from podwall.core.state import Step
from podwall.core.subcalls import Suspended
from podwall.core.values import Value
from podwall.investigate.transcript import said
from podwall.investigate.views import View
from podwall.ledger import codec, payloads
from podwall.ledger.analysis import RunAnalysis, loop_around, orchestrator_of, stable_id, tool_of
from podwall.ledger.history import History, Version
from podwall.ledger.sql import Tx

_ABSENT: Any = object()
_MAX_ALIGNED = 2_000  # items; aligning takes quadratic time at worst


def changes(before: Any, after: Any) -> list[View]:
    """Each has a `path` such as "items[2].price", and a `before`, an `after`, or both."""
    return list(_changes(before, after, ""))


def diff_versions(tx: Tx, before: Version, after: Version) -> View:
    def side(one: Version) -> View:
        return {key: getattr(one, key) for key in ("run", "version", "stage", "contract")}

    found = _between(tx, before.digest, after.digest)
    return {"before": side(before), "after": side(after), "changes": found}


def diff_runs(tx: Tx, before: History, after: History) -> View:
    """`steps` has each step that began in either run, with a `verdict`:

    same        it ended alike
    diverged    it had equal inputs and ended differently, so a difference begins here
    follows     it ended differently, on different inputs or because its run stopped it
    only_before, only_after
    """
    analyses = RunAnalysis(before), RunAnalysis(after)
    old, new = (_steps(tx, analysis) for analysis in analyses)
    found = []
    for name in _merged(list(old), list(new)):
        then, later = old.get(name, _NOT_RUN), new.get(name, _NOT_RUN)
        was, now, differences = then.side, later.side, []
        if was is None or now is None:
            verdict = "only_after" if was is None else "only_before"
        elif then.essence() == later.essence():
            verdict = "same"
        else:
            was_stopped = events.Interrupted.kind in (was["outcome"], now["outcome"])
            verdict = "diverged" if then.given == later.given and not was_stopped else "follows"
            if then.reply and later.reply:
                differences = changes(then.reply, later.reply)
            elif was["digest"] and now["digest"]:
                differences = _between(tx, was["digest"], now["digest"])
        sides = {"before": was, "after": now}
        step = then.step or later.step
        found.append({"step": step, "verdict": verdict, **sides, "changes": differences})
    return {"before": _run(before), "after": _run(after), "steps": found}


class _Ended(NamedTuple):
    step: str
    side: View | None  # how it ended
    given: list[object]
    reply: View | None = None  # of a request to a model: what it said

    def essence(self) -> str:
        """Equal for steps that ended alike."""
        side = self.side or {}
        rest = [side.get(key) for key in ("outcome", "arm", "fallback", "error", "tool")]
        return json.dumps([self.reply or side.get("digest"), *rest], sort_keys=True)


_NOT_RUN = _Ended("", None, [])


def _run(history: History) -> View:
    run = history.summary
    about = {"id": run.id, "pipeline": run.pipeline, "status": run.status.value}
    return about | {"graph": run.graph, "revision": history.entries[0].revision}


def _steps(tx: Tx, analysis: RunAnalysis) -> dict[str, _Ended]:
    """By ids that mean the same in another run."""
    first = _side("sealed", version=0, digest=analysis.history.versions[0].digest)
    found = {"input": _Ended("input", first, [])}
    # By loop: a checksum, in any order, of its steps so far. They are what its model is given.
    heard: Counter[object] = Counter()
    for name in (*analysis.attempts, *analysis.state.waits):
        step = analysis.state.steps[name]
        step = step.primary or step
        asked = analysis.last(step.id, Task.CHOOSE, Task.GATHER)
        given = [identity(value) for value in (asked.inputs if asked else step.inputs)]
        if orchestrator := orchestrator_of(step):  # its calls' outcomes are inputs too
            got = orchestrator.outcomes
            given.append({o.index: identity(o.result) if o.result else o.failure for o in got})
        side, reply = _ending(analysis, analysis.chain(step)) | {"tool": tool_of(step)}, None
        loop, place = loop_around(step), stable_id(step)
        if step.node.role is Role.REQUEST:
            given.append(heard[loop])
            reply = said(payloads.data(tx, step.result)) if step.result else None
        elif loop and step.node.role is Role.PROMPT:
            given += map(identity, loop.step.inputs)
        found[place] = _Ended(step.id, side, given, reply)
        heard[loop] += hash((place, found[place].essence()))
    return found


def identity(value: Value) -> object:
    """Equal for values that are known to hold the same data."""
    return value.digest, value.literal, value.path


def _ending(analysis: RunAnalysis, chain: list[Step]) -> View:
    if chain[-1].id in analysis.state.waits:
        return _side("waiting")
    tries = [
        t for s in chain for t in analysis.attempts.get(s.id, []) if t.task is not Task.COMPENSATE
    ]
    match ending := tries[-1].ending:
        case events.Sealed(version=version, digest=digest, fallback=fallback):
            return _side("sealed", version=version, digest=digest, fallback=fallback)
        case events.Chose(arm=arm):
            return _side("chose", arm=arm)
        case events.AttemptFailed(failure=failure):
            return _side("failed", error=codec.plain(chain[0].failure or failure))
        case events.Counted() | Suspended():  # a construct whose frames did not all close
            return _side("unfinished")
    return _side(ending.kind if ending else "running")


def _side(outcome: str, **known: object) -> View:
    unknown = dict.fromkeys(("version", "digest", "fallback", "arm", "error", "tool"))
    return {"outcome": outcome, **unknown, **known}


def _merged(old: list[str], new: list[str]) -> list[str]:
    """The old order, with each new name after the one that it follows in its own run."""
    following: dict[str, list[str]] = {name: [] for name in old}
    anchor = old[0]
    for name in new:
        if name in following:
            anchor = name
        else:
            following[anchor].append(name)
    return [each for name, added in following.items() for each in (name, *added)]


def _between(tx: Tx, before: str, after: str) -> list[View]:
    return changes(payloads.data(tx, before), payloads.data(tx, after))


def _changes(before: Any, after: Any, path: str) -> Iterator[View]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            part = f".{key}" if key.isidentifier() else f"[{json.dumps(key, ensure_ascii=False)}]"
            inner = (path + part).removeprefix(".")
            yield from _changes(before.get(key, _ABSENT), after.get(key, _ABSENT), inner)
    elif isinstance(before, list) and isinstance(after, list):
        for old, new in _aligned(before, after):
            pair = (_ABSENT if old is None else before[old], _ABSENT if new is None else after[new])
            yield from _changes(*pair, f"{path}[{old if new is None else new}]")
    elif before != after or isinstance(before, bool) != isinstance(after, bool):
        sides = {"before": before, "after": after}
        yield {"path": path} | {side: data for side, data in sides.items() if data is not _ABSENT}


def _aligned(before: list[Any], after: list[Any]) -> Iterator[tuple[int | None, int | None]]:
    """Pairs of indexes, such that one inserted item does not make all later ones differ."""
    if len(before) == len(after) or max(len(before), len(after)) > _MAX_ALIGNED:
        yield from zip_longest(range(len(before)), range(len(after)))
        return
    matcher = SequenceMatcher(None, list(map(json.dumps, before)), list(map(json.dumps, after)))
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        yield from zip_longest(range(old_start, old_end), range(new_start, new_end))
