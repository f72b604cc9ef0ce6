"""`tool`: what must hold before a model's call goes out, and how it is undone."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from podwall.base.errors import DefinitionError
from podwall.core.limits import NAME_LENGTH
from podwall.define.functions import is_generator, positional_count, users_line
from podwall.define.policies import Duration, Retry, check_name, seconds
from podwall.define.stage import StageOptions
from podwall.define.wiring import Wireable

_PATTERN = re.compile(r"[\w.:/@+*?-]+")
_PROVIDER_NAME_LENGTH = 64


@dataclass(frozen=True, eq=False)
class Tool:
    """What `tool` makes. Give it to `agent_loop` in `tools=`."""

    name: str  # that the model sees, or a pattern for the names of the agent's own tools
    wireable: Wireable[Any, *tuple[Any, ...]] | None = None  # None for the agent's own tools
    given: tuple[str, ...] = ()
    check: Callable[..., object] | None = None
    ask: str | None = None
    ask_when: Callable[..., object] | None = None
    ask_timeout: float | None = None
    options: StageOptions = field(default_factory=StageOptions)

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.name)


def tool(
    what: object,
    /,
    *,
    given: Sequence[str] = (),
    check: Callable[..., object] | None = None,
    ask: str | None = None,
    ask_when: Callable[..., object] | None = None,
    ask_timeout: Duration | None = None,
    compensate: Callable[..., Any] | None = None,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    irreversible: bool = False,
) -> Tool:
    """Describe a tool of an `agent_loop`: what lets a call of it out, and how it is undone.

    A call goes out once its arguments meet the tool's contracts, `check` passes, and `ask` has
    approved. A refusal calls nothing, and goes back to the model as the tool's result.

    Args:
        what: A stage, pipeline, pod, orchestrator or agent loop, to offer as a tool. Or the name of
            a tool that the agent already has, in which `*` and `?` are wildcards. An exact name
            goes before a pattern, and the first pattern before later ones.
        given: The parameters to fill from the loop's inputs of the same name. The model never sees
            or sets them. Not for a tool named by text, which has the agent's `deps`.
        check: A function, sync or async, of the tool's parameters, or for a tool named by text of
            its name and a dict of its arguments. It returns None to pass the call, or a reason as
            text to refuse it. If it raises or returns anything else, the call is refused.
        ask: The owner who must approve each call, in the inbox.
        ask_when: A function like `check` that returns whether to ask. Default: always ask.
        ask_timeout: Seconds or a `timedelta`, after which silence refuses. Default: wait for ever.
        compensate: For a tool named by text: a function that undoes a call. It gets the result, or
            None, and then as many of the name and the dict of arguments as it takes.
        retry: For a tool named by text: its `Retry`. Default: one attempt.
        timeout: For a tool named by text: for each attempt. Default: 300 seconds.
        irreversible: For a tool named by text: never start a call twice, as for a `stage`.
    """
    stated = {"compensate": compensate, "retry": retry, "timeout": timeout}
    options: Any = {name: value for name, value in stated.items() if value is not None}
    options |= {"irreversible": True} if irreversible else {}
    name, wireable = _name_of(what), what if isinstance(what, Wireable) else None
    who = f"{users_line()}: tool '{name}'"
    given = (given,) if isinstance(given, str) else tuple(given)
    parameters = [one.name for one in wireable._parameters()] if wireable else []
    if wireable and options:
        raise DefinitionError(
            f"{who} takes no {min(options)}=, which is for a tool named by text. Give it to @stage."
        )
    if given and not wireable:
        raise DefinitionError(f"{who} is the agent's own, so it takes no given=. Use deps=.")
    if unknown := [one for one in given if one not in parameters]:
        raise DefinitionError(
            f"{who} has no parameter {unknown[0]!r} to be given. It has ({', '.join(parameters)})."
        )
    if ask is None and (ask_when is not None or ask_timeout is not None):
        raise DefinitionError(f"{who} has ask_when= or ask_timeout=, but no ask= to say whom.")
    for option, fn in (("check", check), ("ask_when", ask_when)):
        if fn is not None:
            _check_test(f"{who}: {option}=", fn, parameters if wireable else ["name", "arguments"])
    return Tool(
        name,
        wireable,
        given,
        check,
        None if ask is None else check_name(ask, "An owner"),
        ask_when,
        None if ask_timeout is None else seconds(ask_timeout, f"{who}: ask_timeout="),
        options,
    )


def _name_of(what: object) -> str:
    if isinstance(what, Wireable):  # providers take fewer characters than a stage's name may have
        return re.sub(r"[^A-Za-z0-9_-]", "_", what.name)[:_PROVIDER_NAME_LENGTH]
    if not isinstance(what, str):
        fix = "Make it a stage with @stage, or give it to the Agent and name it here as text."
        raise DefinitionError(
            f"{users_line()}: {what!r:.60} is no stage, pipeline, pod, orchestrator or agent loop, "
            f"so it cannot be a tool. {fix}"
        )
    if not _PATTERN.fullmatch(what) or len(what) > NAME_LENGTH:
        raise DefinitionError(
            f"{users_line()}: {what!r:.80} is no tool's name. It may have letters, digits, "
            "_.:/@+- and the wildcards * and ?."
        )
    return what


def _check_test(who: str, fn: Any, parameters: list[str]) -> None:
    if isinstance(fn, Wireable) or not callable(fn) or is_generator(fn):
        raise DefinitionError(f"{who} takes a plain function, not {fn!r:.60}.")
    least, most = positional_count(fn)
    if not least <= len(parameters) <= most:
        raise DefinitionError(f"{who} must take ({', '.join(parameters)}).")
