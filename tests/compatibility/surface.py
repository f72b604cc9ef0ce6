"""What users' programs can depend on, as lines of text: one for each thing that must stay."""

import asyncio
import dataclasses
import inspect
import json
import shlex
import shutil
import sqlite3
import tomllib
from contextlib import closing
from enum import Enum
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import typer
from pydantic import BaseModel

from tests.cli.shell import ROOT
from tests.integrations.scripted import Scripted

MODULES = [
    "podwall",
    "podwall.console",
    "podwall.testing",
    "podwall.integrations.langgraph",
    "podwall.integrations.mlflow",
    "podwall.integrations.serving",
    "podwall.integrations.unity",
]
# In this order, on the format-1 ledger.
COMMANDS = [
    "runs",
    "show declined",
    "show rejected",
    "show paid --version 0",
    "inbox",
    "inbox QUESTION",
    "breakers",
    "breakers tax",
    "why declined",
    "why rejected",
    "why doubt",
    "why asks",
    "why forked",
    "diff paid declined",
    "diff declined paid",
    "replay app.py paid",
    "bisect paid --check app.py:never_holds",
    "drill app.py:sale",
    "pods",
    "trace",
    "trace dead",
    "dead-letters",
    "check app.py",
    "graph app.py:sale",
    "paths ledger.db",
    "verify",
    "export delta tables",
    "new loans copy",
    "fork app.py paid --from pay --force",
    "fork app.py declined --from pay --force",
    """run app.py:sale '{"fate": "declined", "items": []}'""",
    """publish app.py:books Receipt '{"total": 1}'""",
    "answer QUESTION 1",
    """signal waits arrived '"here"'""",
    "resolve doubt pay --not-done",
    "cancel mid-debate",
    "worker app.py --until-idle",
    "prune --older-than 1s",
    "users add ann --role approver --owner sales",
    "users",
    "users remove ann",
]
# Then these, on the ledger that troubles.py records.
TROUBLES = [
    "why hazardous",
    "why debated-0",
    "show debated-0",
    "show looped",
    "why looped",
    "pods",
    "costs",
    "trace closed",
    "bisect hazardous --check troubles.py:clashes --every",
    "replay troubles.py hazardous debated-1",
    "drill troubles.py:hazardous",
    "check troubles.py",
    "paths branching.csv",
    "retry closed:desk:undo",
    "dead-letters --discard --all",
    "verify",
]
# And these, on a run of agents.py.
AGENTS = [
    "replay agents.py looped",
    "bisect looped --check agents.py:has_no_note",
    "fork agents.py looped --from support --dry-run",
    "drill agents.py",
]
# And these, on the ledger of format 2.
ON_FORMAT_2 = [
    "queues",
    "schedules",
    "schedules closing",
    "why behind",
    "graph app.py:chat",
    "erase --history",
    "cancel behind",
    "cancel asks",
    "erase --run first",
]
_GOVERNED = """
    from app import Receipt, Ref, pipeline
    from podwall.integrations.unity import function_stage

    @function_stage("a.b.band", returns=str, run_source=True)
    def band(receipt: Receipt) -> Receipt:
        return receipt

    @pipeline
    def banded(receipt: Ref[Receipt]) -> Ref[str]:
        return band(receipt)
"""
_USERS_DATA = {
    "labels",
    "data",
    "output",
    "schema",
    "about",
    "arms",
    "arguments",
    "proposed",
    "result",
}


def python():
    for name in MODULES:
        module = import_module(name)
        for member in module.__all__:
            yield from _described(f"{name}.{member}", getattr(module, member))
    context = import_module("podwall.define.context")
    yield from _described("podwall.context()", context.Context)
    yield from _described("podwall.context().budget", context.Allowance)
    yield from _described("podwall.context().budget.reserve()", context.Reservation)
    turn = import_module("podwall.define.positions").Turn
    yield from _described("podwall.Transcript.turns[]", turn)
    app = import_module("tests.compatibility.app")
    for each in (app.pay, app.sale, app.books):
        own = (name for name in vars(each) if not name.startswith("_"))
        yield from (f"podwall.{type(each).__name__}.{name}" for name in own)
    options = import_module("podwall.define.stage").StageOptions.__annotations__
    yield from (f"podwall.stage({option}) keyword-only" for option in options)
    yield from _parameters("podwall.pipeline(...)", type(import_module("podwall").pipeline))


def _described(name, thing):
    yield name + (" is async" if inspect.iscoroutinefunction(thing) else "")
    if not inspect.isclass(thing):
        yield from _parameters(name, thing) if callable(thing) else ()
    elif issubclass(thing, Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in thing)
    elif issubclass(thing, Exception):
        bases = (base.__name__ for base in thing.__mro__[1:-3])
        yield from (f"{name} is a {base}" for base in bases if base not in _PRIVATE)
        if "__init__" in vars(thing) and name.removeprefix("podwall.") not in _ONLY_RECEIVED:
            yield from _parameters(name, thing)
    elif issubclass(thing, BaseModel):
        yield from (f"{name}.{field}" for field in thing.model_fields)
    else:
        yield from _members(name, thing)


