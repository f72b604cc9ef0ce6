"""Which exporters the environment asks for. It loads nothing of OpenTelemetry."""

import os


def exporters_of(signal: str) -> list[str]:
    """The names of the exporters for TRACES or METRICS. An endpoint alone means OTLP."""
    env = os.environ
    if env.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    endpoints = (f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    names = env.get(f"OTEL_{signal}_EXPORTER") or ("otlp" if any(map(env.get, endpoints)) else "")
    return [name for name in names.lower().replace(",", " ").split() if name != "none"]
