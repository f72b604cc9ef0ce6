"""What is refused when a stage or a pipeline is defined, and in which words."""

from collections.abc import Sequence
from datetime import timedelta
from enum import Enum
from functools import partial
from typing import Annotated, Any, Generic, Literal, TypeVar

import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from podwall import (
    Breaker,
    DefinitionError,
    Rate,
    Ref,
    Retry,
    ask,
    branch,
    contract,
    each,
    pipeline,
    recover,
    repeat,
    stage,
    switch,
)
from podwall.core.limits import GRAPH_NODES
from podwall.define.annotations import fits
from podwall.define.functions import is_async
from podwall.define.pipeline import program_of

T = TypeVar("T")


class Grade(Enum):
    GOOD = "good"
    BAD = "bad"


def double(number: int) -> int: ...
def is_big(number: int) -> bool: ...
def grade(number: int) -> Grade: ...
def undo(result): ...


class Bureau:
    def score(self, number: int) -> int:
        return number

    @classmethod
    def rank(cls, number: int) -> int:
        return number


def undo_too_much(result, number, more): ...
def no_result(number: int): ...
def no_input(number) -> int: ...
def many(*numbers: int) -> int: ...
def keyword(*, number: int) -> int: ...
def unknown(number: "Missing") -> int: ...  # noqa: F821
def generator(number: int) -> int:
    yield number


twice = stage(double)
held = stage(double, name="held", compensate=undo)


@stage
def spell(number: int) -> str: ...


@stage
def add(first: int, second: int = 0, *, carry: int = 0) -> int: ...


def graph_of(draw):
    @pipeline
    def drawn(number: Ref[int]):
        return draw(number)

    return program_of(drawn).graph


def escape_from_arm(number):
    made = []
    branch(is_big, number, then=lambda: made.append(twice(number)))
    return twice(made[0])


def unheeded_question(number):
    ask("desk", "Go on?", answer=bool)
    return twice(number)


def unheeded_branch(number):
    branch(is_big, number, then=lambda: ask("desk", "Go on?", answer=bool))
    return twice(number)


MISWIRED = {
    "'number' of stage 'double' takes int, but stage 'spell' gives str": lambda n: twice(spell(n)),
    "takes int, but stage 'double' gives int | None": lambda n: twice(twice.or_skip()(n)),
    "stage 'add' takes (first: int, second: int), but is given nothing": lambda n: add(),
    "stage 'add' takes (first: int, second: int), but is given the Ref": lambda n: add(n, n, n),
    "takes a Ref, not 3. For a constant, use Ref.of(value)": lambda n: twice(3),
    "takes int, but the constant 'a' gives str": lambda n: twice(Ref.of("a")),
    "the result of pipeline 'drawn' takes a Ref, not 3": lambda n: 3,
    "two different functions in this graph are named 'double'": (
        lambda n: stage(is_big, name="double")(twice(n))
    ),
    "A Ref leaves those only as their result": escape_from_arm,
    "nothing depends on the ask": unheeded_question,
    "In pipeline 'drawn', nothing depends on": unheeded_branch,
    "is a lambda": lambda n: branch(lambda _: True, n, then=lambda: n),
    "'double', must return bool, not int": lambda n: branch(double, n, then=lambda: n),
    "Put `lambda:` before it": lambda n: branch(is_big, n, then=twice(n)),
    "an arm of branch is 3": lambda n: branch(is_big, n, then=3),
    "an arm of branch is the Ref[int]": lambda n: branch(is_big, n, then=lambda: n, otherwise=n),
    "the body of recover is the Ref[int]": lambda n: recover(twice(n), otherwise=lambda _: n),
    "the body of each is the Ref[int]": lambda n: each(Ref.of([1]), twice(n)),
    "recover's otherwise must take 1 argument": lambda n: recover(lambda: n, otherwise=lambda: n),
    "has no case for Grade.BAD": lambda n: switch(grade, n, {Grade.GOOD: lambda: n}),
    "'grade' can never give the case \"fair\"": lambda n: switch(grade, n, {"fair": lambda: n}),
    "each takes a list, but stage 'spell' gives str": lambda n: each(spell(n), twice),
    "each(concurrency=) takes a whole": lambda n: each(Ref.of([1]), twice, concurrency=0),
    "the next iteration of repeat takes int, but stage 'spell' gives str": (
        lambda n: repeat(n, spell, until=is_big, at_most=2)
    ),
    "repeat(at_most=) takes a whole": lambda n: repeat(n, twice, until=is_big, at_most=0),
    "no timeout to give it at": lambda n: ask("desk", "How many?", answer=int, default=1),
    "default is no answer": lambda n: ask("desk", "How many?", answer=int, default="", timeout=1),
    "past the limit of 10,000 nodes": lambda n: [twice(n) for _ in range(GRAPH_NODES + 1)],
}


