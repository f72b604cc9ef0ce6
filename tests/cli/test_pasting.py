"""A command that is quoted works as pasted, whatever the ledger and the run are called."""

import re
import shlex

import pytest

from podwall.ledger.location import without_password

LEDGER = ("--ledger", "my shop.db")


def quoted_in(text):
    """As a shell would split them, with a value in place of the blank."""
    found = re.findall(r"(?:: |^  )podwall (.*)$", text, re.MULTILINE)
    commands = (shlex.split(one, comments=True) for one in found)
    return [['"receipt"' if word == "JSON" else word for word in words] for words in commands]


@pytest.mark.parametrize("run", ["Ann's; podwall why $x", "-x"])
def test_the_commands_of_an_outcome_a_page_and_a_refusal_work_on_another_ledger(shop, run):
    stuck = shop("run", "app.py:payment", "9", f"--id={run}", *LEDGER, code=1)
    [page] = shop("inbox", "--json", *LEDGER).json
    assert "shop.db" not in page["text"], "the location is stored"
    resolves = [words for words in quoted_in(stuck.out) if words[0] == "resolve"]
    *in_page, why, _ = quoted_in(shop("inbox", page["id"], *LEDGER).out)
    refused = shop("retry", *LEDGER, "--", run, code=2)
    assert len(resolves) == 3 and resolves == in_page == quoted_in(refused.err)
    assert quoted_in(shop(*why).out)[:3] == resolves
    assert "What follows: The run completes." in shop(*resolves[0]).out


def test_an_error_names_the_ledger(shop):
    shop("run", "app.py:payment", "9", "--id", "payment-1", *LEDGER, code=1)
    [runs] = quoted_in(shop("why", "typo", *LEDGER, code=2).err)
    assert "payment-1" in shop(*runs).out


def test_a_dry_run_says_what_would_follow_and_records_nothing(shop):
    shop("run", "app.py:payment", "9", "--id", "x", code=1)
    before = shop("show", "x", "--json").json
    assert "stuck at pay, which may or may not" in shop("cancel", "x", "--dry-run").out
    found = shop("resolve", "x", "pay", "--not-done", "--dry-run", "--json").json
    assert (found["status"], found["follows"]) == ("stuck", "The run ends as failed.")
    assert "cannot retry 'pay'" in shop("retry", "x", "--dry-run", code=2).err
    assert shop("show", "x", "--json").json == before


def test_a_dismissal_records_who_made_it(shop):
    shop("run", "app.py:payment", "9", "--id", "x", code=1)
    [page] = shop("inbox", "--json").json
    assert (
        shop("inbox", page["id"], "--dismiss", "--by", "desk", "--json").json["closed_by"] == "desk"
    )
    assert "desk dismissed it." in shop("inbox", page["id"]).out


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("postgresql://app:s3cret@db:5433/x?sslmode=require", "app@db:5433/x?sslmode=require"),
        ("postgres://db/x?password=s3cret&sslpassword=s3cret", "db/x"),
        ("host=db password='s3cret too' dbname=x", "?dbname=x&host=db"),
    ],
)
def test_no_password_is_quoted(given, shown):
    assert without_password(given) == f"postgresql://{shown}"


@pytest.mark.servers
def test_on_postgresql_a_quoted_request_needs_no_engine(shop, postgres_url, temporal):
    ledger = ("--ledger", f"{postgres_url}{'&' if '?' in postgres_url else '?'}password=s3cret")
    engine = ("--engine", temporal.url)
    stuck = shop("run", "app.py:payment", "9", "--id", "x", *ledger, *engine, code=1)
    assert "s3cret" not in stuck.out + stuck.err
    shop(*quoted_in(stuck.out)[0])
    shop("worker", "app.py", "--until-idle", *ledger, *engine)
    assert shop("show", "x", "--json", *ledger).json["output"] == "receipt"
