"""Flaky-test triage: a failed test is quarantined only if it both passes and fails at HEAD.

    pip install 'podwall[triage]' pytest
    python demo.py shop                      # a git repository with a regression and a flaky test
    podwall run app.py:triage shop/job.json --id build-1
    podwall inbox                            # a page for the test that stays red
    podwall show build-1                     # the evidence, the debates and the wall's decisions

TRIAGE_OWNER is who gets paged. The members are rule-based, unless TRIAGE_MODEL names a model.
pytest_quarantine.py lets pytest use the list.
"""

import os
from datetime import timedelta

import junit
import logs
import members
import quarantine_list
import repository
import reruns
from cases import Case, Checkout, History, Job, Reproduction, Suspect, Triaged, Verdict
from checkpoint import proven_flaky
from quarantine_list import Entry

from podwall import (
    Artifact,
    Budget,
    Failure,
    Outcome,
    Pod,
    Ref,
    branch,
    context,
    each,
    pipeline,
    recover,
    stage,
)

OWNER = os.environ.get("TRIAGE_OWNER") or "ci-oncall"
MODEL = os.environ.get("TRIAGE_MODEL")


@stage
def open_checkout(job: Job) -> Checkout:
    ours = [job.report, job.history, job.repo / quarantine_list.NAME]
    return Checkout(
        folder=job.repo,
        base=repository.base_of(job.repo, job.base),
        ours=[path for path in ours if path],
        rerun=job.rerun,
        runs=job.runs,
        timeout=job.timeout,
    )


@stage
def read_report(job: Job) -> list[Suspect]:
    names = junit.Names(repository.pytest_files(job.repo), job.repo.parts[1:])
    suspects: dict[str, Suspect] = {}
    for result in junit.read_all(job.report, but=job.history):
        if result.status == "failed" and (test := names.of(result)) not in suspects:
            log = logs.normalised(result.log)
            suspects[test] = Suspect(test=test, group=result.group, name=result.name, log=log)
    return list(suspects.values())


@stage
def look_up_history(job: Job, suspects: list[Suspect]) -> list[Suspect]:
    """An earlier report that cannot be read is named in the evidence, and stops nothing."""
    if job.history is None:
        return suspects
    counts, unreadable = junit.tally(job.history, but=job.report)
    for suspect in suspects:
        passed, failed = (counts[suspect.group, suspect.name, s] for s in ("passed", "failed"))
        suspect.history = History(passed=passed, failed=failed, unreadable=unreadable[:5])
    return suspects


@stage
def read_diff(checkout: Checkout, suspect: Suspect) -> list[Artifact]:
    return repository.hunks(checkout.folder, checkout.base, first=suspect.mentions)


# One at a time: tests that share a port or a database would make each other look flaky.
@stage(concurrency=1, timeout=timedelta(days=1))
async def reproduce(checkout: Checkout, suspect: Suspect) -> Reproduction:
    return await reruns.reproduce(checkout, suspect)


@stage
def build_case(
    checkout: Checkout,
    suspect: Suspect,
    diff: list[Artifact] | None,
    reproduction: Reproduction | None,
) -> Case:
    return Case.of(suspect, repository.head(checkout.folder), diff or [], reproduction)


debate = Pod(
    "flaky_triage",
    owner=OWNER,
    members=members.of_model(MODEL) if MODEL else members.RULE_BASED,
    verdict=Verdict,
    budget=Budget(tokens=100_000, seconds=300, rounds=3),
    checkpoint=proven_flaky,
    default=Verdict.UNKNOWN,
)


def is_flaky(outcome: Outcome[Verdict]) -> bool:
    return outcome.verdict is Verdict.FLAKY


def list_of(checkout: Checkout) -> quarantine_list.QuarantineList:
    lock = repository.own_folder(checkout.folder) / "quarantine.lock"
    return quarantine_list.QuarantineList(checkout.folder / quarantine_list.NAME, lock)


def lift_quarantine(result: Triaged | None, checkout: Checkout) -> None:
    list_of(checkout).remove(context().key)


@stage(compensate=lift_quarantine)
def quarantine(checkout: Checkout, case: Case, outcome: Outcome[Verdict]) -> Triaged:
    entry = Entry(
        test=case.test,
        owner=outcome.owner,
        run=context().run_id,
        evidence=case.reruns.text,
        key=context().key,
    )
    list_of(checkout).add(entry)
    return Triaged(test=case.test, quarantined=True, reason="flaky")


@stage
def leave_red(suspect: Suspect, outcome: Outcome[Verdict]) -> Triaged:
    return Triaged(test=suspect.test, quarantined=False, reason=outcome.reason or outcome.verdict)


@stage
def report_trouble(suspect: Suspect, failure: Failure) -> Triaged:
    reason = f"{failure.stage} failed: {failure.message}"
    return Triaged(test=suspect.test, quarantined=False, reason=reason)


def judge(checkout: Ref[Checkout], suspect: Ref[Suspect]) -> Ref[Triaged]:
    diff = read_diff.or_skip()(checkout, suspect)
    case = build_case(checkout, suspect, diff, reproduce.or_skip()(checkout, suspect))
    outcome = debate(case)
    return branch(
        is_flaky,
        outcome,
        then=lambda: quarantine(checkout, case, outcome),
        otherwise=lambda: leave_red(suspect, outcome),
    )


@pipeline(owner=OWNER)
def triage(job: Ref[Job]) -> Ref[list[Triaged]]:
    checkout = open_checkout(job)

    def one_test(suspect: Ref[Suspect]) -> Ref[Triaged]:
        return recover(
            lambda: judge(checkout, suspect),
            otherwise=lambda failure: report_trouble(suspect, failure),
        )

    return each(look_up_history(job, read_report.after(checkout)(job)), one_test, concurrency=4)
