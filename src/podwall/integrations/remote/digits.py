"""JSON in which a number keeps its digits. pydantic reads one as a float, even for a Decimal."""

import json
from functools import cache
from typing import Any, Self

from pydantic import ValidationError

from podwall.core.errors import ContractError
from podwall.define.contracts import Contract


class Written(float):
    """A float to any field but a Decimal, which pydantic makes from the `str` of a float."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text


@cache
def has_decimals(contract: Contract) -> bool:
    return "'type': 'decimal'" in repr(contract.adapter.core_schema)


def dumps(data: Any) -> str:
    if isinstance(data, dict):
        return f"{{{','.join(f'{json.dumps(key)}:{dumps(one)}' for key, one in data.items())}}}"
    if isinstance(data, list):
        return f"[{','.join(map(dumps, data))}]"
    return str(data) if isinstance(data, Written) else json.dumps(data)


def parse(text: str, contract: Contract) -> Any:
    value = contract.parse(text)  # only JSON's rules can judge a strict model
    if not has_decimals(contract):
        return value
    data = json.loads(text, parse_float=Written)
    try:
        return contract.adapter.validate_python(data, strict=False, by_alias=True, by_name=True)
    except ValidationError as error:
        raise ContractError(error.errors()[0]["msg"]) from None
