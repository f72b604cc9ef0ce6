"""A pipeline of one stage, for `Sandbox.call`."""

from operator import itemgetter
from types import GenericAlias
from typing import Any

from podwall.base.errors import InputError
from podwall.base.text import count
from podwall.define.pipeline import Pipeline, pipeline
from podwall.define.refs import Ref, pick
from podwall.define.stage import Stage


def pipeline_of(stage: Any, arguments: int) -> Pipeline[Any, Any]:
    """Its input is a tuple of the stage's first so many arguments."""
    if not isinstance(stage, Stage):
        raise InputError(f"call takes a stage, not {stage!r:.60}.")
    inputs = stage._function.inputs
    if not sum(each.required for each in inputs) <= arguments <= len(inputs):
        names = ", ".join(each.name for each in inputs) or "nothing"
        given = count(arguments, "argument")
        raise InputError(f"Stage '{stage.name}' takes {names}, and call was given {given}.")

    def single(given: Any) -> Any:
        return stage(*(pick(given, itemgetter(index)) for index in range(arguments)))

    kinds = GenericAlias(tuple, tuple(each.contract.annotation for each in inputs[:arguments]))
    single.__annotations__ = {"given": Ref[kinds]}  # type: ignore[valid-type]
    return pipeline(name="call")(single)
