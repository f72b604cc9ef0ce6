"""For any contract, a stage gets what its form showed, untouched or filled in, in a real browser.

What the page shows is read here from its visible controls and words, by none of the console's code.
"""

import asyncio
import json
import os
import threading
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import count
from queue import Queue
from typing import Any, Literal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, create_model

from podwall import Ref, Runtime, ask, pipeline, stage
from podwall.console import create_app, server
from podwall.ledger import inbox
from tests.console.browsing import button

pytestmark = [pytest.mark.servers, pytest.mark.timeout(900)]

NUMBERS = count()
TEXTS = st.sampled_from(["", " ", "007", "null", "a\nb", "\nx ", "\u202aé", "a\r", "<b>&amp;"])
LINES = st.sampled_from(["ann", "bo b", "1", "\u202aé"])
ZONES = st.sampled_from([None, timezone(timedelta(0)), timezone(timedelta(hours=-3.5))])
MOMENTS = st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1), timezones=ZONES)
MOMENTS |= MOMENTS.map(lambda at: at.replace(microsecond=0))
DIGITS = st.sampled_from(["0", "7", "12.50", "100.0", "-2.5", "12345678901234567.89"])
LETTERS = Literal["a", "b", "c", "d", "e", "f"]
# By annotation: its defaults, and what a person types.
LEAVES = {
    int: (st.integers(-(10**20), 10**20), st.sampled_from(["0", "007", "-3", "9" * 20])),
    float: (st.floats(allow_nan=False, allow_infinity=False), DIGITS),
    Decimal: (DIGITS.map(Decimal), DIGITS),
    float | str: (st.just(2.5) | TEXTS | DIGITS, st.just("007") | DIGITS),
    str: (TEXTS, TEXTS.filter(str.strip)),
    bool: (st.booleans(), st.sampled_from(["Yes", "No"])),
    LETTERS: (st.sampled_from("abcdef"), st.sampled_from("abcdef")),
    date: (st.dates(), st.just("2030-01-31")),
    time: (st.times() | st.just(time(9, 30, 5)), st.just("23:05")),
    datetime: (MOMENTS, st.just("2030-07-01T09:30")),
    list[str]: (st.lists(LINES | TEXTS, max_size=2), st.lists(LINES, max_size=2).map("\n".join)),
    dict[str, int]: (st.dictionaries(TEXTS, st.integers(), max_size=2), st.just('{"a": 1}')),
}  # fmt: skip


@dataclass
class Shape:
    annotation: Any
    members: dict[str, "Shape"]
    is_optional: bool

    @property
    def declared(self):
        return self.annotation | None if self.is_optional else self.annotation

    def values(self):
        if self.members:
            parts = {name: member.values() for name, member in self.members.items()}
            values = st.builds(self.annotation, **parts)
        else:
            values = LEAVES[self.annotation][0]
        return values | st.none() if self.is_optional else values


@st.composite
def shapes(draw, depth=0):
    if depth == 2 or (depth and draw(st.integers(0, 3))):
        return Shape(draw(st.sampled_from(list(LEAVES))), {}, draw(st.booleans()))
    members = {f"f{n}": draw(shapes(depth + 1)) for n in range(draw(st.integers(2, 5 - 2 * depth)))}
    fields = {}
    for name, member in members.items():
        default = draw(member.values())
        ways = [..., default]
        if isinstance(default, list | dict | BaseModel):
            ways.append(Field(default_factory=lambda default=default: default))
        fields[name] = (member.declared, draw(st.sampled_from(ways[::-1])))
    return Shape(create_model(f"Model{next(NUMBERS)}", **fields), members, draw(st.booleans()))


# Each visible field, by its name: the words of its choices, and the text in its boxes.
SHOWN = """() => Object.fromEntries([...document.querySelectorAll("[data-field]")].map((field) => {
    const own = (selector) => [...field.querySelectorAll(selector)]
        .filter((one) => one.offsetParent && one.closest("[data-field]") === field);
    const chosen = [...own(":checked").map((one) => one.parentNode.innerText.trim()),
                    ...own("select").map((one) => one.selectedOptions[0].text)];
    const boxes = own("textarea, input:not([type=radio])").map((one) => one.value);
    const notes = own("small").map((one) => one.innerText).join(" ");
    return [field.dataset.field, { chosen, boxes, notes }];
}))"""


