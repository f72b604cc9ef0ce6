"""Running a governed function's source on this host, in a process of its own."""

import asyncio
import json
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic_core import to_json

from podwall.base.errors import ContractError, CutShort
from podwall.core.limits import PAYLOAD_BYTES
from podwall.integrations.unity.signatures import FunctionDefinition
from podwall.integrations.unity.translation import query_of
from podwall.work.calls.faults import ProviderError

_CHILD = Path(__file__).with_name("child.py")
_INHERITED = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "SYSTEMROOT")  # and so no secrets


def obstacles(definition: FunctionDefinition) -> Iterator[str]:
    if definition.language not in ("PYTHON", "SQL"):
        yield f"it is written in {definition.language}, which needs warehouse="
    elif definition.is_table:
        yield "it returns a table, which needs warehouse="
    elif not definition.body.strip():
        yield "the catalog does not show you its source"
    elif definition.language == "SQL":
        try:
            query_of(definition)
        except ContractError as error:
            yield str(error)


async def run(who: str, definition: FunctionDefinition, arguments: dict[str, Any]) -> Any:
    job: tuple[str, str, object] = ("PYTHON", definition.body, arguments)
    if definition.language == "SQL":
        job = ("SQL", query_of(definition), [to_json(arguments).decode()] if arguments else [])
    with TemporaryDirectory(prefix="podwall-") as folder:
        answer, code = await _in_a_child(pickle.dumps(job), folder)
    if len(answer) > PAYLOAD_BYTES:
        raise CutShort(f"{who} gave more than the limit of 16 MiB.")
    with suppress(ValueError, RecursionError):
        match json.loads(answer, parse_float=Decimal):
            case {"value": value}:
                return value
            case {"error": error}:
                raise ProviderError(f"{who} raised {error:.600}")
    raise ProviderError(f"{who} gave no result: its process ended with {code}.")


async def _in_a_child(job: bytes, folder: str) -> tuple[bytes, int]:
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", _CHILD),
        env=env | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path)), "TZ": "UTC"},
        cwd=folder,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    assert child.stdin and child.stdout
    answer = bytearray()
    try:
        child.stdin.write(job)  # left open: the child exits at its close, as when we are killed
        while len(answer) <= PAYLOAD_BYTES and not answer.endswith(b"\n"):
            if not (part := await child.stdout.read(1 << 16)):
                await child.wait()
                break
            answer += part
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
        child.stdin.close()
        await child.stdout.read()
        code = await child.wait()
    return bytes(answer), code