@pytest.mark.parametrize("message", MISWIRED)
def test_a_miswired_graph_is_refused(message):
    with pytest.raises(DefinitionError) as refusal:
        graph_of(MISWIRED[message])
    assert message in str(refusal.value)


async def asynchronous(number: Ref[int]) -> Ref[int]: ...
def mistyped(number: Ref[int]) -> Ref[int]:
    return spell(number)


def pair(first: Ref[int], second: Ref[int]) -> Ref[int]:
    return add(first, second)


MISDECLARED = {
    "Stage 'no_result' needs a return annotation": lambda: stage(no_result),
    "needs an annotation on 'number'": lambda: stage(no_input),
    "has the parameter '*numbers: int'": lambda: stage(many),
    "a keyword-only parameter needs a default": lambda: stage(keyword),
    "name 'Missing' is not defined": lambda: stage(unknown),
    "is a generator": lambda: stage(generator),
    "cannot be named 'a[0]'": lambda: stage(double, name="a[0]"),
    "stage has no option 'retries'": lambda: stage(retries=3),
    "retry= takes a Retry, not 3": lambda: stage(double, retry=3),
    "compensate_retry= takes a Retry": lambda: stage(double, compensate=undo, compensate_retry=3),
    "but no compensate= to retry": lambda: stage(double, compensate_retry=Retry()),
    "upgrade= takes a function": lambda: contract("Score", version=2, upgrade={"tier": 1}),
    "timeout= takes more than 0 seconds": lambda: stage(double, timeout=0),
    "neither retry= nor": lambda: stage(double, irreversible=True, retry=Retry(2)),
    "nor compensate=": lambda: stage(double, irreversible=True, compensate=undo),
    "needs 3 arguments, but it gets 2": lambda: stage(double, compensate=undo_too_much),
    "compensate= takes a plain function": lambda: stage(double, compensate=twice),
    "cannot use or_cached": lambda: held.or_cached(max_age=1),
    "cannot stand in for stage 'double'": lambda: twice.or_use(spell),
    "put or_skip last": lambda: twice.or_skip().or_ask("desk"),
    "write stage(obj.score) outside the class": lambda: stage(Bureau.score),
    "write stage(Class.rank) outside the class": lambda: stage(vars(Bureau)["rank"]),
    "Retry(attempts=)": lambda: Retry(0),
    "Retry(delay=)": lambda: Retry(delay=float("nan")),
    "Breaker(cooldown=)": lambda: Breaker("bureau", cooldown=-1),
    "Rate(per_second=)": lambda: Rate("bureau", per_second=0),
    "needs a version of 1 or more": lambda: contract("Score", version=0),
    "is used outside a @pipeline function": lambda: twice(Ref.of(1)),
    "Annotate 'number' of pipeline 'double' as Ref[T]": lambda: pipeline(double),
    "use def, not async def": lambda: pipeline(asynchronous),
    "the result of pipeline 'mistyped' takes int, but stage 'spell'": lambda: pipeline(mistyped),
    "has 2 inputs, but one that is run directly has exactly": lambda: program_of(pipeline(pair)),
}