def meaning(shape, page, name="value"):
    """What a person takes the form to say."""
    chosen, boxes, notes = page[name].values()
    if "None" in chosen or ("empty means none" in notes and not boxes[0].strip()):
        return None
    if shape.members:
        members = enumerate(shape.members.items())
        return {key: meaning(member, page, f"{name}.{n}") for n, (key, member) in members}
    kind = shape.annotation
    if kind in (bool, LETTERS):
        return {"Yes": True, "No": False}.get(chosen[-1], chosen[-1])
    text, is_json = boxes[0], "As JSON" in notes
    if is_json:
        text = json.loads(text)
        if kind not in (datetime, time):
            return text
    if kind is datetime and not is_json and (zone := boxes[1]):
        offset = datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)
        return datetime.fromisoformat(text).replace(tzinfo=offset)
    if kind in (date, time, datetime):
        return kind.fromisoformat(text)
    if kind == list[str]:
        return text.split("\n") if text else []
    if kind == float | str:
        return Either(text)
    return kind(text)


@dataclass
class Either:
    """A number or text, so long as it reads the same."""

    text: str

    def __eq__(self, got):
        return self.text in (got, repr(got), repr(got).removesuffix(".0"))


def exactly(value):
    """`==` ignores a Decimal's trailing zeros and a time's offset."""
    if isinstance(value, dict):
        return {key: exactly(part) for key, part in value.items()}
    return str(value) if isinstance(value, Decimal | datetime) else value


def fill_in(tab, data, shape, is_touched, name="value"):
    """If it is not touched, only what the form insists on."""
    field = tab.locator(f'[data-field="{name}"]')
    touch = is_touched and data.draw(st.booleans())
    switch = field.locator(f'[name="{name}:switch"]')
    if touch and switch.count():
        switch.nth(data.draw(st.integers(0, 1))).check()
    chosen, boxes, notes = tab.evaluate(SHOWN)[name].values()
    if switch.count() and "None" in chosen:
        return
    for n, member in enumerate(shape.members.values()):
        fill_in(tab, data, member, is_touched, f"{name}.{n}")
    if shape.members:
        return
    kind, control = shape.annotation, field.locator(f'[name="{name}"]')
    is_blank = (boxes == [] and chosen in ([], [""])) or boxes[:1] == [""]
    if not (touch or (is_blank and "empty means none" not in notes and kind != list[str])):
        return
    typed = data.draw(LEAVES[kind][1])
    if kind is bool:
        field.get_by_label(typed, exact=True).check()
    elif kind is LETTERS:
        control.select_option(label=typed)
    elif "As JSON" not in notes or kind == dict[str, int]:
        control.fill(typed)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A Runtime in this process, so that a stage can hand over what it got, and its console."""
    loop, listener = asyncio.new_event_loop(), server.listen("127.0.0.1", 0)
    with Runtime(tmp_path_factory.mktemp("forms") / "ledger.db", engine="local") as runtime:
        serving = loop.create_task(server.serve(create_app(runtime), listener))
        thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([serving])])
        thread.start()
        yield runtime, server.address_of(listener)
        loop.call_soon_threadsafe(serving.cancel)
        thread.join()
    loop.close()


def test_a_stage_gets_what_the_form_showed(new_tab, served):
    (runtime, address), tab = served, new_tab(timezone_id="Europe/Berlin")

    @settings(
        max_examples=int(os.environ.get("PODWALL_FORMS", "15")),
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(shapes(), st.data())
    def check(shape, data):
        got = Queue()

        @stage
        def receive(answer: shape.declared) -> None:
            got.put(answer and answer.model_dump())

        @pipeline(name=f"asks{next(NUMBERS)}")
        def asks(nothing: Ref[int]) -> Ref[None]:
            return receive(ask("desk", "What?", nothing, answer=shape.declared))

        for is_touched in (False, True):
            run = runtime.run_sync(asks, 0)
            tab.goto(f"{address}/inbox/{inbox.id_of(run.id, 'question', 'ask')}")
            fill_in(tab, data, shape, is_touched)
            shown = tab.evaluate(SHOWN)
            note(shown)
            with tab.expect_navigation():
                button(tab, "Send the answer").click()
            assert "Your answer is recorded" in tab.locator("#notices").inner_text()
            assert exactly(meaning(shape, shown)) == exactly(got.get(timeout=60))

    check()
