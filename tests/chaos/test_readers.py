"""However a file or a message is damaged, its reader gives a result or an error of ours."""

import base64
import json
from pathlib import Path

import pytest

from examples.triage import junit
from podwall import Choreography, Pod, PodwallError, Runtime, stage
from podwall.cli.batch import read_batch
from podwall.define.contracts import Contract
from podwall.ledger.bus import messages
from podwall.paths.readers.sources import read_log
from podwall.paths.report import report_on
from podwall.work.bus.cloudevents import BrokerMessage
from tests.chaos.mutations import mutants
from tests.cli.test_batch import Order
from tests.examples.test_triage_reports import REPORT
from tests.pods.triage import Verdict, accept, member


def batch(path):
    assert read_batch(str(path), Contract.of(Order)).rows


def log(path):
    assert report_on(read_log([str(path)]))


def exit_contract(path):
    code = {"members": [member("a")], "verdict": Verdict, "default": Verdict.UNKNOWN}
    assert Pod.from_yaml(path, checkpoint=accept, **code)


def lines(*items):
    return "\n".join(map(json.dumps, items))


def span(number, agent):
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent}
    return {
        "traceId": "t",
        "spanId": f"s{number}",
        "parentSpanId": f"s{number - 1}" if number else "",
        "name": agent,
        "startTimeUnixNano": str(number),
        "endTimeUnixNano": str(9 - number),
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
    }


def flat_span(number, agent):
    return {
        "context": {"trace_id": "t", "span_id": f"s{number}"},
        "parent_id": f"s{number - 1}" if number else None,
        "name": agent,
        "start_time": f"2025-03-01T10:00:0{number}Z",
        "attributes": {"openinference.span.kind": "AGENT"},
    }


ORDER = {"order_id": "7", "units": 2, "price": "1.50", "due": "2025-03-01", "tags": ["a"]}
MESSAGES = [
    {"run_id": "r", "ts": "2025-03-01T10:00:00Z", "from": "a", "to": ["b", "c"]},
    {"run_id": 2, "ts": 1.5, "from": "b", "to": "a"},
]
SPANS = [span(0, "a"), span(1, "b"), span(2, "c")]
TURNS = [{"source": name, "type": "TextMessage", "content": "Hi"} for name in "abc"]
SOUND = {
    "batch.csv": (
        batch,
        'order_id,units,size,weight,price,due,gift,tags\n7,2,large,1.5,2.50,2025-03-01,true,"[]"\n',
    ),
    "batch.jsonl": (batch, lines(ORDER, ORDER)),
    "batch.json": (batch, json.dumps([ORDER, ORDER])),
    "log.csv": (log, "run_id,ts,from,to\nr,1,a,b\nr,2025-03-01T10:00:00Z,b,c\nq,1.5,a,c\n"),
    "log.jsonl": (log, lines(*MESSAGES)),
    "otlp.json": (log, lines({"resourceSpans": [{"scopeSpans": [{"spans": SPANS}]}]})),
    "spans.json": (log, json.dumps([flat_span(0, "a"), flat_span(1, "b")], indent=1)),
    "autogen.json": (log, lines({"messages": TURNS})),
    "junit.xml": (junit.read, REPORT.format(encoding="utf-8")),
    "pod.yaml": (exit_contract, (Path(__file__).parents[1] / "pods/contract.yaml").read_text()),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_damaged_file_is_read_or_refused_in_a_short_message(name, tmp_path):
    (read, sound), path = SOUND[name], tmp_path / name
    path.write_text(sound)
    read(path)
    refused = 0
    for mutant in mutants(sound.encode(), name):
        path.write_bytes(mutant)
        try:
            read(path)
        except PodwallError as error:
            refused += 1
            assert len(str(error)) < 3000, mutant[:300]
        except Exception as error:
            error.add_note(f"The file began: {mutant[:600]!r}")
            raise
    assert refused


EVENT = {
    "specversion": "1.0",
    "id": "ID",
    "source": "/till",
    "correlationid": "c",
    "causationid": "b",
    "hops": 1,
    "dataversion": 1,
    "partversions": '{"Part": 2}',
    "traceparent": f"00-{'a' * 32}-{'b' * 16}-01",
    "tracestate": "a=b",
}
BODY = json.dumps(ORDER).encode()


def structured(text):
    return text, {}


def binary(text):
    pairs = (line.partition(":") for line in text.decode(errors="replace").split("\n"))
    return BODY, {name: value for name, _, value in pairs}


LETTERS = {
    "structured": (structured, json.dumps(EVENT | {"data": ORDER})),
    "base64": (structured, json.dumps(EVENT | {"data_base64": base64.b64encode(BODY).decode()})),
    "binary": (binary, "\n".join(f"ce-{name}:{value}" for name, value in EVENT.items())),
    "bare": (structured, BODY.decode()),
}


@stage
async def take(order: Order) -> None: ...


@pytest.mark.parametrize("mode", LETTERS)
async def test_a_damaged_message_is_delivered_or_dead_with_a_short_reason(mode):
    (parts_of, sound), shop = LETTERS[mode], Choreography("shop", stages=[take])
    async with Runtime(":memory:") as runtime:  # it serves nothing, so deliveries stay pending
        publisher, ledger = runtime._worker.publisher, runtime._worker.ledger
        await publisher.subscribe(shop)
        for number, text in enumerate([sound.encode(), *mutants(sound.encode(), mode)]):
            message = BrokerMessage(str(number), *parts_of(text.replace(b"ID", b"e%d" % number)))
            try:
                await publisher.receive(shop, "Order", message)
            except Exception as error:
                error.add_note(f"The message began: {text[:600]!r}")
                raise
            assert number or not await ledger.read(messages.dead)
        dead = await ledger.read(messages.dead)
    assert dead
    assert [each.failure.message[:300] for each in dead if len(each.failure.message) > 3000] == []
