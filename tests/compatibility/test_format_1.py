"""A ledger that the first release wrote opens whole, and its open runs finish."""

BEFORE = {
    "paid": "completed",
    "declined": "failed",
    "doubt": "stuck",
    "asks": "waiting",
    "waits": "waiting",
    "accepted": "completed",
    "rejected": "completed",
    "forked": "completed",
    "half-undone": "compensating",
    "mid-debate": "running",
}


def runs_of(podwall):
    return {run["id"]: run for run in podwall("runs", "--json").json if run["id"] in BEFORE}


def calls_in(podwall, name):
    return [tuple(line.split()) for line in (podwall.folder / name).read_text().splitlines()]


def test_it_reads_as_it_was_written(podwall):
    assert podwall("verify", "--json").json["runs"] == len(BEFORE) + 2  # and two deliveries
    runs = runs_of(podwall)
    assert {name: run["status"] for name, run in runs.items()} == BEFORE
    assert runs["paid"]["output"] == {"total": 30}
    assert runs["declined"]["error"]["message"] == "The card was declined."
    assert runs["rejected"]["output"]["reason"] == "unsigned"
    assert "changed from" in podwall("show", "accepted").out
    assert podwall("breakers", "tax", "--json").json["state"] == "open"
    assert len(podwall("dead-letters", "--json").json) == 1
    assert podwall("check", "app.py", "--json").json["ok"]


def test_an_effect_of_one_of_its_runs_can_be_kept(podwall):
    podwall("cancel", "doubt")
    podwall("resolve", "doubt", "pay", "--result", '{"total": 7}')
    podwall("worker", "app.py", "--until-idle")
    podwall("resolve", "doubt", "pay", "--keep")
    podwall("worker", "app.py", "--until-idle")
    assert runs_of(podwall)["doubt"]["status"] == "cancelled"
    assert podwall("verify", "--json").json["ok"]


def test_its_open_runs_finish_and_repeat_nothing_that_was_sealed(podwall):
    [question] = podwall("inbox", "--owner=sales", "--json").json
    podwall("answer", question["id"], "5")
    podwall("signal", "waits", "arrived", '"at the door"')
    podwall("resolve", "doubt", "pay", "--result", '{"total": 7}')
    podwall("worker", "app.py", "--until-idle")

    runs = runs_of(podwall)
    assert runs["asks"]["output"] == {"total": 25}
    assert runs["waits"]["output"] == "at the door"
    assert runs["doubt"]["output"] == {"total": 7}
    assert runs["half-undone"]["status"] == "failed"
    outcome = runs["mid-debate"]["output"]
    assert (outcome["accepted"], outcome["verdict"], outcome["rounds_used"]) == (True, True, 2)
    calls, before = calls_in(podwall, "calls.log"), calls_in(podwall, "calls-before.log")
    names = sorted(name for _, name, _ in calls if name != "clerk-2")  # it raced with the kill
    assert names == ["auditor-2", "book", "pay", "release"]
    repeated = {name for run, name, key in calls if (run, name, key) in before}
    assert repeated >= {"release", "auditor-2"}, "an attempt after the upgrade has another key"
    assert podwall("verify", "--json").json["ok"]


def test_its_tokens_are_reported_alike_before_and_after_the_migration(podwall):
    def costs():
        usages = {name: run["usage"] for name, run in runs_of(podwall).items()}
        return usages, [podwall("costs", "--by", by, "--json").json for by in ("stage", "customer")]

    usages, (by_stage, by_label) = before = costs()
    assert usages["accepted"]["tokens"] > 0 and usages["accepted"]["dollars"] is None
    assert usages["paid"] == {"tokens": 0, "dollars": "0"}
    total = sum(usage["tokens"] for usage in usages.values())
    assert total == sum(line["tokens"] for line in by_stage) == by_label[0]["tokens"]
    podwall("signal", "waits", "arrived", '"at the door"')
    assert costs() == before
    assert podwall("verify", "--json").json["ok"]


def test_one_of_its_runs_is_erased_with_its_fork(podwall):
    original = podwall("why", "forked", "--json").json["links"]["forked_from"]
    planned = podwall("erase", "--run", original, "--dry-run", "--json").json
    erased = podwall("erase", "--run", original, "--by", "privacy", "--json").json
    assert (erased["runs"], erased) == (2, planned | {"dry_run": False})
    assert runs_of(podwall).keys() == BEFORE.keys() - {original, "forked"}
    assert podwall("verify", "--json").json["ok"]
    assert "privacy" in podwall("erase", "--history").out


def test_a_worker_prunes_as_it_goes(podwall):
    podwall("worker", "app.py", "--until-idle", "--keep", "1s")
    assert {"paid", "accepted"}.isdisjoint(runs_of(podwall))
    assert podwall("verify", "--json").json["ok"]
