"""A real MLflow server takes a trace, gives it back, and scores it."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from podwall.base.trace_context import trace_id
from tests.mlflow_servers import OFFLINE
from tests.models.provider import Provider, Says
from tests.pods.triage import CASE
from tests.tracing.debating import REPLIES, debate_with

pytestmark = pytest.mark.servers

# In a process of its own, since importing mlflow sets up logging and tracing for good.
READER = """
import json, sys
import mlflow
from mlflow.genai.judges import make_judge
from mlflow.genai.scorers import scorer

@scorer
def accepted(trace):
    return trace.search_spans(name="triage")[0].get_attribute("podwall.accepted")

explained = make_judge(
    name="explained",
    instructions="Given the case {{ inputs }}, do the claims in {{ outputs }} support its verdict?",
    feedback_value_type=bool,
    model="openai:/small",
    base_url=sys.argv[2] + "/chat/completions",
)

mlflow.set_experiment(experiment_id=sys.argv[1])
traces = mlflow.search_traces()
scored = mlflow.genai.evaluate(data=traces, scorers=[accepted])
mlflow.genai.evaluate(data=traces[traces.request.notna()], scorers=[explained])
found = {}
for trace in map(mlflow.get_trace, traces.trace_id):
    found[trace.info.trace_id] = {
        "state": trace.info.state,
        "usage": trace.info.token_usage,
        "types": [span.span_type for span in trace.data.spans],
        "spans": len(trace.data.spans),
        "request": json.loads(trace.data.request or "null"),
        "response": json.loads(trace.data.response or "null"),
        "scores": {each.name: each.value for each in trace.info.assessments},
    }
print(json.dumps([scored.metrics, found]))
"""


def refuse(proposal, case):
    return "no"


@pytest.mark.timeout(600)
async def test_mlflow_returns_the_trace_with_usage_and_scores_it(site, settings, mlflow_server):
    import httpx

    url = mlflow_server.url
    made = httpx.post(f"{url}/api/2.0/mlflow/experiments/create", json={"name": "t"}, timeout=90)
    experiment = made.json()["experiment_id"]
    settings(
        EXPORTER_OTLP_TRACES_ENDPOINT=f"{url}/v1/traces",
        EXPORTER_OTLP_TRACES_HEADERS=f"x-mlflow-experiment-id={experiment}",
    )
    for run_id, payloads, options in [("open", True, {}), ("quiet", False, {"checkpoint": refuse})]:
        settings(INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=payloads)
        with closing(Provider(*REPLIES)) as provider:
            async with site.runtime() as runtime:
                await runtime.run(debate_with(provider, **options), CASE, id=run_id)
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with closing(Provider(Says('{"result": true, "rationale": "It cites the log."}'))) as judge:
        env |= OFFLINE | {"MLFLOW_TRACKING_URI": url}
        env |= {"OPENAI_API_KEY": "key", "OPENAI_API_BASE": judge.url, "OPENAI_BASE_URL": judge.url}
        command = [sys.executable, "-c", READER, experiment, judge.url]
        printed = subprocess.check_output(command, env=env, cwd=site.folder, text=True)
    assert "ReadTimeout after 5 s" in json.dumps(judge.requests[-1])
    metrics, found = json.loads(printed.splitlines()[-1])
    opened, quiet = (
        found[f"tr-{trace_id(run_id, site.history(run_id).summary.created, {})}"]
        for run_id in ("open", "quiet")
    )
    for trace in (opened, quiet):
        assert (trace["state"], trace["spans"]) == ("OK", 9)
        assert trace["usage"] == {"input_tokens": 60, "output_tokens": 24, "total_tokens": 84}
        assert {"AGENT", "CHAT_MODEL"} <= set(trace["types"])
    assert (opened["request"], opened["response"]["verdict"]) == (CASE.model_dump(), "flaky")
    assert (quiet["request"], quiet["response"]) == (None, None)
    assert opened["scores"] == {"accepted": True, "explained": True}
    assert (quiet["scores"], metrics) == ({"accepted": False}, {"accepted/mean": 0.5})
