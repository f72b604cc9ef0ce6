"""APP: importing the user's code, and finding its pipelines and its `runtime` function."""

import importlib
import importlib.util
import inspect
import logging
import os
import sys
import sysconfig
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import podwall
from podwall.base.errors import InputError, LedgerError, PodwallError
from podwall.cli import output
from podwall.define.choreography import Choreography
from podwall.define.pipeline import AnyPipeline, Pipeline, program_of
from podwall.define.schedule import Schedule, schedules_in

if TYPE_CHECKING:
    from podwall.runtime import Runtime

T = TypeVar("T")

_NOT_THE_USERS = ("<", os.path.dirname(podwall.__file__) + os.sep, sysconfig.get_path("stdlib"))


@dataclass(frozen=True)
class App:
    source: str  # the file or module as it was typed, without `:name`
    module: ModuleType
    name: str | None

    def all_of(self, kind: type[T]) -> dict[str, T]:
        """The module's objects of one kind by name. If APP has a `:name`, only that one."""
        found: dict[int, tuple[str, T]] = {}
        for name, value in vars(self.module).items():
            if isinstance(value, kind) and self.name in (None, name):
                found.setdefault(id(value), (name, value))
        return dict(found.values())

    def one_of(self, kind: type[T]) -> T:
        return self._only(self.all_of(kind), kind.__name__.lower())

    def pipelines(self) -> list[AnyPipeline]:
        """The named pipeline, or else every one that can be run directly."""
        return list(self._runnable().values()) or [self.pipeline()]

    def served(self) -> list[AnyPipeline | Choreography]:
        """The named pipeline or choreography, or else all of them, also those of schedules."""
        choreographies = self.all_of(Choreography).values()
        scheduled = [schedule._pipeline for schedule in self.schedules()]
        own = self._runnable().values() if choreographies or scheduled else self.pipelines()
        return [*dict.fromkeys([*own, *scheduled]), *choreographies]

    def schedules(self) -> list[Schedule]:
        return schedules_in(self.all_of(Schedule).values())

    def all_to_serve(self) -> list[AnyPipeline | Choreography | Schedule]:
        """For a worker. It warns of the module's schedules that a `:name` leaves out."""
        own, whole = self.schedules(), replace(self, name=None)
        if left_out := [
            f"'{one.name}'" for one in whole.all_of(Schedule).values() if one not in own
        ]:
            logging.getLogger("podwall").warning(
                "This worker does not fire %s. To serve the whole app, leave out ':%s'.",
                ", ".join(left_out),
                self.name,
            )
        return [*self.served(), *own]

    def pipeline(self) -> AnyPipeline:
        if self.all_of(Choreography) and not self.all_of(Pipeline):
            raise InputError(
                f"{self.name or self.source} is a choreography, which events set going. "
                "See: podwall publish --help"
            )
        pipeline = self._only(self._runnable() or self.all_of(Pipeline), "pipeline")
        program_of(pipeline)
        return pipeline

    @asynccontextmanager
    async def runtime(self, **options: Any) -> AsyncIterator["Runtime"]:
        """Open the app's own Runtime. Each of `options` that is not None replaces the app's."""
        from podwall.runtime import OPTION_OVERRIDES, Runtime

        overriding = [{key: value for key, value in options.items() if value is not None}]
        make = getattr(self.module, "runtime", None)
        token = OPTION_OVERRIDES.set(overriding)
        async with AsyncExitStack() as stack:
            failed = f"The function `runtime` of {self.source} failed"
            try:
                with user_errors(failed, passing=(InputError, LedgerError)):
                    made = await _enter(make, stack) if callable(make) else Runtime()
                if not isinstance(made, Runtime):
                    raise InputError(f"{failed}: it gave {made!r:.60}, not a Runtime.")
                if made._opened is None:
                    await stack.enter_async_context(made)
            finally:
                OPTION_OVERRIDES.reset(token)
            if options.get("ledger") is None:
                output.name_ledger(made._options.get("ledger"))
            yield made

    @asynccontextmanager
    async def settings(self) -> AsyncIterator[dict[str, Any]]:
        """The app's Runtime options, whose resources stay open in the block. No run is touched."""
        if not callable(getattr(self.module, "runtime", None)):
            yield {}
            return
        async with self.runtime(
            ledger=":memory:", engine="local", broker="local", serve=[]
        ) as idle:
            yield dict(idle._options)

    def _runnable(self) -> dict[str, AnyPipeline]:
        return {n: p for n, p in self.all_of(Pipeline).items() if len(p._program.inputs) == 1}

    def _only(self, found: dict[str, T], noun: str) -> T:
        if len(found) == 1:
            return next(iter(found.values()))
        if found:
            raise InputError(
                f"{self.source} has more than one {noun}: {', '.join(found)}. "
                f"Name one, as in {self.source}:{next(iter(found))}"
            )
        if self.name:
            raise InputError(f"'{self.name}' in {self.source} is not a {noun}.")
        raise InputError(f"{self.source} has no {noun}.")


def load(spec: str) -> App:
    source, _, name = spec.rpartition(":")
    if not (source and name.isidentifier()):
        source, name = spec, ""
    is_module = not source.endswith(".py") and all(map(str.isidentifier, source.split(".")))
    is_data = source.lower().endswith((".csv", ".json", ".jsonl")) and os.path.isfile(source)
    if is_data or not (is_module or (source.endswith(".py") and os.path.isfile(source))):
        raise InputError(f"'{source}' is no Python file. APP is file.py[:name] or a module.")
    with user_errors(f"{source} cannot be imported"):
        module = _import_module(source) if is_module else _import_file(Path(source).resolve())
    if name and name not in vars(module):
        known = ", ".join(App(source, module, None).all_of(Pipeline)) or "none"
        raise InputError(f"{source} has no '{name}'. Its pipelines: {known}.")
    return App(source, module, name or None)


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Import a file so that it can import its neighbours, and in a package use relative imports."""
    root, name = path.parent, path.stem.replace(".", "_")
    sys.path.insert(0, str(root))
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, name = root.parent, f"{root.name}.{name}"
        sys.path.append(str(root))
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"podwall_app_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


async def _enter(make: Any, stack: AsyncExitStack) -> object:
    if inspect.isasyncgenfunction(make):
        make = asynccontextmanager(make)
    elif inspect.isgeneratorfunction(make):
        make = contextmanager(make)
    made = make()
    if inspect.iscoroutine(made):
        made = await made
    if isinstance(made, podwall.Runtime):
        return made
    if hasattr(made, "__aenter__"):
        return await stack.enter_async_context(made)
    return stack.enter_context(made) if hasattr(made, "__enter__") else made


@contextmanager
def user_errors(what: str, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn an error of the user's code into an InputError that shows only the user's frames."""
    try:
        yield
    except passing:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        locations = [(f.filename, f.lineno, f.line) for f in frames if _is_users(f.filename)]
        cause = str(error)
        if isinstance(error, SyntaxError) and error.filename:
            locations.append((error.filename, error.lineno, error.text))
            cause = error.msg
        if not isinstance(error, PodwallError):
            cause = f"{type(error).__name__}: {cause}"
        lines = [
            f"\n  {file}, line {n}: {(text or '').strip()}" for file, n, text in locations[-8:]
        ]
        raise InputError(f"{what}: {cause}{''.join(lines)}") from None


def _is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and "site-packages" not in file
