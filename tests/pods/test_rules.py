"""The wall's rules and the budget's sums, with no engine."""

import pytest

from podwall import BudgetError, Claim
from podwall.core.budget import Account, Cost, Quote, grant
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


CENT = 10**10  # in picodollars


def account(name, tokens=None, dollars=None, spent=0, held=0):
    """Each token has cost a cent."""
    return Account(name, tokens, dollars, Cost(spent, spent * CENT), Cost(held, held * CENT))


def test_a_call_is_clamped_to_the_tightest_account():
    accounts = [account("pod", 1000, spent=100), account("run", 5000, spent=4500)]
    assert grant(accounts, 200, 800, None, Cost()) == 500


def test_dollars_pay_for_the_prompt_and_then_for_as_much_output_as_they_can():
    quote = Quote(prompt=100, for_prompt=100 * CENT, per_token=4 * CENT)
    assert grant([account("run", 5000, "10", spent=99)], 116, 900, quote, Cost()) == 300
    assert grant([account("run", None, "10", held=1)], 116, 900, quote, Cost()) is None
    with pytest.raises(BudgetError, match=r"needs \$1.64, and run has \$1.50 of its \$10.00 left"):
        grant([account("run", None, "10", spent=850)], 116, 900, quote, Cost())


def test_a_call_waits_for_what_others_hold_and_is_refused_for_what_is_spent():
    assert grant([account("pod", 1000, held=600)], 100, 600, None, Cost()) is None
    with pytest.raises(BudgetError, match="pod has 50 of its 1,000 left"):
        grant([account("pod", 1000, spent=950)], 100, 600, None, Cost())


def test_a_caller_does_not_wait_for_its_own_reservation():
    with pytest.raises(BudgetError):
        grant([account("pod", 1000, held=600)], 600, 600, None, own=Cost(600))
