"""A ledger of the second format opens whole, and its open runs finish."""

from tests.compatibility.test_format_1 import calls_in


def test_it_reads_as_it_was_written_and_its_open_runs_finish(on_format_2):
    podwall = on_format_2

    def runs():
        return {run["id"].partition("@")[0]: run for run in podwall("runs", "--json").json}

    statuses = {"first": "completed", "asks": "waiting", "behind": "queued", "closing": "waiting"}
    assert {name: run["status"] for name, run in runs().items()} == statuses
    assert len(podwall("runs", "--label=shop=1", "--json").json) == 3
    assert podwall("schedules", "closing", "--json").json["paused_by"] == "books"
    assert [user["name"] for user in podwall("users", "--json").json] == ["boss"]
    assert podwall("costs", "--json").json[0]["runs"] == 3  # with the one that was erased
    assert "been erased" in podwall("show", "erased", code=2).err

    for question in podwall("inbox", "--json").json:
        podwall(
            "answer",
            question["id"],
            '{"approved": true}' if question["owner"] == "boss" else "true",
        )
    podwall("worker", "app.py", "--until-idle")
    ended = runs()
    assert {run["status"] for run in ended.values()} == {"completed"}
    assert ended["behind"]["output"].startswith("So far: 5, 500, 7. In all 512 euros")
    assert not {*calls_in(podwall, "calls.log")} & {*calls_in(podwall, "calls-before.log")}
    assert podwall("verify", "--json").json["ok"]
