"""A pod's exit contract, as teams write it in YAML."""

import difflib
import os
import pkgutil
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import BaseModel, Field, StringConstraints, ValidationError
from pydantic_core import ErrorDetails

from podwall.base.errors import DefinitionError
from podwall.define.functions import name_of
from podwall.define.naming import Identity, describe, identity_of
from podwall.define.policies import check_name

_MAX_BYTES = 1024 * 1024
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Budget(BaseModel, extra="forbid"):
    max_tokens: int = Field(gt=0)
    max_wall_clock_s: float = Field(gt=0, allow_inf_nan=False)
    max_rounds: int = Field(gt=0)
    max_dollars: Decimal | None = Field(None, gt=0)


class _File(BaseModel, extra="forbid"):
    swarm: _Text
    owner: _Text
    budget: _Budget
    output_schema: _Text
    evidence: _Text
    dissent: _Text
    validator: _Text
    on_reject: _Text


class ExitContract(NamedTuple):
    name: str
    owner: str
    tokens: int
    seconds: float
    rounds: int
    checkpoint: Callable[..., Any]
    rules: dict[str, str]
    dollars: Decimal | None


class _Loader(yaml.BaseLoader):
    """Every scalar stays text, so that `dissent: yes` is no boolean and `010` no octal."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r:.80} is written twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_exit_contract(
    path: str | os.PathLike[str], verdict: Any, checkpoint: Callable[..., Any] | None
) -> ExitContract:
    try:
        written = _parse(Path(path))
        _check_schema(written.output_schema, verdict)
        return ExitContract(
            check_name(written.swarm, "'swarm'"),
            check_name(written.owner, "'owner'"),
            written.budget.max_tokens,
            written.budget.max_wall_clock_s,
            written.budget.max_rounds,
            _checkpoint(written.validator, checkpoint),
            written.model_dump(include={"evidence", "dissent", "on_reject"}),
            written.budget.max_dollars,
        )
    except DefinitionError as error:
        raise DefinitionError(f"The exit contract {os.fspath(path)}: {error}") from error.__cause__


def _parse(path: Path) -> _File:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise DefinitionError("it is past the limit of 1 MiB.")
        data = yaml.load(raw, _Loader)
    except OSError as error:
        raise DefinitionError(f"it cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        raise DefinitionError(_syntax_fault(error)) from None
    except yaml.reader.ReaderError as error:
        raise DefinitionError(f"it is not UTF-8 text, at byte {error.position}.") from None
    except RecursionError:
        raise DefinitionError("it is nested too deeply.") from None
    if not isinstance(data, dict):
        raise DefinitionError(f"it must have the keys {', '.join(_File.model_fields)}.")
    try:
        return _File.model_validate(data)
    except ValidationError as error:
        raise DefinitionError("; ".join(map(_explain, error.errors()[:10])) + ".") from None


def _syntax_fault(error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    line, text = (mark.line + 1, mark.buffer or "") if mark else (1, "")
    problem = ", ".join(filter(None, (error.context, error.problem)))
    message = f"line {line} is not valid YAML: {problem}."
    # A no-break space pasted from a web page is invisible, and the parser blames a later line.
    for number, written in enumerate(text.splitlines()[:line], 1):
        if "\N{NO-BREAK SPACE}" in written:
            return f"{message} Line {number} has a no-break space: type a plain one."
    return message


def _explain(problem: ErrorDetails) -> str:
    key = f"{'.'.join(map(str, problem['loc']))!r:.80}"
    match problem["type"]:
        case "missing":
            return f"the key {key} is missing"
        case "extra_forbidden":
            known = (_Budget if len(problem["loc"]) > 1 else _File).model_fields
            near = difflib.get_close_matches(str(problem["loc"][-1]).lower(), known, n=1)
            return f"the key {key} is unknown" + "".join(f" (is it '{n}'?)" for n in near)
        case "model_type":
            needed = (name for name, one in _Budget.model_fields.items() if one.is_required())
            return f"{key} must have the keys {', '.join(needed)}"
        case "string_too_short":
            return f"{key} is empty"
    got = f", got {problem['input']!r:.60}" if isinstance(problem["input"], str) else ""
    return f"{key}: {problem['msg']}{got}"


def _check_schema(written: str, verdict: Any) -> None:
    identity = identity_of(verdict) or Identity(describe(verdict))
    if (written if "@" in written else f"{written}@v1") != str(identity):
        raise DefinitionError(
            f"'output_schema' is {written!r:.80}, but the verdict in the code is '{identity}'. "
            "Mend the file, or name the type with @contract(name, version=)."
        )


def _checkpoint(dotted: str, given: Callable[..., Any] | None) -> Callable[..., Any]:
    if given is not None:
        name = name_of(given, None, "The checkpoint")
        if dotted.replace(":", ".").rpartition(".")[2] != name:
            raise DefinitionError(f"'validator' is {dotted!r:.80}, but checkpoint= is '{name}'.")
        return given
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(dotted)
    except (ImportError, AttributeError, ValueError) as error:
        raise DefinitionError(
            f"'validator' is {dotted!r:.80}, which cannot be imported: {error}. "
            "Mend the name, or pass the function as checkpoint=."
        ) from error
    if not callable(found):
        raise DefinitionError(f"'validator' is {dotted!r:.80}, which is not a function.")
    return found
