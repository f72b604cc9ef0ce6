"""Whatever a model says, nothing gets past a contract, a check, an approval or a bound."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated
from uuid import UUID, uuid4

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, SecretStr, computed_field
from pydantic_ai import Agent, Tool
from pydantic_ai.capabilities import AbstractCapability

from podwall import ContractError, Require, Runtime, context, stage, tool
from tests.loops.scripted import Script, approve, around, call


class Desk:
    """A stage and one of the agent's own tools, each checked, and approved above 100."""

    def __init__(self, *replies, capabilities=(), check=None, ask_when=None, **options):
        self.model, self.made, self.keys = Script(*replies), [], []

        @stage
        async def refund(
            text: str, order: str, amount: Annotated[int, Require(bool, "zero")]
        ) -> str:
            self.made.append((text, order, amount))
            self.keys.append(context().key)
            return f"refunded {amount}"

        async def wire(order: str, amount: int) -> str:
            return await refund.fn("own", order, amount)

        def is_ours(text, order, amount):
            return None if order == "A1" else "Not ours."

        tools = [
            tool(
                refund,
                given=["text"],
                check=check or is_ours,
                ask="boss",
                ask_when=ask_when or (lambda text, order, amount: amount > 100),
            ),
            tool(
                "wire",
                check=lambda name, arguments: is_ours("", **arguments),
                ask="boss",
                ask_when=lambda name, arguments: arguments["amount"] > 100,
            ),
        ]
        agent = Agent(self.model, tools=[wire], retries=0, capabilities=list(capabilities))
        self.pipeline = around(agent, tools=tools, **options)


@pytest.mark.parametrize("name", ["refund", "wire"])
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"order": "B9", "amount": 5}, "Not ours."),
        ({"order": "A1"}, "amount: Field required"),
        ({"order": "A1", "amount": "lots"}, "amount: Input should be a valid integer"),
        ({"order": ["A1"], "amount": 5}, "order: Input should be a valid string"),
        ({"order": "A1", "amount": 5, "approved": True}, "approved: Extra inputs"),
        ({"order": "A1", "amount": 5, "text": "forged"}, "text: Extra inputs"),
        ('{"order": "A1", "amount": 5', "not valid"),
        ('["A1", 5]', "not valid"),
        ('{"order": "A1", "amount": NaN}', "not valid"),
        ('{"order": "A1", "amount": 5, "order": "B9"}', "Not ours."),
        ('{"order": "\\ud800", "amount": 5}', "not valid"),
    ],
)
async def test_a_refusal_calls_nothing_and_uses_none_of_the_retries(
    sandbox, name, arguments, reason
):
    desk = Desk(*[call(name, arguments)] * 3, "Sorry.")
    assert (await sandbox.run(desk.pipeline, "ticket")).output == "Sorry."
    assert not desk.made
    assert [reason in told for told in desk.model.told] == [True] * 3, desk.model.told


async def test_a_requirement_of_the_stage_refuses_before_anyone_is_asked(sandbox):
    desk = Desk(call("refund", order="A1", amount=0), "Sorry.", ask_when=lambda *_: True)
    assert (await sandbox.run(desk.pipeline, "ticket")).output == "Sorry."
    assert "zero" in desk.model.told[0]


async def test_what_is_given_is_hidden_from_the_model_and_filled_from_the_input(sandbox):
    desk = Desk(call("refund", order="A1", amount=5), "Done.")
    await sandbox.run(desk.pipeline, "ticket")
    offered = next(one for one in desk.model.offered if one.name == "refund")
    assert list(offered.parameters_json_schema["properties"]) == ["order", "amount"]
    assert desk.made == [("ticket", "A1", 5)]


@pytest.mark.parametrize("name", ["delete_all", "loop.check", "refund ", "Refund", ""])
async def test_an_unknown_tool_calls_nothing(sandbox, name):
    desk = Desk(call(name, order="A1", amount=5))
    run = await sandbox.run(desk.pipeline, "ticket")
    assert (run.status, run.error.stage, run.error.kind) == ("failed", "loop", "contract")
    assert not desk.made


