"""The only way into quarantine. It reads what the spine measured, never what a member reports."""

from cases import Case, Verdict

from podwall import Proposal

MOSTLY = 0.8  # a test that fails more than this share of its reruns is broken, if not always


def proven_flaky(proposal: Proposal[Verdict], case: Case) -> str | None:
    """Every test that stays red needs a person, so all else is rejected, which pages the owner."""

    def reject(reason: str, why: str) -> str:
        return f"{reason}\n{case.test} stays red: {why}. {case.reruns.text}"

    seen = case.reproduction
    if seen is None or not (seen.passed or seen.failed):
        return reject("consensus_without_evidence", "no rerun ran it")
    if seen.commit != case.head:
        return reject("repro_on_stale_commit", f"HEAD has moved on to {case.head[:12]}")
    if seen.uncommitted:
        return reject("repro_on_stale_commit", f"not committed: {', '.join(seen.uncommitted)}")
    if not seen.passed:
        return reject("not_nondeterministic", "it fails every time")
    if not seen.failed:
        return reject("not_nondeterministic", "the failure was not reproduced")
    if seen.failed > MOSTLY * (seen.passed + seen.failed):
        return reject("mostly_failing", f"it fails more than {MOSTLY:.0%} of the time")
    if proposal.verdict is Verdict.BROKEN:
        return reject("judged_broken", "the members hold that the code is at fault")
    if proposal.verdict is not Verdict.FLAKY:
        return reject("undecided", "the members could not tell")
    return None
