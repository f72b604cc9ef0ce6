"""A run's labels: fields of its input as text, and what its start has added."""

import json
import re
from collections.abc import Mapping
from typing import Any

from podwall.base.errors import ContractError, InputError, LimitError
from podwall.core.graph import Graph, Path
from podwall.core.limits import LABEL_LENGTH, LABEL_NAME_LENGTH, LABELS

_NAME = re.compile(rf"[\w.-]{{1,{LABEL_NAME_LENGTH}}}")
_NO_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def labels_of(
    graph: Graph, raw: bytes, given: Mapping[str, object] | None = None
) -> dict[str, str]:
    """The labels of a run with this input. A field that is missing, null or "" gives none."""
    data = json.loads(raw) if graph.labels else None
    fields = {name: _at(data, path) for name, path in graph.labels.items()}
    labels = checked({name: value for name, value in fields.items() if value not in (None, "")})
    for name, text in checked(given).items():
        if name in fields and labels.get(name) != text:
            raise InputError(
                f"'{graph.name}' takes the label '{name}' from its input, so a start cannot set it."
            )
        labels[name] = text
    if len(labels) > LABELS:
        raise LimitError(f"A run has {LABELS} labels at most, and this one has {len(labels)}.")
    for name in filter(None, (*graph.sequence, graph.queue.fair_by if graph.queue else None)):
        if name not in labels:
            raise ContractError(
                f"'{graph.name}' orders its runs by the label '{name}', which is missing or empty."
            )
    return labels


def checked(labels: Mapping[str, object] | None) -> dict[str, str]:
    """Labels as they are stored and searched for. A number or a boolean becomes its JSON text."""
    if not isinstance(labels, Mapping | None):
        raise InputError(f"labels= takes a dict, not {labels!r:.60}.")
    return {check_name(name): _text(name, value) for name, value in (labels or {}).items()}


def parse(pairs: list[str] | None) -> dict[str, str]:
    """Labels that are written as NAME=VALUE."""
    labels: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"A label is written as NAME=VALUE, not as {pair!r:.80}.")
        if labels.setdefault(name, value) != value:
            raise InputError(f"The label {name!r:.80} is given twice, and a run has one value.")
    return checked(labels)


def check_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(
            f"A label cannot be named {name!r:.80}. Its name has up to {LABEL_NAME_LENGTH} "
            "letters, digits and _.-"
        )
    return name


def _text(name: str, value: object) -> str:
    if not isinstance(value, str | int | float) or value == "":
        raise ContractError(f"The label '{name}' takes text or a number, not {value!r:.60}.")
    text = str.__str__(value) if isinstance(value, str) else json.dumps(value)
    if len(text) > LABEL_LENGTH:
        raise LimitError(f"The label '{name}' is past the limit of {LABEL_LENGTH} characters.")
    if _NO_TEXT.search(text):
        raise ContractError(f"The label '{name}' has a control character: {text!r}.")
    return text


def _at(data: Any, path: Path) -> object:
    try:
        for key in path:
            data = data[key]
    except (LookupError, TypeError):
        return None
    return data
