"""The words for what `why` and `trace` found, which the terminal and the console share."""

import json
from collections import Counter
from collections.abc import Sequence

from podwall.base.text import count, literal, name
from podwall.investigate.traces import NEVER_PUBLISHED, NO_SUBSCRIBER
from podwall.investigate.views import View
from podwall.ledger.analysis import listing

EFFECTS = {
    "running": "running now",
    "landed": "landed",
    "in_doubt": "IN DOUBT",
    "not_done": "not done",
    "undoing": "being undone",
    "undo_failed": "NOT UNDONE",
    "undone": "undone",
    "undone_by_hand": "undone by hand",
    "kept": "kept",
    "reused": "reused from the original run",
}
_CAUSE_TITLES = {
    "compensation": "the compensation of {step} failed",
    "in_doubt": "{step} cannot be undone, and may or may not have happened",
    "incompatible": "no worker has code that fits {step}",
    "exception": "{step} raised",
    "timeout": "{step} timed out",
    "contract": "{step} met a broken contract",
    "breaker_open": "{step} met an open breaker",
    "limit": "{step} reached a limit",
    "crash": "{step} kept killing its worker",
}
_SETTLED_TITLES = {
    "not_done": "{step} gave no result, and a person found that it never happened",
    "undone": "{step} gave no result, and a person has undone it by hand",
}
FIRST_VOTES = {
    "agreed": "agreed at once",
    "confirmed": "confirmed by debate",
    "changed": "changed by debate",
    "tied": "tied, and settled by debate",
}
_EVENT_STATUSES = {
    NEVER_PUBLISHED: "never published",
    NO_SUBSCRIBER: "published, with no subscriber",
    "pending": "not yet consumed",
    "consumed": "consumed",
    "dead": "dead",
    "discarded": "dead, and discarded",
    "refused": "refused, since its correlation was closed",
}
_BROKER = {
    "unsent": "not yet sent to the broker",
    "sent": "sent to the broker",
    "received": "from the broker",
}
_REFUSERS = {"contract": "its contract", "check": "its check"}
_CALL_STATES = {
    "checking": "being checked",
    "in_doubt": "IN DOUBT",
    "no_step": "left to a capability of the agent, and not on record",
    "not_made": "not made",
    "output": "given as the output",
}
_REQUESTS = {
    "answered": "answered",
    "signalled": "gave the signal",
    "cancel_requested": "cancelled the run",
    "retry_requested": "asked for a retry",
    "resolved": "resolved",
    "forked": "started this fork",
    "set": "set the result of",
}


def verdict(found: View) -> str:
    """The end of a sentence that begins "This run". `found` is what `why.why` returns."""
    status, error = found["status"], found["error"]
    if status == "completed":
        caught = sum(one["served"].startswith("caught:") for one in found["fallbacks"])
        fell_back = len(found["fallbacks"]) - caught
        refused = rejected(found)
        numbers = {"fallback": fell_back, "caught failure": caught, "rejected verdict": refused}
        numbers["failed tool call"] = sum(one["state"] == "failed" for one in found["tool_calls"])
        numbers["kept effect"] = sum(effect["state"] == "kept" for effect in found["effects"])
        caveats = [number and count(number, what) for what, number in numbers.items()]
        return "completed" + (f", with {text}" if (text := _joined(caveats)) else "")
    if status == "stuck" and all(
        cause["stage"] != error["stage"] or cause["kind"] != error["kind"] or cause["finding"]
        for cause in found["causes"]
    ):
        why = "its correlation was closed" if "closed_by" in found["links"] else "it was cancelled"
        why = f"{step_name(found['causes'][0])} failed" if found["causes"] else why
        return f"is stuck: {why} after {error['stage']}, which cannot be undone"
    if status == "waiting":
        first = found["waiting"][0]
        return "is waiting for " + (first["owner"] or f"the signal '{first['text']}'")
    if found["queued"]:
        return f"is queued, and waits for {found['queued']['text']}"
    if found["rate_wait"] and found["status"] == "running":
        return f"is running, and waits for {found['rate_wait']['text']}"
    if status == "compensating":
        return "is being undone" + (f", since {error['stage']} failed" if error else "")
    verb = {"failed": "failed", "cancelled": "was cancelled"}.get(status, f"is {status}")
    return verb + (f" at {step_name(found['causes'][-1])}" if found["causes"] else "")


def cause_title(cause: View) -> str:
    title = _SETTLED_TITLES.get(cause["finding"]) or _CAUSE_TITLES[cause["kind"]]
    return title.format(step=step_name(cause))


def step_name(one: View) -> str:
    """A step's id. That of an agent's own tool does not say which tool, so its name comes first."""
    return f"{one['tool']} ({one['step']})" if one["tool"] else str(one["step"])


def effect(one: View) -> str:
    state = EFFECTS[one["state"]]
    if one["irreversible"] and one["state"] == "landed":
        return f"{state}, cannot be undone"
    return f"{state} by {one['kept_by']}, and stands" if one["kept_by"] else state


def loop_totals(loop: View) -> str:
    replies = loop["replies"]
    calls = sum(call["state"] != "output" for reply in replies for call in reply["calls"])
    tokens = count(sum(reply["tokens"] for reply in replies), "token")
    requests = f"{len(replies):,} of at most {count(loop['at_most'], 'request')}"
    return f"{requests}, {count(calls, 'tool call')}, {tokens}"


