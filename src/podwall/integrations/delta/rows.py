"""The tables' columns, and a run's rows in them. Users' queries depend on these names."""

import json
from typing import Any, NamedTuple

from podwall.base.trace_context import trace_id
from podwall.core.events import Entry, Progress, RunStarted, Sealed
from podwall.core.graph import Graph
from podwall.core.subcalls import CallMade
from podwall.investigate.costs import usage
from podwall.ledger import codec, payloads
from podwall.ledger.costs import usage_of
from podwall.ledger.history import Version
from podwall.ledger.loops import StageNames
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx

Row = dict[str, Any]

DOLLARS = "decimal(38,12)"


class Column(NamedTuple):
    name: str
    type: str  # as Spark's SQL spells it
    comment: str


_OF_THE_RUN = (
    Column("run_id", "string", "The run."),
    Column("pipeline", "string", "The run's pipeline."),
    Column("trace_id", "string", "The run's OpenTelemetry trace id."),
)
_REVISION = Column("revision", "string", "The revision of the code that wrote it.")

COLUMNS = {
    "events": (
        *_OF_THE_RUN,
        Column("seq", "bigint", "Its place in the run, from 0 and without gaps."),
        Column("recorded_at", "timestamp", "When it entered the ledger."),
        Column("kind", "string", "Such as attempt_started, sealed or status_changed."),
        Column("stage", "string", "The stage that it is about, if any."),
        Column("step", "string", "That use of the stage, with the index of an item or iteration."),
        Column("actor", "string", "The worker or person who acted."),
        _REVISION,
        Column("body", "string", "The event's own fields, as JSON."),
    ),
    "versions": (
        *_OF_THE_RUN,
        Column("version", "bigint", "0 is the run's input."),
        Column("parents", "array<bigint>", "The versions of this run that it was made from."),
        Column("stage", "string", "The stage that made it."),
        Column("step", "string", "That use of the stage, with the index of an item or iteration."),
        Column("contract", "string", "Its type, such as Score@v2."),
        Column("fallback", "string", "The fallback that served, if any."),
        Column("origin_run_id", "string", "The run that a cached or copied value came from."),
        Column("origin_version", "bigint", "Its version in that run."),
        Column("seq", "bigint", "The event that sealed it."),
        Column("recorded_at", "timestamp", "When it was sealed."),
        _REVISION,
        Column("digest", "string", "The SHA-256 of data."),
        Column("data", "string", "The value, as JSON."),
    ),
    "runs": (
        *_OF_THE_RUN,
        Column("owner", "string", "The pipeline's owner."),
        Column("status", "string", "completed, failed or cancelled."),
        Column("started_at", "timestamp", "When it started."),
        Column("ended_at", "timestamp", "When it ended."),
        Column("output_version", "bigint", "The version that holds its output."),
        Column("output", "string", "Its output, as JSON."),
        Column("error_stage", "string", "Where it failed."),
        Column("error_kind", "string", "Such as exception, timeout or contract."),
        Column("error_message", "string", "Why it failed."),
        Column("links", "string", "What caused it, such as an event or a forked run, as JSON."),
        Column("tokens", "bigint", "What its model calls were charged."),
        Column("dollars", DOLLARS, "The same in money. Null if some model had no price."),
    ),
}


def microseconds(at: float) -> int:
    return round(at * 1_000_000)


class RunRows:
    def __init__(
        self, tx: Tx, run: RunSummary, started: RunStarted, graph: Graph, *, with_payloads: bool
    ) -> None:
        self._tx, self._run, self._links = tx, run, started.links
        self._stages = StageNames(tx, run.id, graph)
        self._with_payloads = with_payloads
        trace = trace_id(run.id, run.created, started.links)
        self._common = {"run_id": run.id, "pipeline": run.pipeline, "trace_id": trace}

    def event(self, entry: Entry) -> Row:
        body = codec.plain(entry.event)
        if isinstance(entry.event, Progress) and self._with_payloads:
            body["data"] = payloads.data(self._tx, entry.event.digest)
        if isinstance(entry.event, CallMade) and self._with_payloads:
            body["arguments"] = payloads.data(self._tx, entry.event.arguments())
        return self._common | {
            "seq": entry.seq,
            "recorded_at": microseconds(entry.at),
            "kind": entry.event.kind,
            "stage": self._stages.of(entry),
            "step": body.get("step"),
            "actor": entry.actor,
            "revision": entry.revision,
            "body": json.dumps(body, ensure_ascii=False),
        }

    def version(self, version: Version, sealing: Entry) -> Row:
        origin = sealing.event.origin if isinstance(sealing.event, Sealed) else None
        data = payloads.raw(self._tx, version.digest) if self._with_payloads else None
        return self._common | {
            "version": version.version,
            "parents": version.parents,
            "stage": version.stage,
            "step": version.step,
            "contract": version.contract,
            "fallback": version.fallback,
            "origin_run_id": origin[0] if origin else None,
            "origin_version": origin[1] if origin else None,
            "seq": version.seq,
            "recorded_at": microseconds(version.at),
            "revision": sealing.revision,
            "digest": version.digest,
            "data": data and data.decode(),
        }

    def ended(self) -> Row:
        run, output, error = self._run, self._run.output, self._run.error
        data = payloads.raw(self._tx, output) if output and self._with_payloads else None
        return self._common | {
            "owner": run.owner,
            "status": run.status.value,
            "started_at": microseconds(run.created),
            "ended_at": microseconds(run.updated),
            "output_version": output and output.version,
            "output": data and data.decode(),
            "error_stage": error and error.stage,
            "error_kind": error and error.kind.value,
            "error_message": error and error.message,
            "links": json.dumps(self._links, ensure_ascii=False),
            **usage(usage_of(self._tx, run)),
        }
