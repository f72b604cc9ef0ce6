"""Running one test again and again, and telling a failure from a rerun that never got to it."""

import asyncio
import os
import re
import shlex
import signal
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import junit
import repository
from cases import PLACEHOLDER, Checkout, Reproduction, Suspect

from podwall import Fatal, context

_PYTEST = [sys.executable, "-m", "pytest"] if find_spec("pytest") else ["pytest"]
_LAUNCHERS = ("py", "uv", "poetry", "pdm", "hatch", "pipenv", "coverage", "env")
_HOPELESS = 3  # if so many cannot run the test before one has, the rest are not tried


class NotRun(Exception):
    """The rerun says nothing about the test."""


async def reproduce(checkout: Checkout, suspect: Suspect) -> Reproduction:
    commit = await asyncio.to_thread(repository.head, checkout.folder)
    seen = Reproduction(commit=commit, uncommitted=await _uncommitted(checkout))
    for number in range(1, checkout.runs + 1):
        try:
            with TemporaryDirectory(prefix="triage-") as scratch:
                passed = await _passes(checkout, suspect, Path(scratch))
            seen.passed += passed
            seen.failed += not passed
        except NotRun as error:
            seen.not_run += 1
            seen.obstacle = str(error)
        # An edit between two reruns, or a test that rewrites its snapshot, would pass for chance.
        seen.uncommitted = seen.uncommitted or await _uncommitted(checkout)
        context().progress({"test": suspect.test, "rerun": number, "of": checkout.runs})
        if seen.not_run == number == _HOPELESS:
            break
    return seen


async def _uncommitted(checkout: Checkout) -> list[str]:
    return await asyncio.to_thread(repository.uncommitted, checkout.folder, but=checkout.ours)


def command_for(template: list[str], suspect: Suspect, report: Path) -> list[str]:
    values = {
        "test": suspect.test,
        "classname": suspect.group,
        "name": suspect.name,
        "report": str(report),
    }
    command = []
    for word in template:
        filled = PLACEHOLDER.sub(lambda found: values[found[1]], word)
        # pytest and others read further options from an argument that starts with @.
        if PLACEHOLDER.match(word) and (not filled or filled.startswith(("-", "@"))):
            raise NotRun(f"{filled!r:.80} would not be taken for the name of a test.")
        command.append(filled)
    return command


async def _passes(checkout: Checkout, suspect: Suspect, scratch: Path) -> bool:
    template = checkout.rerun or [*_PYTEST, "-q", "{test}"]
    report, output = scratch / "report.xml", scratch / "output"
    code = await _run(command_for(template, suspect, report), checkout, report, output)
    if report.exists():
        if (passed := _reported(report, suspect)) is not None:
            return passed
    # An exit code is a last resort: 0 may be a skip, and 1 a runner that is not installed.
    elif code in (0, 1) and not _promises_a_report(template):
        return code == 0
    raise NotRun(f"it exited with {code} and no result for the test. {_last_words(output)}".strip())


def _promises_a_report(template: list[str]) -> bool:
    """In a container, pytest is out of reach of our environment, and so of the report's place."""
    is_pytest = any(Path(word).name in ("pytest", "py.test") for word in template)
    is_near = Path(template[0]).name.startswith(_LAUNCHERS)
    return (is_pytest and is_near) or any("{report}" in word for word in template)


def _reported(report: Path, suspect: Suspect) -> bool | None:
    try:
        named = [result for result in junit.read(report) if result.name == suspect.name]
    except Fatal as error:
        raise NotRun(str(error)) from None
    # The class's name changes with pytest's root, so it only has to tell namesakes apart.
    if len({result.group for result in named}) > 1:
        named = [result for result in named if result.group == suspect.group]
    statuses = {result.status for result in named}
    if statuses == {"skipped"}:
        raise NotRun("it was skipped.")
    if any(result.uncollected for result in named):
        raise NotRun(f"it cannot be collected. {named[0].log.strip().splitlines()[-1]:.200}")
    if any(result.retries for result in named):  # the runner's own retries would hide a flaky test
        return False
    return "failed" not in statuses if statuses else None


async def _run(command: list[str], checkout: Checkout, report: Path, output: Path) -> int:
    # Through the environment, the option reaches a pytest that is behind a script as well.
    options = f"{os.environ.get('PYTEST_ADDOPTS', '')} --junitxml={shlex.quote(str(report))}"
    with output.open("wb") as sink:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=checkout.folder,
                env=os.environ | {"PYTEST_ADDOPTS": options, "TRIAGE_RERUN": "1"},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
        except OSError as error:
            raise NotRun(f"{command[0]} cannot be started: {error.strerror}.") from None
    try:
        return await asyncio.wait_for(process.wait(), checkout.timeout)
    except TimeoutError:
        raise NotRun(f"it was stopped after {checkout.timeout:g} s.") from None
    finally:
        with suppress(ProcessLookupError, PermissionError):  # what it left would upset the next
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


def _last_words(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - 300))
        return re.sub(r"[\s=!]+", " ", file.read().decode(errors="replace")).strip()
