"""Refusing a value whose every item is wrong, against accepting one of the same size.

Each is a process of its own. Its figure is how far the check raises its peak of memory.
"""

import json
import resource
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from benchmarks.figures import at_most
from podwall import ContractError
from podwall.define.contracts import Contract
from podwall.work.outside_values import check_against

SIZES = (400_000, 4_000_000)  # bytes
GOOD, BAD = '"a"', "111"


class Notes(BaseModel):
    words: list[str] | None


class Closed(BaseModel, extra="forbid"):
    pass


def listed(item: str, size: int) -> str:
    return "[" + f"{item}," * (size // (len(item) + 1)) + item + "]"


def keyed(item: str, size: int) -> str:
    text = bytearray()
    for key in range(size // 14):
        text += f'"{key:07}":{item},'.encode()
    return "{" + text[:-1].decode() + "}"


def as_input(contract: Contract, body: str) -> None:
    contract.seal(contract.parse(body))


def as_result(contract: Contract, body: str) -> None:
    contract.seal(json.loads(body))


def by_schema(contract: Contract, body: str) -> None:
    check_against(contract.spec, json.loads(body))


Shape = tuple[Callable[[Contract, str], None], Any, Callable[[str, int], str]]
SHAPES: dict[str, Shape] = {
    "a list as input": (as_input, list[str], listed),
    "a dict as input": (as_input, dict[str, str], keyed),
    "nested lists as input": (as_input, list[list[str]], lambda i, n: listed(listed(i, 400), n)),
    "a model as input": (as_input, Notes, lambda i, n: f'{{"words":{listed(i, n)}}}'),
    "unknown fields as input": (as_input, Closed, keyed),
    "a list as a result": (as_result, list[str], listed),
    "an answer without its code": (by_schema, list[str] | None, listed),
}


def peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def check_here(name: str, item: str, size: int) -> None:
    check, annotation, body_of = SHAPES[name]
    if item == GOOD:  # every shape is held against a valid input of its size
        check, annotation = as_input, dict[str, str] if annotation is Closed else annotation
    contract, body = Contract.of(annotation), body_of(item, size)
    by_schema(Contract.of(int), "1")  # so that no import is counted
    before, refused = peak(), False
    try:
        check(contract, body)
    except ContractError:
        refused = True
    assert refused == (item == BAD)
    print(peak() - before)


def growth(name: str, item: str, size: int) -> int:
    command = [sys.executable, "-m", "benchmarks.errors", name, item, str(size)]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    for name in SHAPES:
        for size in SIZES:
            refusing, accepting = growth(name, BAD, size), growth(name, GOOD, size)
            print(f"{name}, {size / 1e6:g} MB: refusing takes {refusing / size:.1f} times its size")
            at_most("  times the memory of accepting", refusing / accepting, 2)


if __name__ == "__main__":
    check_here(sys.argv[1], sys.argv[2], int(sys.argv[3])) if sys.argv[1:] else main()