@pytest.mark.parametrize("message", MISDECLARED)
def test_a_misdeclared_stage_or_pipeline_is_refused(message):
    with pytest.raises(DefinitionError) as refusal:
        MISDECLARED[message]()
    assert message in str(refusal.value)


class Agent:
    async def __call__(self, number: int, style: str) -> "Grade": ...
    def execute(self, number: int) -> int: ...


def test_any_callable_can_be_a_stage():
    judge = partial(Agent(), style="strict")
    graph = graph_of(lambda n: stage(judge)(stage(Agent().execute, timeout=timedelta(hours=1))(n)))
    assert {n.id: (n.contract, n.timeout) for n in graph.nodes.values()} == {
        "execute": ("int", 3600),
        "Agent": ("Grade", 300),
    }
    assert is_async(judge)
    assert not is_async(Agent().execute)


def test_a_fallback_leaves_the_stage_itself_as_it_was():
    graph = graph_of(lambda n: twice(twice.or_use(held).or_cached(max_age=5).or_ask("desk")(n)))
    assert graph.nodes["double"].fallbacks == ("double|held", "double|cached", "double|ask")
    assert graph.nodes["double#2"].fallbacks == ()


@pipeline
def inner(number: Ref[int]) -> Ref[int]:
    return twice(twice(number))


def test_a_pipeline_is_inlined_under_a_prefix():
    graph = graph_of(lambda n: inner.after(held(n))(inner(n)))
    assert {node.id: list(node.needs()) for node in graph.nodes.values()} == {
        "held": ["$input"],
        "inner.double": ["$input"],
        "inner.double#2": ["inner.double"],
        "inner#2.double": ["inner.double#2", "held"],
        "inner#2.double#2": ["inner#2.double", "held"],
    }


def test_a_stage_named_like_an_inlined_one_keeps_its_own_node():
    graph = graph_of(lambda n: inner(stage(double, name="inner.double")(n)))
    assert len(graph.nodes) == len(graph.root.nodes) == 3


class Parent(BaseModel):
    pass


class Child(Parent):
    pass


class Page(BaseModel, Generic[T]):
    items: list[T]


class Named(TypedDict):
    name: str


class Person(Named):
    age: int


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (int, float),
        (Child, Parent),
        (int, Annotated[int | None, "optional"]),
        (Literal["a"], Literal["a", "b"]),
        (Literal["a", "b"], str),
        (bool, Literal[True, False, "unknown"]),
        (Literal[Grade.GOOD], Grade),
        (Grade, Literal[Grade.GOOD, Grade.BAD, 0]),
        (list[Child], Sequence[Parent]),
        (tuple[int, int], tuple[int, ...]),
        (dict[str, int], dict[str, int | None]),
        (Person, Named),
        (Page[Child], Page[Parent]),
        (Page[int], Page[int | str]),
    ],
)
def test_a_type_fits_a_wider_one_and_not_the_reverse(narrow, wide):
    assert fits(narrow, wide)
    assert not fits(wide, narrow)
    assert fits(Any, narrow)
    assert fits(wide, Any)


def test_a_compensation_that_expects_the_input_first_is_refused():
    def forgets_the_result(number: int): ...
    def takes_both(result: Grade | None, number: int): ...
    def takes_what_mypy_alone_knows(result: "Missing", number: int): ...  # noqa: F821

    with pytest.raises(DefinitionError, match="takes int for 'number', but gets Grade"):
        stage(grade, compensate=forgets_the_result)
    stage(grade, compensate=takes_both)
    stage(grade, compensate=takes_what_mypy_alone_knows)


def test_a_compensation_that_would_never_run_is_refused():
    with pytest.raises(DefinitionError, match="generator as its compensation"):
        stage(double, compensate=generator)


def test_a_policy_from_an_environment_variable_must_be_made_a_number():
    with pytest.raises(DefinitionError, match="not '3'"):
        Rate("bureau", per_second="3")
    with pytest.raises(DefinitionError, match="not '3'"):
        Retry(factor="3")
