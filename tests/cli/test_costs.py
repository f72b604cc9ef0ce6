"""`podwall costs`, and what the other commands and the console say of money."""

from decimal import Decimal

import pytest

from podwall import Budget, DefinitionError, Rate, Runtime, pipeline
from podwall.core import money

APP = """
    from podwall import *

    @stage
    def translate(text: str) -> str:
        with context().budget.reserve(9000, model=text) as spend:
            spend.used(3000, output=1000, cached=1000)
        return text

    @pipeline(labels=lambda text: {"source": text}, owner="desk")
    def translation(text: Ref[str]) -> Ref[str]:
        return translate(text)

    def reader(note: Artifact, talk: Transcript[bool]) -> Position[bool]:
        with context().budget.reserve(500, model="mine") as spend:
            spend.used(300, output=100)
        claim = Claim(statement="It is a note", evidence=[note.id])
        return Position(verdict=True, claims=[claim], dissent="It may have been mistyped.")

    def accept(proposal: Proposal[bool], note: Artifact) -> str | None:
        return None

    budget = Budget(dollars=0.5, seconds=60, rounds=2)
    panel = Pod(
        "panel", owner="desk", members=[reader], verdict=bool, budget=budget, checkpoint=accept,
        default=False,
    )

    @pipeline(dollars=1)
    def review(note: Ref[Artifact]) -> Ref[Outcome[bool]]:
        return panel(note)

    def runtime():
        return Runtime(prices={"mine": (10, 30)})
"""


BROKEN = """
    from pydantic_ai import Agent
    from pydantic_ai.models.function import FunctionModel

    from podwall import Ref, agent_stage, pipeline

    def reply(messages, info):
        raise TimeoutError

    def prompt(text: str) -> str:
        return text

    writer = agent_stage(Agent(FunctionModel(reply)), name="writer", prompt=prompt)

    @pipeline
    def writing(text: Ref[str]) -> Ref[str]:
        return writer(text)
"""


def test_show_says_how_much_went_to_requests_without_a_reply(podwall):
    podwall.write("app.py", BROKEN)
    run = podwall("run", "app.py", '"Hello"', "--id=a", "--json", code=1).json
    lost = f"gave no reply are charged in full: {run['usage']['tokens']:,} tokens"
    assert lost in podwall("show", "a").out


def test_costs_by_each_key_and_in_the_other_commands(podwall):
    podwall.write("app.py", APP)
    run = podwall("run", "app.py:translation", '"openai:gpt-4o"', "--id=a", "--json").json
    assert run["usage"] == {"tokens": 3000, "dollars": "0.01375"}  # 2.50, 1.25 and 10 a million
    podwall("run", "app.py:translation", '"llama3:8b"', "--id=b")
    podwall("run", "app.py:review", '{"id": "n", "text": "Hello"}', "--id=c")
    assert podwall("costs", "--by=model", "--since=1h", "--json").json == [
        {"key": "gpt-4o", "runs": 1, "tokens": 3000, "dollars": "0.01375"},
        {"key": "mine", "runs": 1, "tokens": 300, "dollars": "0.005"},
        {"key": "llama3:8b", "runs": 1, "tokens": 3000, "dollars": None},
    ]
    keys = [line["key"] for line in podwall("costs", "--by=source", "--json").json]
    assert keys == ["openai:gpt-4o", None, "llama3:8b"]
    table = podwall("costs")
    assert [line.split() for line in table.out.splitlines()] == [
        ["PIPELINE", "RUNS", "TOKENS", "DOLLARS"],
        ["translation", "2", "6,000", "over", "$0.0138"],
        ["review", "1", "300", "$0.005"],
        ["(all)", "6,300", "over", "$0.0188"],
    ]
    assert "3,000 tokens had no price" in table.err
    assert "has the label 'modle'" in podwall("costs", "--by=modle").err
    assert podwall("costs", "--since=0s").out == "No model calls.\n"
    assert "--by takes" in podwall("costs", "--by=", code=2).err
    for command in ("show", "why"):
        assert "3,000 tokens, $0.0138" in podwall(command, "a").out
    assert "300 tokens, $0.005 of $0.50" in podwall("show", "c").out
    assert "mean $0.005, most $0.005 of a budget of $0.50, $0.005 in all" in podwall("pods").out
    replayed = podwall("replay", "app.py", "c", "--json").json
    assert [step["verdict"] for step in replayed["steps"]] == ["same"]  # so it had the prices


@pytest.mark.parametrize(
    ("dollars", "shown"),
    [("0", "$0.00"), ("1234.5", "$1,234.50"), ("0.5", "$0.50"), ("0.99999", "$1.00"),
     ("0.012345", "$0.0123"), ("0.000000000001", "$0.000000000001")],
)  # fmt: skip
def test_an_amount_keeps_its_digits_and_is_shown_with_enough(dollars, shown):
    amount = money.amount(Decimal(dollars))
    assert (money.text(amount), money.shown(amount)) == (dollars, shown)


@pytest.mark.parametrize("amount", [0, -1, float("nan"), float("inf"), "$5", True, 1e30, [1]])
def test_an_amount_that_is_none_is_refused_by_name(amount):
    def nothing() -> None:
        return None

    with pytest.raises(DefinitionError, match=r"Budget\(dollars=\) takes more than 0 dollars"):
        Budget(dollars=amount, seconds=1, rounds=1)
    with pytest.raises(DefinitionError, match=r"pipeline\(dollars=\) takes more than 0 dollars"):
        pipeline(dollars=amount)(nothing)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Budget(seconds=1, rounds=1), "needs tokens= or dollars="),
        (lambda: Rate("r"), "needs per_second= or tokens_per_minute="),
        (lambda: Rate("r", tokens_per_minute=0.5), "whole number"),
        (lambda: Runtime(prices=[1]), "prices= takes"),
        (lambda: Runtime(prices={"m": 3}), r"\(input, output\)"),
        (lambda: Runtime(prices={"m": (1, -1)}), "The price of 'm' takes 0 or more"),
    ],
)
def test_a_mistake_is_named_at_definition(make, message):
    with pytest.raises(DefinitionError, match=message):
        make()
