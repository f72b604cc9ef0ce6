"""What an operator does to runs, with a worker that comes afterwards."""

import os

from tests.cli.shell import ROOT, calls

ASKING = ("run", "app.py:orders", '{"units": 5, "fate": "ask"}', "--id", "x")


def carried_on(shop):
    shop("worker", "app.py", "--until-idle")
    return shop("show", "x", "--json").json


def test_a_wrong_answer_is_refused_and_the_first_right_one_wins(shop):
    assert "It asks manager: How many?" in shop(*ASKING, code=3).out
    [question] = shop("inbox", "--json").json
    assert """'{"units": INTEGER, "note"?: "TEXT"}'""" in shop("inbox", question["id"]).out
    assert "field 'units'" in shop("answer", question["id"], '{"units": "few"}', code=2).err
    accepted = shop("answer", question["id"], '{"units": 2}', "--by", "night-shift")
    assert "No worker serves 'orders'" in accepted.out
    shop("answer", question["id"], '{"units": 9}', code=2)
    run = carried_on(shop)
    assert (run["status"], run["output"]["units"]) == ("completed", 2)
    assert [e["actor"] for e in run["events"] if e["kind"] == "answered"] == ["night-shift"]


def test_a_cancelled_run_whose_undo_fails_is_stuck_until_it_is_retried(shop):
    shop(*ASKING, code=3)
    shop.write("no-undo", "")
    assert shop("cancel", "x", "--json").json["status"] == "compensating"
    log = shop("worker", "app.py", "--until-idle")
    assert "is stuck at pack (compensation)" in log.err and "1 stuck" in log.out
    (shop.folder / "no-undo").unlink()
    shop("retry", "x")
    assert carried_on(shop)["status"] == "cancelled" and calls(shop, "unpack") == ["x"]


def test_a_payment_in_doubt_takes_the_result_that_a_person_found(shop):
    assert "podwall resolve x pay" in shop("run", "app.py:payment", "9", "--id", "x", code=1).out
    assert "--not-done" in shop("resolve", "x", "pay", code=2).err
    shop("resolve", "x", "pay", "--result", '"receipt 7"')
    assert carried_on(shop)["output"] == "receipt 7" and calls(shop, "pay") == ["x"]


def test_effects_that_are_kept_stand_and_the_rest_is_undone(podwall):
    podwall.write("app.py", "from tests.mailing import mailing")
    podwall.env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "src")])
    stuck = podwall("run", "app.py:mailing", "[1, 2]", "--id", "x", code=1).out
    assert "To let it stand, and undo the rest: podwall resolve x 'send[" in stuck
    assert "podwall resolve x send --keep" in podwall("why", "x").out
    assert "with one of" in podwall("resolve", "x", "send", "--keep", "--undone", code=2).err
    follows = "What send[0], send[1] did stands. A worker undoes hold. The run ends as failed."
    assert follows in podwall("resolve", "x", "send", "--keep", "--dry-run").out
    assert podwall("show", "x", "--json").json["status"] == "stuck"
    assert follows in podwall("resolve", "x", "send", "--keep", "--by", "ann").out
    assert carried_on(podwall)["status"] == "failed"
    assert "ann let the effect of send[0], send[1] stand" in podwall("show", "x").out
    explained = podwall("why", "x").out
    assert "Effects: 1 undone, and 2 STILL STANDING." in explained
    assert explained.count("kept by ann, and stands") == 2


def test_a_signal_reaches_the_run_that_waits(shop):
    shop("run", "app.py:delivery", "1", "--id", "x", code=3)
    shop("signal", "x", "arrived", "-4")
    assert carried_on(shop)["output"] == -4


def test_pages_are_dismissed_by_id_or_all_together_but_questions_stay(shop):
    rows = "".join(f'{{"units": 1, "fate": "{fate}"}}\n' for fate in ["fail"] * 3 + ["ask"])
    shop("run", "app.py:orders", "-", stdin=rows, code=1)
    page = next(item for item in shop("inbox", "--json").json if item["kind"] == "page")
    shop("inbox", page["id"], "--dismiss")
    assert shop("inbox", "--dismiss", "--all").out == "Closed 2 pages.\n"
    assert [item["kind"] for item in shop("inbox", "--json").json] == ["question"]


def test_check_exits_with_1_and_names_what_the_new_code_breaks(shop):
    shop(*ASKING, code=3)
    assert "Safe to deploy. Checked 1 unfinished run." in shop("check", "app.py").out
    code = (shop.folder / "app.py").read_text()
    shop.write("next.py", code.replace('note: str = ""', "carrier: str"))
    found = shop("check", "next.py", "--json", code=1).json
    assert [run["run"] for run in found["stranded"]] == ["x"]
    changes = ["field 'carrier' is new and required"]
    assert found["contracts"] == [{"contract": "Verdict", "version": 1, "changes": changes}]
    assert "no ledger" in shop("check", "app.py", "--ledger", "typo.db", code=2).err


def test_offered_commands_name_the_ledger_that_was_given(shop):
    ledger = ("--ledger", "my shop.db")
    fork = ("fork", "app.py", "x", "--from", "ship", "--force")
    for words in [ASKING, fork, ("inbox",), ("show", "x"), ("why", "x"), ("cancel", "x")]:
        result = shop(*words, *ledger, code=None)
        offers = [line for line in (result.out + result.err).splitlines() if "podwall " in line]
        assert offers and all(" --ledger 'my shop.db'" in line for line in offers), words


def test_no_request_rounds_a_decimal(podwall):
    podwall.write(
        "app.py",
        """
        from decimal import Decimal
        from podwall import Ref, ask, pipeline, wait_for
        @pipeline(owner="desk")
        def sale(offer: Ref[Decimal]) -> Ref[Decimal]:
            wait_for("bid", Decimal)
            return ask("desk", "How much?", offer, answer=Decimal)
        """,
    )
    podwall("run", "app.py", "1", "--id", "x", code=3)
    [question] = podwall("inbox", "--json").json
    long = "12345678901234567.89"
    fork = podwall("fork", "app.py", "x", "--from", "input", "--set", long, "--id", "y", code=3)
    assert podwall("show", "y", "--json").json["versions"][0]["data"] == long, fork.err
    for words in [("answer", question["id"]), ("signal", "x", "bid")]:
        assert "would lose digits" in podwall(*words, long, code=2).err
