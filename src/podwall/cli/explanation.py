"""What `why` found, on one screen: the verdict first, and what to type last."""

from collections.abc import Callable, Sequence
from datetime import datetime

from podwall.base.text import duration
from podwall.cli.findings import WIDTH, show_inputs, show_rest, when
from podwall.cli.output import brief, command, count, line, on_ledger, say, table
from podwall.investigate import costs, wording
from podwall.investigate.views import View
from podwall.ledger.loops import BOOKKEEPING

_ROWS, _STEPS, _CAUSES, _TRACE_LINES = 6, 24, 2, 9

_SETTLED = ("not_done", "undone", "undone_by_hand", "reused", "landed")


class Explanation:
    """With `whole`, no list is cut short."""

    def __init__(self, found: View, *, whole: bool = False) -> None:
        self._found, self._whole = found, whole
        self._is_cut = False

    def show(self) -> None:
        found = self._found
        self._headline()
        for number, cause in enumerate(self._first(found["causes"], _CAUSES)):
            self._cause(cause, "And" if number else "Cause")
        if not self._whole and found["causes"][_CAUSES:]:
            others = ", ".join(cause["step"] for cause in found["causes"][_CAUSES:])
            say(f"\nAlso at: {line(others, WIDTH)}")
        rejected_first = sorted(found["pods"], key=lambda pod: pod["accepted"] is not False)
        for pod in self._first(rejected_first, _CAUSES):
            self._pod(pod)
        if not self._whole and found["pods"][_CAUSES:]:
            say(f"\n... and {count(len(found['pods']) - _CAUSES, 'more debate')}")
        self._section("Waiting", found["waiting"], _waiting)
        self._tool_calls()
        self._section("Fallbacks", found["fallbacks"], _fallback)
        self._section("Breakers", found["breakers"], _breaker)
        for breaker in found["breakers"][:_ROWS]:
            for cause in [change["cause"] for change in breaker["changes"] if change["cause"]][-1:]:
                say(line(f"  {breaker['name']} opened on: {cause}", 2 * WIDTH))
        self._section("People", found["requests"][::-1], _request)
        urgent_first = sorted(found["effects"], key=lambda effect: effect["state"] in _SETTLED)
        self._section("Effects", urgent_first, _effect)
        late = [page for page in found["pages"] if page["cause"].startswith("late:")]
        self._section("Late results", late, lambda page: [line(page["text"].split("\n")[0], 300)])
        self._section("Records", found["records"], _record)
        self._steps()
        self._next()

    def _first(self, items: Sequence[View], most: int) -> Sequence[View]:
        self._is_cut |= not self._whole and len(items) > most
        return items if self._whole else items[:most]

    def _section(
        self, title: str, items: Sequence[View], row: Callable[[View], Sequence[object]]
    ) -> None:
        if items:
            shown = self._first(items, _ROWS)
            say(f"\n{title}")
            table((), map(row, shown), "  ")
            show_rest(len(items) - len(shown), "  ")

    def _headline(self) -> None:
        found = self._found
        verdict, leftovers = wording.verdict(found), wording.leftovers(found)
        say(line(f"Run '{found['id']}' {verdict}. {leftovers}".rstrip()))
        began, changed = (datetime.fromisoformat(found[key]) for key in ("created", "updated"))
        if found["status"] in ("completed", "failed", "cancelled"):
            since = f"took {duration((changed - began).total_seconds())}"
        else:
            since = f"{found['status']} since {when(found['updated'])}"
        owner = f"Owner: {found['owner']}. Pipeline {found['pipeline']}"
        say(line(f"{owner}, started {when(found['created'])}, {since}."))
        if found["usage"]["tokens"]:
            say(f"Its model calls used {costs.in_words(found['usage'])}.")
        if links := found["links"]:
            pairs = (f"{name.replace('_', ' ')}: {value}" for name, value in links.items())
            say(line("; ".join(pairs).replace("forked", "Forked", 1), 3 * WIDTH))

    def _cause(self, cause: View, title: str) -> None:
        say(f"\n{title}: {line(wording.cause_title(cause))}")
        if call := cause["call"]:
            say(f"  In {wording.call_origin(call)}: {self._call(call)}")
        message = on_ledger(cause["message"]).splitlines()
        for text in message if self._whole else message[:_ROWS]:
            say(f"  {line(text, None if self._whole else 6 * WIDTH)}")
        if cause["traceback"]:
            self._traceback(cause["traceback"])
        for one in cause["fallbacks"]:
            failed = f"  Its fallback {one['step']} failed too: {on_ledger(one['message'])}"
            say(line(failed, 3 * WIDTH))
        for reason in self._first(cause["refused"][::-1], _CAUSES):
            say(line(f"  A value that was given is refused: {reason}", 3 * WIDTH))
        if cause["inputs"] and not cause["tool"]:  # a tool's are its name and its arguments
            say("  Inputs")
            show_inputs(cause["inputs"], "    ", None if self._whole else _ROWS)
        if attempts := cause["attempts"]:
            shown = self._first(attempts[::-1], _ROWS)[::-1]
            say("  Attempts" + (f", the last of {len(attempts)}" if attempts[len(shown) :] else ""))
            table((), (_attempt(one, cause) for one in shown), "    ")

    def _tool_calls(self) -> None:
        causes = [cause["call"] for cause in self._found["causes"]]
        calls = [call for call in self._found["tool_calls"] if call not in causes]
        shown = self._first(sorted(calls, key=lambda call: call["state"] == "refused"), _ROWS)
        if shown:
            say("\nTool calls that went wrong")
        for call in shown:
            say(f"  In {wording.call_origin(call)}: {self._call(call)}")
            state = wording.call_state(call) + (", and the model was told" if call["told"] else "")
            said = ": ".join(filter(None, (state, wording.call_reason(call))))
            say(f"    {line(said, None if self._whole else 2 * WIDTH)}")
        show_rest(len(calls) - len(shown), "  ")

    def _call(self, call: View) -> str:
        return wording.tool_call(call, None) if self._whole else line(wording.tool_call(call), 300)

    def _traceback(self, text: str) -> None:
        lines = text.splitlines()
        if not self._whole:
            # The message is shown already, and the lines of carets only point into the source.
            frames = [n for n, one in enumerate(lines) if one.startswith('  File "')]
            lines = lines[: frames[-1] + 2] if frames else []
            lines = [one for one in lines[1:] if one.strip(" ~^")]
            self._is_cut |= len(lines) > _TRACE_LINES
            lines = ["  ...", *lines[1 - _TRACE_LINES :]] if lines[_TRACE_LINES:] else lines
        for one in lines:
            say(f"  {line(one, None if self._whole else 2 * WIDTH)}")

    def _pod(self, pod: View) -> None:
        say(f"\nPod {line(pod['step'])}: {line(wording.ruling(pod), 3 * WIDTH)}")
        if pod["detail"]:
            say(f"  {line(pod['detail'], 3 * WIDTH)}")
        used = f"{count(pod['rounds'], 'round')}, {costs.in_words(pod)}"
        say(f"  Owner: {line(pod['owner'])}. {used}.")
        for failure in pod["failures"]:
            say(line(f"  {failure['member']} failed: {failure['message']}", 2 * WIDTH))
        for position in pod["positions"]:
            self._position(position, " (minority)" if position in pod["minority"] else "")
        given_up = {one["member"]: one for one in pod["minority"] if one not in pod["positions"]}
        for position in given_up.values():
            self._position(position, f" (minority, in round {position['round']})")
        for change in self._first(pod["changes"], _ROWS):
            new = ", ".join(change["new_evidence"])
            grounds = f"on new evidence: {new}" if new else "WITHOUT NEW EVIDENCE"
            moved = f"from {line(change['before'], 40)} to {line(change['after'], 40)}"
            say(line(f"  {change['member']} changed {moved} in round {change['round']}, {grounds}"))

    def _position(self, position: View, note: str) -> None:
        width = None if self._whole else WIDTH
        say(f"  {line(position['member'])}{note}: {brief(position['verdict'], width)}")
        for claim in self._first(position["claims"], 2):
            say(f"    {line(claim['statement'], width)}")
            for cited in self._first(claim["evidence"], 2):
                text = "NO SUCH EVIDENCE" if cited["text"] is None else cited["text"]
                say("      " + line(f"[{cited['id']}] {text}", width))
        if self._whole:
            say(f"    Dissent: {line(position['dissent'])}")

    def _steps(self) -> None:
        steps = self._found["steps"]
        if not self._whole and (self._found["causes"] or wording.rejected(self._found)):
            self._is_cut = True
            return
        say("\nSteps")
        if not self._whole:
            every, steps = steps, [step for step in steps if not _is_bookkeeping(step)]
            self._is_cut |= len(steps) < len(every)
        rows = [_step(step) for step in steps]
        if len(self._first(steps, _STEPS)) < len(steps):
            gap = ("...", f"{len(rows) - _STEPS:,} more", "", "", "")
            rows = [*rows[: _STEPS // 2], gap, *rows[-_STEPS // 2 :]]
        table(("made", "step", "from", "took", "result"), rows, "  ")

    def _next(self) -> None:
        suggestions = list(self._found["next"])
        if self._is_cut:
            whole = command("why", self._found["id"], options=["--all"])
            suggestions.append(
                {"command": whole, "reason": "to see every step, and nothing cut short"}
            )
        if suggestions:
            say("\nNext")
        for suggestion in suggestions:
            say(f"  {line(on_ledger(suggestion['command']))}  # {line(suggestion['reason'])}")
            if follows := suggestion.get("follows"):
                say(f"    # {line(follows)}")


def _attempt(attempt: View, cause: View) -> Sequence[object]:
    ending = attempt["kind"] or attempt["outcome"]
    if attempt["message"] not in (None, cause["message"]):
        ending = line(attempt["message"], WIDTH // 2)
    took = "" if attempt["seconds"] is None else duration(attempt["seconds"])
    who = f"worker {attempt['worker']}, revision {attempt['revision']}"
    return attempt["attempt"], when(attempt["began"], date=False), took, ending, who


def _waiting(wait: View) -> Sequence[object]:
    until = f"until {when(wait['until'])}" if wait["until"] else "with no deadline"
    what = {
        "question": f"asks {wait['owner']}, {until}: {wait['text']}",
        "signal": f"awaits the signal '{wait['text']}', {until}",
        "backoff": f"backs off {until}, after: {wait['text']}",
    }
    call = f" The call: {wording.tool_call(wait['call'])}" if wait["call"] else ""
    return wait["step"], line(what[wait["kind"]] + call, 2 * WIDTH)


def _fallback(one: View) -> Sequence[object]:
    served = wording.served(one)
    if origin := one["origin"]:
        served += f" (v{origin['version']} of run {origin['run']})"
    cause = "its breaker was open" if one["kind"] == "breaker_open" else one["message"]
    return one["step"], served, line(f"because: {cause}", WIDTH - 20)


def _breaker(one: View) -> Sequence[object]:
    now = f"now {one['state'].replace('_', '-')}"
    if one["state"] == "open":
        now += f", next probe from {when(one['until'], date=False)}"
    elif one["state"] == "closed" and one["failures"]:
        now += f", {count(one['failures'], 'failure')} in a row"
    verbs = {"open": "opened", "half_open": "probed", "closed": "closed"}
    changes = (
        f"{verbs[change['state']]} {when(change['at'], date=False)} by "
        + (f"run {change['run']}" if change["run"] else change["actor"])
        for change in one["changes"]
    )
    return one["name"], now, "; ".join(changes)


def _request(one: View) -> Sequence[object]:
    return when(one["at"]), wording.request(one)


def _effect(one: View) -> Sequence[object]:
    result = "no result" if one["version"] is None else f"v{one['version']}"
    key = f"key {one['key']}" if one["key"] else ""
    return wording.step_name(one), wording.effect(one), result, key


def _record(one: View) -> Sequence[object]:
    verb = "wrote" if one["written"] else "read"
    version = f"version {one['version']}" if one["version"] else "which had no value"
    return one["step"], f"{verb} {one['name']}[{one['key']}], {version}"


def _is_bookkeeping(step: View) -> bool:
    return step["role"] in BOOKKEEPING and step["outcome"] == "sealed"


def _step(step: View) -> Sequence[object]:
    result = step["detail"]
    if step["outcome"] != "sealed":
        result = f"{step['outcome']} {result}".replace("failed ", "failed: ", 1)
    took = "" if step["seconds"] is None or step["version"] == 0 else duration(step["seconds"])
    if step["origin"]:
        took = "reused"
    elif step["attempts"] > 1:
        took += f" (x{step['attempts']})"
    inputs = " ".join(f"v{number}" for number in step["inputs"][:5])
    made = "" if step["version"] is None else f"v{step['version']}"
    inputs += " ..." * (len(step["inputs"]) > 5)
    return made, wording.step_name(step), inputs, took, line(result, 56)
