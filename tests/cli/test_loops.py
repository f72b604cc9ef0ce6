"""An agent loop's transcript and its approvals, in a terminal."""

import asyncio
import shlex

import pytest

from podwall import Runtime
from tests.looped import TICKET, answer, eventful, hostile


@pytest.fixture
def loops(podwall):
    async def record():
        async with Runtime(podwall.folder / "loops.db", engine="local") as runtime:
            await runtime.run(hostile, TICKET, id="hostile")
            await runtime.run(eventful, TICKET, id="r")
            await answer(runtime, "r", approved=True, note="Lost.")

    asyncio.run(record())
    return lambda *words: podwall(*words, env={"PODWALL_LEDGER": "loops.db", "COLUMNS": "80"})


def test_show_gives_a_transcript_in_place_of_the_steps_and_why_names_the_call(loops):
    shown = loops("show", "r").out
    assert (
        '    calls: refund(amount=500, order="A1", reason="")\n      approved by ann: Lost.\n'
    ) in shown
    assert "        Prompt: Where is A1?\n" in shown
    assert "support.check" not in shown and "support.check" in loops("show", "r", "--all").out
    assert (
        '  In reply 3 of support: refund(amount=7, order="A2", reason="")\n'
        "    failed, and the model was told: ConnectionError: The bank is down\n"
    ) in loops("why", "r").out


def test_a_models_text_passes_for_no_argument_and_no_verdict(loops):
    [question] = loops("inbox", "--owner", "supervisors", "--json").json
    shown, asked = loops("show", "hostile").out, loops("inbox", question["id"]).out
    for text in (shown, asked):
        lines = [line.strip() for line in text.splitlines()]
        assert not [line for line in lines if line.startswith(("approved by", "amount: 1"))]
        assert not {"\x1b", "\u202e"} & {*text} and len(lines) < 100
        assert max(len(line) for line in text.splitlines() if " | " in line) <= 80
    assert '\nArguments\n  amount: 9000\n  order: "A1"\n  reason: "\\", amount=1)\\n' in asked
    assert "[cut short: it has 100,294 characters]" in asked
    [refuse] = [line for line in asked.splitlines() if line.startswith("Refuse it: ")]
    loops(*shlex.split(refuse)[3:], "--by", "bo")
    assert "      refused by bo: TEXT\n" in loops("show", "hostile").out
