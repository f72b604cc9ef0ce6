"""The process in which fetched source runs: a job on standard input, one line of JSON out.

It is run as a script and imports nothing of podwall, so that it starts quickly.
"""

import ast
import json
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any

_FILE = "<function>"


def main() -> None:
    language, body, arguments = pickle.load(sys.stdin.buffer)
    answers, parent = os.fdopen(os.dup(1), "wb"), os.dup(0)
    with open(os.devnull, "r+") as nowhere:  # what the function prints or reads is not ours
        os.dup2(nowhere.fileno(), 0)
        os.dup2(nowhere.fileno(), 1)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    try:
        answer = _sql(body, arguments) if language == "SQL" else _python(body, arguments)
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" on line {frame.lineno}" for frame in frames if frame.filename == _FILE]
        answer = json.dumps({"error": f"{type(error).__name__}{''.join(lines[-1:])}: {error}"})
    answers.write(answer.encode() + b"\n")
    answers.flush()


def _end_with(parent: int) -> None:
    os.read(parent, 1)
    with suppress(AttributeError):  # Windows has no process groups
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def _python(body: str, arguments: dict[str, Any]) -> str:
    statements = _statements(body if _is_whole(body) else body.replace("\\n", "\n"))
    module = ast.parse("def function(): pass")
    definition: Any = module.body[0]
    definition.body, definition.args.args = statements, [ast.arg(name) for name in arguments]
    names: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(module), _FILE, "exec"), names)
    return json.dumps({"value": names["function"](*arguments.values())}, default=_json_default)


def _is_whole(body: str) -> bool:
    """Whether it can run as it is. The catalog's own samples have a backslash and n between lines.

    Those are a syntax error, unless a comment comes first and swallows the `return`.
    """
    with suppress(SyntaxError):
        nodes = (node for statement in _statements(body) for node in ast.walk(statement))
        return any(isinstance(node, ast.Return | ast.Raise) for node in nodes) or "#" not in body
    return False


def _statements(body: str) -> list[ast.stmt]:
    """The catalog holds a body without its `def`. Indenting it would change its long strings."""
    try:
        return ast.parse(body, _FILE).body
    except IndentationError:
        block = ast.increment_lineno(ast.parse(f"if True:\n{body}", _FILE), -1).body
        return [*block[0].body, *block[1:]]  # type: ignore[attr-defined]


def _json_default(value: Any) -> Any:
    if isinstance(value, date | Decimal):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise TypeError(f"its result holds a {type(value).__name__}, which has no SQL type")


def _sql(query: str, parameters: list[str]) -> str:
    import duckdb

    closed = {"enable_external_access": False, "autoinstall_known_extensions": False}
    with duckdb.connect(config={**closed, "threads": 1}) as connection:
        connection.execute("SET TimeZone = 'UTC'")  # as a warehouse's is by default
        [[answer]] = connection.execute(query, parameters).fetchall()
    return str(answer)


if __name__ == "__main__":
    main()