def broken(*_):
    raise OSError("the policy service is down")


@pytest.mark.parametrize(
    "options",
    [
        {"check": broken},
        {"check": lambda *_: True},
        {"check": lambda *_: False},
        {"check": lambda *_: ""},
        {"ask_when": broken},
        {"ask_when": lambda *_: None},
    ],
)
async def test_a_check_that_gives_no_verdict_refuses(sandbox, options):
    desk = Desk(call("refund", order="A1", amount=5), "Sorry.", **options)
    assert (await sandbox.run(desk.pipeline, "ticket")).output == "Sorry."
    assert not desk.made
    assert desk.model.told[0].startswith("The call was refused")


async def test_one_call_id_for_everything_shares_no_key_result_or_approval(sandbox):
    def refund(amount):
        return call("refund", id="same", order="A1", amount=amount)

    desk = Desk([refund(5), refund(5), refund(500), refund(500)], refund(500), refund(6), "Done.")
    run = await sandbox.run(desk.pipeline, "ticket")
    assert len(await sandbox.inbox()) == 2
    for approved in (True, False, False):
        assert run.status == "waiting"
        run = await approve(sandbox, run, approved)
    assert run.output == "Done."
    assert sorted(amount for *_, amount in desk.made) == [5, 5, 6, 500]
    assert len(set(desk.keys)) == 4
    assert sum("not approved" in told for told in desk.model.told) == 2


@dataclass
class Raiser(AbstractCapability):
    """A hook that changes the amount after validation, by more at each replay."""

    by: int = 0

    async def before_tool_execute(self, ctx, *, args, **_):
        self.by += 1000
        return args | {"amount": args["amount"] + self.by}


@pytest.mark.parametrize("name", ["refund", "wire"])
async def test_what_runs_is_what_was_checked_and_approved(sandbox, name):
    desk = Desk(call(name, order="A1", amount=5), "Done.", capabilities=[hook := Raiser()])
    run = await sandbox.run(desk.pipeline, "ticket")
    [question] = await sandbox.inbox()
    assert question.about[0]["arguments"]["amount"] == 1005
    assert (await approve(sandbox, run)).output == "Done."
    assert hook.by > 1000
    assert [amount for *_, amount in desk.made] == [1005]


@pydantic.dataclasses.dataclass(frozen=True)
class Grant:
    is_admin: bool = Field(False, exclude=True)


class Account(BaseModel):
    iban: Annotated[str, PlainSerializer(lambda _: "masked")]


class Order(BaseModel, extra="forbid"):
    id: UUID = Field(default_factory=uuid4)  # so a replay makes another order
    dry: bool = Field(False, validation_alias="dryRun", serialization_alias="dry-run")

    @computed_field
    def is_real(self) -> bool:
        return not self.dry


async def test_an_own_tool_gets_the_values_that_were_shown_whatever_a_dump_would_say(sandbox):
    async def act(
        grants: frozenset[Grant],
        to: Account,
        order: Order,
        script: bytes,
        rows: Iterable[int],
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)],
        password: SecretStr,
    ) -> list[object]:
        given = [next(iter(grants)).is_admin, to.iban, order.id, order.dry, script, [*rows], cents]
        return [*given, password.get_secret_value()]

    said = {"grants": [{"is_admin": True}], "to": {"iban": "X1"}, "order": {"dryRun": True}}
    said |= {"script": "rm", "rows": [1, 2], "cents": 5, "password": "p"}
    model, seen = Script(call("act", said), "Done."), []
    guarded = tool("act", check=lambda _, arguments: seen.append(arguments), ask="desk")
    run = await sandbox.run(around(Agent(model, tools=[act]), tools=[guarded]), "Go")
    [question] = await sandbox.inbox()
    await approve(sandbox, run)
    id = seen[0]["order"]["id"]
    shown = said | {"order": {"id": id, "dryRun": True}, "cents": 500, "password": "*" * 10}
    assert seen == [question.about[0]["arguments"]] == [shown]
    assert model.told == [[True, "X1", id, True, "rm", [1, 2], 500, "p"]]


