"""`podwall check`."""

import os
from dataclasses import asdict

from podwall.base.errors import NotFoundError
from podwall.choreography import rules
from podwall.cli import output
from podwall.cli.app import load
from podwall.cli.findings import show_changed_contract
from podwall.cli.options import AppName, Json, Ledger, reading
from podwall.define.choreography import Choreography, programs_of
from podwall.define.program import Program
from podwall.define.schedule import Schedule
from podwall.investigate import deploys
from podwall.ledger import schedules
from podwall.ledger.bus import messages
from podwall.ledger.sql import Tx


async def check(app: AppName, ledger: Ledger = None, as_json: Json = False) -> int:
    """Tell, before a deploy, whether this code fits what the ledger holds. It changes nothing.

    It exits with 1 if the code would strand an unfinished run, or if a contract's schema changed
    incompatibly under the same version. It warns of events that nobody takes, and of cycles.
    """
    loaded = load(app)
    served = loaded.served()
    programs = [program for each in served for program in programs_of(each)]
    own = {each.name: each._spec for each in served if isinstance(each, Choreography)}
    wirings = own
    if ledger is None:
        async with loaded.settings() as settings:
            ledger = settings.get("ledger")
    try:
        with reading(ledger) as tx:
            findings = deploys.check(tx, programs)
            wirings = messages.specs(tx) | own
            findings.warnings += _dropped_schedules(tx, loaded.schedules(), programs)
    except NotFoundError as error:
        if ledger or os.environ.get("PODWALL_LEDGER"):
            raise  # a mistyped name must not pass for a safe deploy
        findings = deploys.Findings(warnings=[str(error)])
    findings.warnings += rules.warnings(list(own.values()), list(wirings.values()))
    if as_json:
        output.emit({"ok": findings.ok} | asdict(findings))
    else:
        _show(findings)
    return 0 if findings.ok else 1


def _dropped_schedules(tx: Tx, own: list[Schedule], programs: list[Program]) -> list[str]:
    names, pipelines = {one.name for one in own}, {one.outline.name for one in programs}
    return [
        f"The schedule '{spec.name}' of '{spec.pipeline}' is gone from this code."
        for state in schedules.all_schedules(tx)
        if (spec := state.spec).name not in names and spec.pipeline in pipelines
        if schedules.servers(tx, state)
    ]


def _show(findings: deploys.Findings) -> None:
    for changed in findings.contracts:
        show_changed_contract(changed.contract, changed.version, changed.changes)
    if findings.stranded:
        output.say(f"This code would strand {output.count(len(findings.stranded), 'run')}:")
        rows = [
            (s.run, s.status, s.error.stage, _cause(s.error.message)) for s in findings.stranded
        ]
        output.table(("run", "status", "stage", "cause"), rows, indent="  ")
        output.say(
            "Let them end first, keep a worker on the earlier code, or make this code fit: "
            "stage(name=) keeps a stage's name, and upgrade= reads older data.\n"
        )
    for warning in findings.warnings:
        output.say(f"Warning: {warning}")
    unfinished = output.count(findings.runs, "unfinished run")
    output.say(f"{'Safe' if findings.ok else 'Not safe'} to deploy. Checked {unfinished}.")


def _cause(message: str) -> str:
    """The message without its advice, which only suits a run that is stranded already."""
    return message.rpartition(" Start a worker ")[0] or message
