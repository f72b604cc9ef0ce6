"""Runs, inbox entries and breakers as JSON data: the one shape for the CLI and the HTTP API."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from podwall.core.breaker import Circuit, CircuitState
from podwall.core.events import Entry, Progress
from podwall.core.graph import Role
from podwall.core.subcalls import CallMade
from podwall.investigate import costs
from podwall.investigate.debates import debates
from podwall.investigate.transcript import transcripts
from podwall.ledger import breakers, codec, graphs, payloads, runs
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.costs import usage_of
from podwall.ledger.history import History, Version
from podwall.ledger.inbox import Item
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx

View = dict[str, Any]


def timestamp(at: float | None) -> str | None:
    return None if at is None else datetime.fromtimestamp(at, UTC).isoformat("T", "milliseconds")


def outcome(tx: Tx, run: RunSummary) -> View:
    return {
        "id": run.id,
        "status": run.status.value,
        "output": run.output and payloads.data(tx, run.output),
        "error": run.error and codec.plain(run.error),
        "usage": costs.usage(usage_of(tx, run)),
    }


def summary(tx: Tx, run: RunSummary) -> View:
    times = {"created": timestamp(run.created), "updated": timestamp(run.updated)}
    return (
        outcome(tx, run)
        | {"pipeline": run.pipeline, "owner": run.owner}
        | times
        | {"labels": run.labels}
    )


def detail(tx: Tx, history: History) -> View:
    return summary(tx, history.summary) | {
        "versions": [version(tx, one) for one in history.versions],
        "events": [event(tx, entry) for entry in history.entries],
        "debates": [asdict(debate) for debate in debates(tx, history)],
        "loops": loops(tx, history),
    }


def loops(tx: Tx, history: History) -> list[View]:
    """The transcript of each agent loop. A run whose graph has none is not folded for this."""
    has_loop = any(node.role is Role.AGENT for node in history.graph.nodes.values())
    return transcripts(tx, RunAnalysis(history)) if has_loop else []


def version(tx: Tx, sealed: Version) -> View:
    return {
        "version": sealed.version,
        "stage": sealed.stage,
        "parents": list(sealed.parents),
        "data": payloads.data(tx, sealed.digest),
        "step": sealed.step,
        "contract": sealed.contract,
        "fallback": sealed.fallback,
        "digest": sealed.digest,
        "at": timestamp(sealed.at),
    }


def event(tx: Tx, entry: Entry) -> View:
    """The event's own fields, beside those that every event has."""
    view: View = {"seq": entry.seq, "at": timestamp(entry.at), "kind": entry.event.kind}
    view |= {"actor": entry.actor, "revision": entry.revision}
    view |= {key: value for key, value in codec.plain(entry.event).items() if key not in view}
    if isinstance(entry.event, Progress):
        view["data"] = payloads.data(tx, entry.event.digest)
    if isinstance(entry.event, CallMade):
        view["arguments"] = payloads.data(tx, entry.event.arguments())
    if isinstance(view.get("until"), float):
        view["until"] = timestamp(view["until"])
    return view


def inbox_entry(item: Item) -> View:
    return {
        "id": item.id,
        "run": item.run,
        "owner": item.owner,
        "kind": item.kind,
        "text": item.text,
        "opened": timestamp(item.opened),
        "until": timestamp(item.until),
        "closed_by": item.closed_by,
    }


def inbox_detail(tx: Tx, item: Item) -> View:
    """With a question's values, its answer's JSON Schema, and the `tool` that it would approve."""
    about, schema, tool = [payloads.shown(tx, value) for value in item.about], None, None
    if item.kind == "question" and item.run:
        graph = graphs.get(tx, runs.get(tx, item.run).graph).graph
        node = graph.node_of(item.subject)
        schema = graph.contracts[node.contract or ""].schema
        tool = about[0]["tool"] if node.role is Role.APPROVAL else None
    return inbox_entry(item) | {"about": about, "schema": schema, "tool": tool}


def breaker(name: str, circuit: Circuit) -> View:
    return {
        "name": name,
        "state": circuit.position.value,
        "failures": circuit.failures,
        "until": None if circuit.position is CircuitState.CLOSED else timestamp(circuit.until),
    }


def breaker_change(change: breakers.BreakerChange) -> View:
    when = timestamp(change.at)
    return {"state": change.position.value, "at": when, "actor": change.actor, "run": change.run}
