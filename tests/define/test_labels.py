"""Labels, queues and schedules, as they are declared."""

from datetime import datetime
from enum import Enum

import pytest
from pydantic import BaseModel, Field

from podwall import DefinitionError, InputError, Queue, Ref, Schedule, pipeline
from podwall.core.labels import labels_of, parse
from podwall.define.pipeline import program_of


class Tier(Enum):
    GOLD = "gold"


class Sender(BaseModel):
    number: int


class Message(BaseModel):
    customer: str | None = None
    tier: Tier = Tier.GOLD
    urgent: bool = False
    sender: Sender = Sender(number=7)
    hidden: Sender = Field(Sender(number=1), exclude=True)
    tags: list[str] = []


def defined(kind=Message, **options):
    def chat(message):
        return message

    chat.__annotations__ = {"message": Ref[kind]}
    return pipeline(**options)(chat)


def customer(message):
    return {"customer": message.customer}


def labelled(message, given=None, **options):
    return labels_of(
        program_of(defined(**options)).graph, message.model_dump_json().encode(), given
    )


def test_scalar_fields_become_text_and_missing_ones_give_no_label():
    def labels(m):
        return {"c": m.customer, "t": m.tier, "u": m.urgent, "n": m.sender.number, "g": m.tags[0]}

    found = labelled(Message(), {"batch": 3}, labels=labels)
    assert found == {"t": "gold", "u": "false", "n": "7", "batch": "3"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labels": lambda m: {"s": m.sender}}, "scalar field"),
        ({"labels": lambda m: {"s": m.tags}}, "scalar field"),
        ({"labels": lambda m: {"s": m.hidden.number}}, "exclude=True"),
        ({"labels": lambda m: {"s": "fixed"}}, "must be a field of the input"),
        ({"labels": lambda m: {"s": m.nobody}}, "labels= finds no stored field 'nobody'"),
        ({"labels": lambda m: {"s": f"c{m.customer}"}}, "is used as text"),
        ({"labels": lambda m: {"a=b": m.customer}}, "cannot be named 'a=b'"),
        ({"labels": lambda m: {f"l{n}": m.customer for n in range(17)}}, "limit of 16"),
        ({"labels": {"c": "customer"}}, "takes a function"),
        ({"labels": customer, "one_at_a_time": ("customer", "chat")}, "names 'chat'"),
        ({"queue": Queue("q", concurrency=1, fair_by="customer")}, "fair_by= names 'customer'"),
        ({"queue": "q"}, "takes a Queue"),
    ],
)
def test_a_bad_option_is_an_error_at_definition(options, words):
    with pytest.raises(DefinitionError, match=words):
        defined(**options)


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("", None, "'customer', which is missing or empty"),
        ("c" * 201, None, "limit of 200"),
        ("c\0", None, "control character"),
        ("c1", {"customer": "c2"}, "cannot set it"),
        ("c1", {"more": ["x"]}, "text or a number"),
        ("c1", {f"l{n}": n for n in range(16)}, "16 labels at most"),
    ],
)
def test_bad_labels_refuse_a_start(name, given, words):
    with pytest.raises(InputError, match=words):
        labelled(Message(customer=name), given, labels=customer, one_at_a_time="customer")


def test_a_written_label_splits_at_its_first_equals_sign():
    assert parse(["url=a=b", "name=Zoë M"]) == {"url": "a=b", "name": "Zoë M"}
    with pytest.raises(InputError, match="NAME=VALUE"):
        parse(["customer"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "@daily"}, "number of fields"),
        ({"cron": "0 0 30 2 *"}, "is no cron expression"),
        ({"cron": "61 * * * * *"}, "bad second"),
        ({"tz": "Mars/Olympus"}, "no known time zone"),
        ({"tz": "Europe"}, "no known time zone"),
        ({"overlap": "queue"}, "overlap="),
        ({"catch_up": -1}, "catch_up="),
    ],
)
def test_a_bad_schedule_is_an_error_at_definition(options, words):
    with pytest.raises(DefinitionError, match=words):
        Schedule(defined(datetime), **{"cron": "0 2 * * *"} | options)


def test_a_scheduled_pipeline_takes_the_instant_or_what_input_gives():
    with pytest.raises(DefinitionError, match="Give input="):
        Schedule(defined(), cron="0 2 * * *")
    assert Schedule(defined(), cron="0 2 * * *", input=lambda _: Message()).name == "chat"
