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
from podwall.integrations.remote.http import ServiceError
from podwall.integrations.unity.signatures import Governed
from podwall.integrations.unity.translation import query_of

_CHILD = Path(__file__).with_name("child.py")
_INHERITED = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "SYSTEMROOT")  # so no token is


def obstacles(governed: Governed) -> Iterator[str]:
    if governed.language not in ("PYTHON", "SQL"):
        yield f"it is written in {governed.language}, which needs warehouse="
    elif governed.is_table:
        yield "it returns a table, which needs warehouse="
    elif not governed.body.strip():
        yield "the catalog does not show you its source"
    elif governed.language == "SQL":
        try:
            query_of(governed)
        except ContractError as error:
            yield str(error)


async def run(who: str, governed: Governed, arguments: dict[str, Any]) -> Any:
    job: tuple[str, str, object] = ("PYTHON", governed.body, arguments)
    if governed.language == "SQL":
        job = ("SQL", query_of(governed), [to_json(arguments).decode()] if arguments else [])
    with TemporaryDirectory(prefix="podwall-") as folder:
        answer, code = await _in_a_child(pickle.dumps(job), folder)
    if len(answer) > PAYLOAD_BYTES:
        raise CutShort(f"{who} gave more than the limit of 16 MiB.")
    with suppress(ValueError, RecursionError):
        match json.loads(answer, parse_float=Decimal):
            case {"value": value}:
                return value
            case {"error": error}:
                raise ServiceError(f"{who} raised {error:.600}")
    raise ServiceError(f"{who} gave no result: its process ended with {code}.")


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
        child.stdin.write(job)  # it stays open: the child ends when it closes, as at our death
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
