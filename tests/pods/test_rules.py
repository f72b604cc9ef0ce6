"""The wall's rules and the budget's sums, with no engine."""

import pytest

from podwall import BudgetError, Claim
from podwall.core.budget import Account, grant
from podwall.define import wall

EVIDENCE = {"log:17": ["ReadTimeout after 5 s"], "diff": ["+ retry()"]}


@pytest.mark.parametrize(
    ("cited", "quote", "reason"),
    [
        (["log:17"], None, None),
        (["diff", "log:17"], "after 5 s", None),
        ([], None, "missing_evidence"),
        ([""], None, "missing_evidence"),
        ([" \n"], None, "missing_evidence"),
        (["log:18"], None, "unknown_evidence"),
        (["log:17", "log:18"], None, "unknown_evidence"),
        (["diff"], "after 5 s", "unknown_evidence"),
    ],
)
def test_a_claim_cites_and_quotes_only_what_exists(cited, quote, reason):
    claims = [Claim(statement="A timeout", evidence=cited, quote=quote)]
    found = wall.broken_rule(claims, "It may be a race.", EVIDENCE)
    assert (found and found.reason) == reason


def test_a_position_without_claims_has_no_evidence():
    assert wall.broken_rule([], "It may be a race.", EVIDENCE).reason == "missing_evidence"


@pytest.mark.parametrize(
    "dissent",
    [
        *("", " \n", "...", "-", "\u200b", "+1", "None.", "N/A", "null", "I agree", "No dissent."),
        *("I fully agree with the others!", "Nothing to add", "I don\u2019t disagree.", "LGTM"),
        "No objections at this time.",
    ],
)
def test_stock_phrases_are_no_dissent(dissent):
    assert not wall.is_substantive(dissent)


@pytest.mark.parametrize(
    "dissent",
    ["A race.", "None of the reruns passed.", "I agree, but the diff is new.", "可能是竞态"],
)
def test_dissent_that_names_something_counts(dissent):
    assert wall.is_substantive(dissent)


@pytest.mark.parametrize(
    ("stances", "unanimous", "majority"),
    [("aaa", "a", "a"), ("aba", None, "a"), ("aabb", None, None), ("aabc", None, None)],
)
def test_a_majority_is_more_than_half(stances, unanimous, majority):
    assert wall.agreed(stances, majority=False) == unanimous
    assert wall.agreed(stances, majority=True) == majority


def test_a_call_is_clamped_to_the_tightest_account():
    accounts = [Account("pod", 1000, spent=100), Account("run", 5000, spent=4500)]
    assert grant(accounts, least=200, most=800) == 500


def test_a_call_waits_for_what_others_hold_and_is_refused_for_what_is_spent():
    assert grant([Account("pod", 1000, held=600)], least=100, most=600) is None
    with pytest.raises(BudgetError, match="pod has 50 of its 1,000 left"):
        grant([Account("pod", 1000, spent=950)], least=100, most=600)


def test_a_caller_does_not_wait_for_its_own_reservation():
    with pytest.raises(BudgetError):
        grant([Account("pod", 1000, held=600)], least=600, most=600, own=600)