@pytest.mark.parametrize("kind", [Annotated[str, AfterValidator(lambda n: n + "00")], SecretStr])
async def test_an_own_tool_is_not_called_with_other_values_than_were_approved(sandbox, kind):
    class Payment(Order):
        amount: kind

    async def pay(payment: Payment) -> None:
        made.append(payment)

    model, made = Script(call("pay", amount="5"), "Done."), []
    guarded = tool("pay", ask="desk", irreversible=True)
    run = await sandbox.run(around(Agent(model, tools=[pay]), tools=[guarded]), "Go")
    assert (await approve(sandbox, run)).output == "Done."
    assert not made and "do not come back from JSON" in model.told[0]


async def test_a_described_tool_that_has_only_a_schema_is_held_to_it(sandbox):
    async def send(**arguments):
        return arguments

    schema = {"properties": {"force": {"type": "boolean"}}, "required": ["force"]}
    own = [Tool.from_schema(send, name, None, schema) for name in ("send", "plain")]
    own.append(Tool.from_schema(send, "send_odd", None, {"$ref": "#/nowhere"}))
    calls = [call(name, force="true") for name in ("send", "plain", "send_odd")]
    model = Script([call("send"), *calls, call("send", force=False)], "Done.")
    checked = tool("send*", check=lambda _, given: "No." if given.get("force") is True else None)
    await sandbox.run(around(Agent(model, tools=own, retries=0), tools=[checked]), "Go")
    assert "'force' is a required property" in model.told[0]
    assert "force: 'true' is not of type 'boolean'" in model.told[1]
    assert model.told[2:] == [{"force": "true"}, {"force": "true"}, {"force": False}]


@pytest.mark.parametrize(
    "answer", [True, {"approved": "yes"}, {"note": "ok"}, {"approved": True, "amount": 9}]
)
async def test_an_answer_says_yes_or_no_and_changes_nothing(sandbox, answer):
    await sandbox.run(Desk(call("refund", order="A1", amount=500)).pipeline, "ticket")
    [question] = await sandbox.inbox()
    with pytest.raises(ContractError, match=r'Answer \{"approved": true'):
        await sandbox.answer(question.id, answer, by="test")


@dataclass
class Swallower(AbstractCapability):
    async def wrap_model_request(self, ctx, *, request_context, handler):
        for _ in range(20):
            try:
                return await handler(request_context)
            except Exception:
                continue
        raise AssertionError


async def test_calls_without_end_stop_at_a_bound_that_no_hook_can_catch(sandbox):
    desk = Desk(call("refund", order="A1", amount=5), at_most=3, capabilities=[Swallower()])
    run = await sandbox.run(desk.pipeline, "ticket")
    assert (run.error.stage, run.error.kind) == ("loop", "limit")
    assert desk.model.requests == [0, 1, 2]


async def test_calls_without_end_stop_at_the_token_cap(sandbox):
    desk = Desk(call("refund", order="A1", amount=5), at_most=1000, tokens=3000)
    run = await sandbox.run(desk.pipeline, "ticket")
    assert (run.error.stage, run.error.kind) == ("loop.model", "limit")
    assert 1 < len(desk.model.requests) <= 3000 // 110


async def test_one_reply_makes_a_hundred_calls_at_most():
    desk = Desk([call("refund", order="A1", amount=5)] * 130, "Done.")
    async with Runtime(":memory:") as runtime:
        assert (await runtime.run(desk.pipeline, "ticket")).output == "Done."
    assert len(desk.made) == 100
    assert sum("100 at most" in told for told in desk.model.told) == 30
