"""Printing of inputs, differences and times, which several commands share."""

import json
from collections.abc import Sequence
from datetime import datetime

from podwall.cli import output
from podwall.investigate.views import View

WIDTH = 100
_CHANGES = 20


def when(timestamp: str, *, date: bool = True) -> str:
    moment = output.moment(datetime.fromisoformat(timestamp).timestamp())
    return moment if date else moment.partition(" ")[2]


def show_inputs(inputs: Sequence[View], indent: str, most: int | None = 8) -> None:
    rows = []
    for one in inputs[:most]:
        part = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in one["path"])
        producer = f"from {one['stage']}" if one["version"] is not None else ""
        fallback = f" ({one['fallback']})" if one["fallback"] else ""
        name = "constant" if one["version"] is None else f"v{one['version']}{part}"
        if one["version"] is None and one["stage"]:  # an orchestrator's argument is no version
            name, producer = f"arguments{part}", f"from {one['stage']}"
        rows.append((name, producer + fallback, output.brief(one["data"], most and WIDTH - 25)))
    output.table((), rows, indent)
    show_rest(len(inputs) - len(rows), indent)


def show_changes(changes: Sequence[View], indent: str, *, whole: bool = False) -> None:
    shown = changes if whole else changes[:_CHANGES]
    for change in shown:
        output.say(indent + change_line(change, None if whole else WIDTH // 2 + 10))
    show_rest(len(changes) - len(shown), indent)


def change_line(change: View, width: int | None) -> str:
    path = output.line(change["path"] + ": " if change["path"] else "", width)
    if "after" not in change:
        return f"{path}removed {output.brief(change['before'], width)}"
    if "before" not in change:
        return f"{path}added {output.brief(change['after'], width)}"
    before, after = (json.dumps(change[side], ensure_ascii=False) for side in ("before", "after"))
    if width and max(len(before), len(after)) > width:
        # Show long texts from where they differ, or both would be cut to the same words.
        alike = next((i for i, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), 0)
        if (start := alike - width // 3) > 3:
            before, after = f"...{before[start:]}", f"...{after[start:]}"
    return f"{path}{output.line(before, width)} -> {output.line(after, width)}"


def show_changed_contract(name: str, version: int, changes: Sequence[str]) -> None:
    output.say(f"The contract {name} changed, but is still version {version}:")
    for change in changes:
        output.say(f"  {output.line(change)}")
    output.say(f'Give it a new version: @contract("{name}", version={version + 1}, upgrade=...)\n')


def show_rest(hidden: int, indent: str) -> None:
    if hidden > 0:
        output.say(f"{indent}... and {hidden:,} more")
