"""What a choreography refuses when it is defined, and what `podwall check` warns of."""

import pytest
from pydantic import create_model

from podwall import Choreography, DefinitionError, Runtime, stage
from podwall.choreography.rules import warnings
from tests.choreography.shop import Order, Reserved, audit, chain, hybrid, reserve, subscriber


@stage
def two(order: Order, reserved: Reserved) -> None: ...


@stage
def many(orders: list[Order]) -> None: ...


namesake = subscriber("namesake", create_model("Order", other=str), None)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([two], "'two' has 2 inputs"),
        ([many], "names no event"),
        ([reserve.fn], "takes stages and pipelines"),
        ([reserve, subscriber("reserve", Order, None)], "two subscribers named 'reserve'"),
        ([reserve, namesake], "two types with the contract name 'Order'"),
    ],
)
def test_a_choreography_that_cannot_work_is_refused(stages, message):
    with pytest.raises(DefinitionError, match=message):
        Choreography("c", stages=stages)


def warned(own, others=()):
    wirings = [Choreography("c", stages=own)._spec, Choreography("d", stages=others)._spec]
    return list(warnings(wirings[:1], wirings))


def test_an_event_that_nobody_takes_is_warned_of():
    assert warned([reserve]) == ["'c.reserve' publishes Reserved, to which nobody here subscribes."]
    assert warned([reserve], [audit]) == []


def test_a_cycle_is_named_once_also_across_choreographies():
    back = subscriber("back", Reserved, Order)
    (within,), (across,) = warned([reserve, back]), warned([reserve], [back])
    assert "c.reserve -> c.back -> c.reserve" in within
    assert "c.reserve -> d.back -> c.reserve" in across


def test_a_worker_refuses_two_choreographies_of_one_name():
    Runtime(":memory:", serve=[chain, chain])
    with pytest.raises(DefinitionError, match="Two choreographies are named 'shop'"):
        Runtime(":memory:", serve=[chain, hybrid])