def _members(name, cls):
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(cls) if f.name[0] != "_")
    if name.removeprefix("podwall.") not in _ONLY_RECEIVED:
        yield from _parameters(name, cls)
    for base in cls.__mro__:
        for member in vars(base) if base.__module__.startswith("podwall") else ():
            if not member.startswith("_") and f"{cls.__name__}.{member}" not in _PRIVATE:
                yield from _described(f"{name}.{member}", getattr(cls, member))


# A public class has these for podwall's own use, and the reference leaves them out.
_PRIVATE = {"CutShort", "Clock.sleep_until"}
# Users get these from podwall, and never construct them.
_ONLY_RECEIVED = {
    *("InboxItem", "Pipeline", "Ref", "Run", "RunEvent", "Stage"),
    *("context()", "context().budget", "context().budget.reserve()"),
    *(f"testing.{name}" for name in ("Call", "DrillError", "Report", "Trial")),
}


def _parameters(name, function):
    parameters = inspect.signature(function).parameters.values()
    for place, each in enumerate(p for p in parameters if p.name != "self"):
        how = f"at {place}" if each.kind <= each.POSITIONAL_OR_KEYWORD else each.kind.description
        is_plain = isinstance(each.default, str | int | float | tuple | None)
        default = f" = {each.default!r}" if is_plain else " = ..."
        yield f"{name}({each.name}) {how}{'' if each.default is each.empty else default}"


def flags():
    from podwall.cli import COMMANDS, _parser

    pending = [("podwall", typer.main.get_command(_parser(list(COMMANDS))))]
    for name, command in pending:
        pending += [(f"{name} {sub}", c) for sub, c in getattr(command, "commands", {}).items()]
        for place, parameter in enumerate(command.params):
            for word in parameter.opts + parameter.secondary_opts:
                what = word if word.startswith("-") else f"argument {place + 1}"
                yield f"{name} {what}{' (required)' if parameter.required else ''}"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"pip install podwall[{extra}]" for extra in project["optional-dependencies"])


def routes():
    from podwall import Runtime
    from podwall.console import create_app
    from tests.compatibility import app

    api = create_app(Runtime(":memory:", serve=[app.sale, app.books])).openapi()
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield from (f"{route} gives {code}" for code in operation["responses"])
            yield from (f"{route} takes {p['name']}" for p in operation.get("parameters", ()))
    for name, schema in api["components"]["schemas"].items():
        yield from (f"{name}.{key}" for key in schema.get("properties", ()))


def json_places(podwall):
    question = podwall("inbox", "--owner=sales", "--json").json[0]["id"]
    for line in COMMANDS:
        yield from _printed(podwall, line.replace("QUESTION", question))
    agents = {"PODWALL_LEDGER": "agents.db"}
    shutil.copy(Path(__file__).with_name("agents.py"), podwall.folder)
    podwall("run", "agents.py", '"Help"', "--id=looped", env=agents)
    _make_trouble(podwall)
    for line in AGENTS:
        yield from _printed(podwall, line, env=agents)
    for line in TROUBLES:
        yield from _printed(podwall, line, env={"PODWALL_LEDGER": "troubles.db"})


def json_places_on_format_2(podwall):
    for line in ON_FORMAT_2:
        yield from _printed(podwall, line)


def _make_trouble(podwall):
    from tests.compatibility import troubles

    asyncio.run(troubles.record(podwall.folder / "troubles.db"))
    with closing(sqlite3.connect(podwall.folder / "troubles.db")) as ledger:
        (name,) = ledger.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchone()
        ledger.execute(f"DROP TRIGGER {name}")
    shutil.copy(troubles.__file__, podwall.folder)
    podwall.write("later", "")
    routes = [f"a{middle}de" for middle in "bc" * 20]
    rows = [f"{n},0,{a},{b}" for n, route in enumerate(routes) for a, b in pairwise(route)]
    podwall.write("branching.csv", "\n".join(["run_id,ts,from,to", *rows]))


def json_places_with_servers(podwall):
    for words in (["console"], ["serve", "app.py"]):
        with podwall.start(*words, "--port=0", "--json") as process:
            try:
                yield from _places(f"{words[0]} ", json.loads(process.stdout.readline()))
            finally:
                process.kill()
    podwall.write("governed.py", _GOVERNED)
    with Scripted(partial(_catalog, [])) as catalog:
        for line in ("push governed.py a.b", "check governed.py a.b", "pull a.b schemas"):
            env = {"UNITY_CATALOG_URL": catalog.url}
            yield from _printed(podwall, f"contracts {line}", env, named_by=2)


def _catalog(functions, request):
    if request.method == "POST":
        functions.append(request.json["function_info"])
        return 200, functions[-1]
    if "?" in request.path:
        return 200, {"functions": functions}
    return 404, {"error_code": "NOT_FOUND", "message": "There is no such function."}


def _printed(podwall, line, env=None, named_by=1):
    words = shlex.split(line)
    result = podwall(*words, "--json", code=None, env=env)
    assert result.out, f"{line}: {result.err}"
    return _places(" ".join(words[:named_by]) + " ", result.json)


def _places(path, data):
    """Each key's path, with its value."""
    if isinstance(data, list):
        for item in data:
            yield from _places(f"{path}[]", item)
    elif isinstance(data, dict):
        for key, value in data.items():
            yield f"{path}.{key}", value
            if key not in _USERS_DATA:
                yield from _places(f"{path}.{key}", value)
