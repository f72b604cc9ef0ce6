"""A fake that nothing can meet is refused before the real stage is called."""

import pytest

from podwall import DefinitionError, NotFoundError, Ref, Runtime, pipeline, stage


def debit(amount: int) -> int:
    return amount


charge_card = stage(debit, name="charge_card")
refund_card = stage(debit, name="refund_card")


@pipeline
def checkout(amount: Ref[int]) -> Ref[int]:
    return charge_card(amount)


@pipeline
def giving_back(amount: Ref[int]) -> Ref[int]:
    return refund_card(amount)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("charge_crad", "Is it 'charge_card'"),
        ("checkout.charge_card", "no pipeline has"),
        (debit, "names 'debit'"),
        (giving_back, "names 'giving_back'"),
    ],
)
async def test_an_override_that_names_nothing_is_refused(key, message):
    with pytest.raises(DefinitionError, match=message):
        Runtime(":memory:", overrides={key: abs}, serve=[checkout])
    async with Runtime(":memory:", overrides={key: abs}) as runtime:
        with pytest.raises(DefinitionError, match=message):
            await runtime.run(checkout, 1, id="r")
        with pytest.raises(NotFoundError):
            await runtime.get("r")


def test_an_override_that_is_no_function_is_refused():
    with pytest.raises(DefinitionError, match="takes a function for 'charge_card', not None"):
        Runtime(":memory:", overrides={charge_card: None})


async def test_an_override_may_be_for_a_pipeline_that_runs_later():
    async with Runtime(":memory:", overrides={"refund_card": abs}) as runtime:
        assert (await runtime.run(checkout, -1)).output == -1
        assert (await runtime.run(giving_back, -1)).output == 1
