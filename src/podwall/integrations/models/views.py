"""Models that act differently for podwall, while the user's own objects stay as they are."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

T = TypeVar("T")


def innermost(model: Model) -> Model:
    while isinstance(model, WrapperModel):
        model = model.wrapped
    return model


def with_profile(model: Model, **changes: object) -> Model:
    return _inside(model, lambda inner: _view(inner, "profile", {**inner.profile, **changes}))


def with_each_fallback(model: Model, wrap: Callable[[Model], Model]) -> Model | None:
    """None unless it is a `FallbackModel`, or wraps one."""
    chain = innermost(model)
    if not isinstance(chain, FallbackModel):
        return None
    return _inside(model, lambda _: _view(chain, "models", list(map(wrap, chain.models))))


def _inside(model: Model, change: Callable[[Model], Model]) -> Model:
    if isinstance(model, WrapperModel):
        return _view(model, "wrapped", _inside(model.wrapped, change))
    return change(model)


def _view(original: T, name: str, value: object) -> T:
    """The same object but for one attribute. A copy would lose what a user's subclass counts."""
    kind: Any = type(original)
    view: T = object.__new__(_with_slot(kind, name))
    view.__dict__ = original.__dict__
    setattr(view, name, value)
    return view


@cache
def _with_slot(kind: type, name: str) -> Any:
    return type(kind.__name__, (kind,), {"__slots__": (name,), "__module__": kind.__module__})