def tool_call(call: View, width: int | None = 60) -> str:
    """As `tool(key=value)`. Each value is cut at `width`, so that a long one hides no other."""

    def value(data: object) -> str:
        text = literal(data)
        return text if width is None or len(text) <= width else f"{text[:width]}..."

    arguments = call["arguments"]
    if not isinstance(arguments, dict):
        return f"{name(call['tool'])}({value(arguments)})"
    pairs = (f"{name(key)}={value(data)}" for key, data in arguments.items())
    return f"{name(call['tool'])}({', '.join(pairs)})"


def call_origin(call: View) -> str:
    return f"reply {call['reply']} of {call['loop']}"


def call_state(call: View) -> str:
    if call["state"] == "waiting" or call["refused_by"] in ("person", "silence"):
        return approval(call["approval"])
    if call["refused_by"]:
        return f"refused by {_REFUSERS[call['refused_by']]}"
    return _CALL_STATES.get(call["state"]) or str(call["state"])


def call_reason(call: View) -> str:
    return str(call["reason"] or (call["error"] or {}).get("message", ""))


def approval(one: View) -> str:
    if one["approved"] is None:
        return f"waits for the approval of {one['owner']}"
    if one["timed_out"]:
        return f"refused by the silence of {one['owner']}"
    verb = "approved" if one["approved"] else "refused"
    return f"{verb} by {one['by']}" if one["by"] else f"{verb} in the original run"


def rejected(found: View) -> int:
    return sum(pod["accepted"] is False for pod in found["pods"])


def ruling(pod: View) -> str:
    proposed = json.dumps(pod["proposed"], ensure_ascii=False)
    proposed = proposed if len(proposed) <= 60 else proposed[:57] + "..."
    checkpoint = f"checkpoint {pod['checkpoint']}"
    if pod["accepted"] is None:
        return "undecided"
    if pod["accepted"]:
        return f"{checkpoint} accepted {proposed}"
    if pod["rejected_by"] == "checkpoint":
        return f"{checkpoint} rejected {proposed}: {pod['reason']}"
    return f"the wall rejected, before {checkpoint} could judge: {pod['reason']}"


def _joined(parts: Sequence[object]) -> str:
    return " and ".join(str(part) for part in parts if part)


def leftovers(found: View) -> str:
    """A sentence on the effects that a run has undone or left standing, or an empty string."""
    states = Counter(effect["state"] for effect in found["effects"])
    if any(page["cause"].startswith("late:") for page in found["pages"]):
        return "A result came late, so an effect may stand."
    if found["status"] in ("failed", "cancelled"):
        undone = states["undone"] + states["undone_by_hand"]
        if standing := states["landed"] + states["kept"]:
            return f"Effects: {undone:,} undone, and {standing:,} STILL STANDING."
        return f"{count(undone, 'effect')} undone, none left." if undone else "Nothing to undo."
    if found["status"] in ("stuck", "compensating"):
        standing = states["landed"] + states["kept"] + states["undo_failed"] + states["undoing"]
        doubtful = states["in_doubt"] + states["running"]
        parts = [standing and f"{standing:,} standing", doubtful and f"{doubtful:,} in doubt"]
        return f"Effects: {text}." if (text := _joined(parts)) else ""
    return ""


def served(one: View) -> str:
    """What stood in for a stage that failed."""
    way, _, other = one["served"].partition(":")
    return {
        "use": f"{other} stood in",
        "skip": "skipped",
        "cached": "cached result",
        "ask": "asked a person",
        "recover": f"caught {one['stage']}",
        "caught": f"caught by {other}",
    }[way]


def request(one: View) -> str:
    if one["finding"] == "keep":
        return f"{one['by']} let the effect of {one['about']} stand"
    finding = f" as {one['finding'].replace('_', ' ')}" if one["finding"] else ""
    refused = ", but the value was refused" if one["refused"] else ""
    if one["took_cancel_back"]:
        return f"{one['by']} asked for a retry, which took the cancellation back"
    return f"{one['by']} {_REQUESTS[one['kind']]} {one['about'] or ''}{finding}{refused}"


def event_fate(event: View) -> str:
    words = [_EVENT_STATUSES[event["status"]]]
    if event["broker"]:
        words[0] += " here" * (event["status"] == NO_SUBSCRIBER)
        words.append(_BROKER[event["broker"]])
    if again := event["duplicates"]:
        words.append(f"delivered {'twice' if again == 1 else f'{again + 1} times'} and dropped")
    return "; ".join(words)


def delivery_fate(delivery: View) -> str:
    status = delivery["status"]
    text = _EVENT_STATUSES[status]
    if delivery["discarded_by"]:
        text += f" by {delivery['discarded_by']}"
    elif status == "pending" and not delivery["served"]:
        text += ", and no worker serves it"
    elif status == "pending":
        text += ", queued" if delivery["unclaimed"] else f", its run is {delivery['run_status']}"
    return text + (f" (try {delivery['tries']})" if delivery["tries"] > 1 else "")


def undoing(closed: View) -> str:
    kept = f" A person let the effect of {listing(closed['kept'])} stand." if closed["kept"] else ""
    return _undoing(closed) + kept


def _undoing(closed: View) -> str:
    if not closed["settled"]:
        return "What was done will be undone once its running deliveries have ended."
    if closed["undo"] is None:
        return "There was nothing to undo."
    if closed["kept"] and closed["undo_status"] == "cancelled":
        return "The rest has been undone."
    words = {"cancelled": "has been undone", None: "has been undone", "stuck": "is not all undone"}
    words["completed"] = "has been kept: a person retried the undo run at an irreversible stage"
    return f"What was done {words.get(closed['undo_status'], 'is being undone')}."
