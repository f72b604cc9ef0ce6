"""Switching telemetry on and off, and collectors that let a worker down."""

import subprocess
import sys

import pytest

from podwall import Choreography
from podwall.ledger.database import UnavailableError
from podwall.ledger.journal import OpenRun
from tests.cli.shell import ROOT
from tests.conformance.effects import bystander
from tests.conformance.site import until
from tests.tracing.test_traces import Order, bill, post


def test_without_a_setting_nothing_of_opentelemetry_is_loaded():
    script = """
import sys
from podwall import Runtime
from tests.conformance.effects import bystander
with Runtime(":memory:") as runtime:
    assert runtime.run_sync(bystander, 1).output == 1
print([name for name in sys.modules if "opentelemetry" in name or ".otel" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"


async def test_the_standard_settings_apply(site, collector, settings):
    settings(SERVICE_NAME="loans", RESOURCE_ATTRIBUTES="team=credit", EXPORTER_OTLP_HEADERS="k=v")
    async with site.runtime() as runtime:
        await runtime.run(bystander, 0)
    resource = collector.spans[0].resource
    assert (resource["service.name"], resource["team"]) == ("loans", "credit")
    asked = {(path, headers["k"]) for path, headers, _ in collector.requests}
    assert asked == {("/v1/traces", "v"), ("/v1/metrics", "v")}


@pytest.mark.parametrize(
    ("setting", "paths"),
    [
        ({"SDK_DISABLED": "true"}, set()),
        ({"METRICS_EXPORTER": "none"}, {"/v1/traces"}),
        ({"TRACES_EXPORTER": "none"}, {"/v1/metrics"}),
        ({"TRACES_SAMPLER": "always_off"}, {"/v1/metrics"}),
    ],
)
async def test_each_signal_can_be_switched_off(site, collector, settings, setting, paths):
    settings(**setting)
    async with site.runtime() as runtime:
        await runtime.run(bystander, 0)
    assert {path for path, _, _ in collector.requests} == paths


async def test_a_sampler_keeps_or_drops_whole_traces_also_of_events(site, collector, settings):
    settings(TRACES_SAMPLER="parentbased_traceidratio", TRACES_SAMPLER_ARG=0.5)
    async with site.runtime(Choreography("shop", owner="desk", stages=[bill, post])) as runtime:
        for number in range(20):
            await runtime.publish(Order(units=1), id=f"e{number}")
        await runtime.idle()
    kept = len(collector.named("publish Order"))
    assert 0 < kept < 20 and len(collector.spans) == 5 * kept


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"EXPORTER_OTLP_PROTOCOL": "pigeon"}, "not 'pigeon'"),
        ({"TRACES_EXPORTER": "zipkin_json"}, "opentelemetry-exporter-zipkin-json"),
    ],
)
async def test_a_bad_setting_is_a_warning(site, collector, settings, caplog, setting, cause):
    settings(**setting)
    async with site.runtime() as runtime:
        assert (await runtime.run(bystander, 1)).output == 1
    assert cause in caplog.text and not collector.requests


async def test_a_missing_extra_is_a_warning(site, collector, monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith("podwall.telemetry")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    async with site.runtime() as runtime:
        assert (await runtime.run(bystander, 1)).output == 1
    assert "install podwall[otel]" in caplog.text


async def test_runs_go_on_while_the_collector_hangs_and_are_sent_after(site, collector):
    collector.open.clear()
    async with site.runtime() as runtime:
        await runtime.run(bystander, 0)
        await until(lambda: collector.requests)
        assert [(await runtime.run(bystander, n)).output for n in range(5)] == list(range(5))
        assert not collector.spans
        collector.open.set()
    assert len(collector.named("bystander")) == 6


@pytest.mark.parametrize("fault", ["hangs", "refuses"])
async def test_a_worker_leaves_although_the_collector_takes_nothing(
    site, collector, settings, fault
):
    settings(EXPORTER_OTLP_TIMEOUT=0.3)
    collector.status = 503
    if fault == "hangs":
        collector.open.clear()
    async with site.runtime() as runtime:
        assert (await runtime.run(bystander, 1)).output == 1
        await until(lambda: collector.requests)
    assert not collector.spans


async def test_a_commit_that_is_rolled_back_is_not_counted(site, collector, monkeypatch):
    append, faults = OpenRun.append, [UnavailableError("The disk is full")]

    def fail_once_at_the_end(run, *arguments, **options):
        append(run, *arguments, **options)
        if run.state.ended and faults:
            raise faults.pop()

    monkeypatch.setattr(OpenRun, "append", fail_once_at_the_end)
    async with site.runtime() as runtime:
        await runtime.run(bystander, 0)
    assert not faults and collector.total("podwall.runs", status="completed") == 1
    assert collector.tree() == [("bystander", ["same"] * 3)]


async def test_a_miswritten_header_is_reported_without_its_token(site, collector, settings, caplog):
    settings(EXPORTER_OTLP_HEADERS="Authorization: Bearer hunter2")
    async with site.runtime() as runtime:
        await runtime.run(bystander, 0)
    assert "write name=value" in caplog.text and "hunter2" not in caplog.text
