"""OpenTelemetry traces and metrics, made from the ledger's events.

No span is held in memory while its work goes on. When a run ends, waits or is stuck, the worker
that wrote this reads what happened since the last such point, and sends it. So a trace is whole
even if the workers that did the work are dead, and it is the same on every engine.
"""

import logging

from podwall.base.extras import needs_extra
from podwall.ledger.store import Ledger
from podwall.telemetry.environment import exporters_of
from podwall.work.tracing import Tracing

_log = logging.getLogger("podwall")


def open_tracing(ledger: Ledger, worker: str) -> Tracing | None:
    """None unless the settings ask for it. Only then is OpenTelemetry loaded."""
    if not (exporters_of("TRACES") or exporters_of("METRICS")):
        return None
    # Platforms put these settings on every process, so bad ones must not stop a worker.
    try:
        with needs_extra("otel", "OpenTelemetry"):
            from podwall.telemetry.telemetry import Telemetry
        return Telemetry(ledger, worker)
    except Exception as error:
        _log.warning("No traces or metrics are sent. %s", error)
        return None
