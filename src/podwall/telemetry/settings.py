"""The standard OTEL_* settings that the SDK leaves to the program. It reads the rest itself."""

import logging
import os
import sys
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.sdk.resources import Resource

from podwall.base.errors import InputError
from podwall.telemetry.environment import exporters_of

_CLOSE_TIMEOUT = 3.0
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def exporters(signal: str) -> list[Any]:
    reader = logging.getLogger("opentelemetry.util.re")
    reader.addFilter(_without_the_header)
    try:
        return [_exporter(signal, name) for name in exporters_of(signal)]
    finally:
        reader.removeFilter(_without_the_header)


def _without_the_header(record: logging.LogRecord) -> bool:
    """The SDK quotes a header that it cannot read, and most headers hold a token."""
    record.msg = "A header in OTEL_EXPORTER_OTLP_*HEADERS is left out: write name=value, unquoted."
    record.args = ()
    return True


def resource(worker: str) -> Resource:
    given = Resource.create()
    own = {"podwall.worker": worker}  # so that two workers' counters are two series
    if str(given.attributes.get("service.name")).startswith("unknown_service"):
        own["service.name"] = "podwall"
    return given.merge(Resource(own))


def wants_payloads() -> bool:
    said = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return said.strip().lower() in ("true", "span_only", "span_and_event")


def close_timeout() -> float:
    """Seconds that a closing worker waits for a collector that accepts nothing."""
    try:
        return float(_otlp("TRACES", "TIMEOUT") or _CLOSE_TIMEOUT)
    except ValueError:  # the exporter warns of it
        return _CLOSE_TIMEOUT


def _otlp(signal: str, setting: str) -> str:
    own, general = f"OTEL_EXPORTER_OTLP_{signal}_{setting}", f"OTEL_EXPORTER_OTLP_{setting}"
    return (os.environ.get(own) or os.environ.get(general) or "").strip()


def _exporter(signal: str, name: str) -> Any:
    if name == "otlp":
        protocol = _otlp(signal, "PROTOCOL") or "http/protobuf"
        if protocol not in _OTLP:
            raise InputError(f"The OTLP protocol is {' or '.join(_OTLP)}, not {protocol!r:.60}.")
        name = _OTLP[protocol]
    for point in entry_points(group=f"opentelemetry_{signal.lower()}_exporter", name=name):
        # Standard output may be promised to JSON.
        return point.load()(out=sys.stderr) if name == "console" else point.load()()
    package = f"opentelemetry-exporter-{name.replace('_', '-')}"
    raise InputError(f"There is no exporter {name!r:.60}. Is {package:.100} installed?")
