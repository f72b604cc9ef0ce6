"""Agent loops and their approvals, in a terminal.

A model's text is hostile. Each line that podwall writes begins with its own words, and whatever
runs on to a further line is wrapped here and marked with a bar, so it cannot pass for one of them.
"""

import shutil
import textwrap
from collections.abc import Sequence

from podwall.base.text import literal, name
from podwall.cli import output
from podwall.investigate import wording
from podwall.investigate.views import View

_WIDEST, _NARROWEST = 120, 20
_TEXT_LINES, _VALUE_LINES, _ARGUMENT_LINES = 8, 2, 12


def show_loops(loops: Sequence[View], *, whole: bool) -> None:
    printer = _Printer({loop["step"]: loop for loop in loops}, whole)
    for loop in loops:
        if loop["inside"] is None:
            output.say()
            printer.loop(loop, "")


def show_approval(item: View) -> None:
    [call] = item["about"]
    output.say("Before it")
    for turn in call["turns"]:
        _block(f"  {turn['from']}:".ljust(9), turn["text"], _TEXT_LINES)
    for title, values in (
        ("Given by the run", call.get("given")),
        ("Arguments", call["arguments"]),
    ):
        if values is not None:
            output.say(f"\n{title}" + ("" if values else ": none"))
        for key, value in (values or {}).items():
            _block(f"  {name(key)}: ", literal(value), _ARGUMENT_LINES, "    ", is_exact=True)
    output.say()


def _block(
    label: str, text: str, most: int | None, indent: str | None = None, *, is_exact: bool = False
) -> None:
    """Text after its label, on at most `most` lines. Unless it `is_exact`, it breaks at spaces."""
    from rich.cells import chop_cells

    bar = (" " * (len(label) - 2) if indent is None else indent) + "| "
    columns = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
    width = max(columns - max(len(label), len(bar)), _NARROWEST)
    rows: list[str] = []
    for line in text[: most and (most + 1) * width].split("\n"):
        flat = output.line(line)
        pieces = [flat] if is_exact else textwrap.wrap(flat, width, break_on_hyphens=False)
        rows += [row for piece in pieces for row in chop_cells(piece, width)] or [""]
    for number, row in enumerate(rows[:most]):
        output.say((bar if number else label) + row)
    if most and (len(rows) > most or len(text) > (most + 1) * width):
        output.say(f"{bar[:-2]}[cut short: it has {len(text):,} characters]")


class _Printer:
    def __init__(self, loops: dict[str, View], whole: bool) -> None:
        self._loops, self._whole = loops, whole

    def loop(self, loop: View, indent: str) -> None:
        output.say(f"{indent}Agent loop {loop['step']}: {wording.loop_totals(loop)}")
        indent += "  "
        if loop["prompt"] is not None:
            self._say(indent, "Prompt", loop["prompt"], _TEXT_LINES)
        for reply in loop["replies"]:
            self._reply(reply, indent)
        if loop["state"] == "done":
            self._say(indent, "Output", literal(loop["output"]), _TEXT_LINES)
        elif loop["error"]:
            self._say(indent, "Failed", loop["error"]["message"], _TEXT_LINES)

    def _reply(self, reply: View, indent: str) -> None:
        state = "" if reply["state"] == "done" else f": {reply['state']}"
        output.say(f"{indent}Reply {reply['number']}{state}")
        indent += "  "
        if reply["error"]:
            self._say(indent, "error", reply["error"]["message"], _TEXT_LINES)
        if reply["thinking"] and self._whole:
            self._say(indent, "thinks", reply["thinking"], _TEXT_LINES)
        if reply["text"]:
            self._say(indent, "says", reply["text"], _TEXT_LINES)
        for call in reply["calls"]:
            written = wording.tool_call(call, None if self._whole else _WIDEST)
            self._say(indent, "calls", written, _TEXT_LINES)
            self._call(call, indent + "  ")
        if reply["output_refused"] is not None:
            self._say(indent, "output refused", reply["output_refused"], _VALUE_LINES)

    def _call(self, call: View, indent: str) -> None:
        if call["proposed"] is not None:
            self._say(indent, "the model wrote", literal(call["proposed"]), _VALUE_LINES)
        if (approval := call["approval"]) and approval["approved"]:
            self._say(indent, wording.approval(approval), approval["note"], _VALUE_LINES)
        for step in call["loops"]:
            self.loop(self._loops[step], indent)
        if call["state"] == "done":
            label = "result" if call["version"] is None else f"result v{call['version']}"
            self._say(indent, label, literal(call["result"]), _VALUE_LINES)
        elif call["state"] == "waiting":
            see = output.command("inbox", call["approval"]["question"])
            output.say(indent + output.line(f"{wording.call_state(call)}. See: {see}"))
        else:
            self._say(indent, wording.call_state(call), wording.call_reason(call), _VALUE_LINES)
        for effect in call["effects"]:
            output.say(
                indent + output.line(f"effect of {effect['step']}: {wording.effect(effect)}")
            )

    def _say(self, indent: str, label: str, text: str, most: int) -> None:
        label = indent + output.line(label)
        if text:
            _block(f"{label}: ", text, None if self._whole else most, indent + "  ")
        else:
            output.say(label)
