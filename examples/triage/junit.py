"""JUnit reports, as pytest, Surefire, Gradle, Jest, Go and others write them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from podwall import Fatal, PodwallError

try:
    from junitparser import Error, Failure, JUnitXml, JUnitXmlError, Skipped, TestCase, TestSuite
    from junitparser.junitparser import Element
    from junitparser.xunit2 import FlakyError, FlakyFailure
except ModuleNotFoundError:
    raise PodwallError("The triage needs: pip install 'podwall[triage]'") from None

Status = Literal["passed", "failed", "skipped"]

# A project can rename pytest's suite, but not the order of its attributes.
_PYTEST_SUITE = ["name", "errors", "failures", "skipped", "tests"]
_XDIST_GROUP = re.compile(r"@[^\]]*$")  # as in test_write[a@b]@db


@dataclass(frozen=True)
class Result:
    group: str  # the class name
    name: str
    status: Status
    suite: str
    file: str
    log: str
    retries: int  # failures after which the runner tried again
    uncollected: bool = False  # pytest's entry for a file whose tests it could not load


def read(path: Path) -> list[Result]:
    """The totals in a report's header are often wrong, so only its test cases count."""
    try:
        with path.open("rb") as file:
            return list(_results(JUnitXml.fromfile(file), ""))
    except OSError as error:
        raise Fatal(f"{path} cannot be read: {error.strerror}.") from None
    except JUnitXmlError:
        raise Fatal(f"{path} is no JUnit report: its root must be <testsuite(s)>.") from None
    except (SyntaxError, ValueError, LookupError, RecursionError) as error:
        cause = error if path.stat().st_size else "it is empty"
        raise Fatal(f"{path} cannot be read as XML: {cause}.") from None


def read_all(place: Path, but: Path | None = None) -> list[Result]:
    """One report, or a folder of them, since some runners write one for each class."""
    files = _reports_in(place) if place.is_dir() else [place]
    if but and but != place and but.is_relative_to(place):
        files = [file for file in files if not file.is_relative_to(but)]
    if not files:
        raise Fatal(f"The folder {place} holds no .xml report.")
    return [result for file in files for result in read(file)]


def tally(folder: Path, but: Path) -> tuple[Counter[tuple[str, str, str]], list[str]]:
    """How often each (group, name, status) occurs, and what is wrong with the other files."""
    counts: Counter[tuple[str, str, str]] = Counter()
    unreadable = []
    is_inside = but.is_relative_to(folder)
    for file in _reports_in(folder):
        try:
            for result in [] if is_inside and file.is_relative_to(but) else read(file):
                counts[result.group, result.name, result.status] += 1
                counts[result.group, result.name, "failed"] += result.retries
        except Fatal as error:
            unreadable.append(str(error))
    return counts, unreadable


def _reports_in(folder: Path) -> list[Path]:
    return sorted(p for p in folder.rglob("*") if p.suffix.lower() == ".xml" and p.is_file())


def _results(parent: Element, suite: str) -> Iterator[Result]:
    # Suites nest, and Node's runner puts cases straight under the root.
    results = [_result(case, suite) for case in parent.iterchildren(TestCase)]
    attributes = parent._elem.attrib
    if suite == "pytest" or list(attributes)[:5] == _PYTEST_SUITE:
        results = [replace(r, name=_XDIST_GROUP.sub("", r.name)) for r in results]
        results = _with_retries(results, all_counted=attributes.get("tests") == str(len(results)))
    yield from results
    for child in (*parent.iterchildren(TestSuite), *parent.iterchildren(JUnitXml)):
        yield from _results(child, child.name or suite)


def _with_retries(results: list[Result], all_counted: bool) -> list[Result]:
    """pytest-rerunfailures writes each failure that it retries as an empty case, like a pass.

    The suite's total leaves those out. That tells them from a test that really passed twice.
    """
    last = {(result.group, result.name): result for result in results}
    retries: Counter[tuple[str, str]] = Counter()
    kept = []
    for result in results:
        final = last[test := (result.group, result.name)]
        if result is final:
            kept.append(replace(result, retries=result.retries + retries[test]))
        elif result.status == "passed" and (final.status == "failed" or not all_counted):
            retries[test] += 1
        else:
            kept.append(result)
    return kept


def _result(case: TestCase, suite: str) -> Result:
    faults = [*case.iterchildren(Failure), *case.iterchildren(Error)]
    attributes = case._elem.attrib
    skipped = case.child(Skipped) is not None or attributes.get("status") in ("disabled", "notrun")
    texts = []
    for fault in faults:
        message, text = (fault.message or "").strip(), fault.text or ""
        texts += [text] if message.partition("\n")[0] in text else [message, text]
    return Result(
        group=case.classname or "",
        name=case.name or "",
        status="failed" if faults else "skipped" if skipped else "passed",
        suite=suite,
        file=attributes.get("file", "").replace("\\", "/"),
        log="\n".join([*texts, case.system_err or "", case.system_out or ""]) if faults else "",
        retries=len([*case.iterchildren(FlakyFailure), *case.iterchildren(FlakyError)]),
        uncollected=any(fault.message == "collection failure" for fault in faults),
    )


class Names:
    """pytest writes tests/test_a.py::TestB as the class tests.test_a.TestB. This goes back."""

    def __init__(self, test_files: Iterable[str], folders: Sequence[str] = ()) -> None:
        """The files are relative to the last of `folders`, each of which lies in the one before."""
        self._files = set(test_files)
        modules = {file.removesuffix(".py").replace("/", "."): file for file in self._files}
        others = defaultdict(list)  # pytest's root may lie below that folder, or above it
        for module, file in modules.items():
            parts = module.split(".")
            for start in range(1, len(parts) - (not file.endswith(".py"))):
                others[".".join(parts[start:])].append(file)
            for start in range(len(folders)):
                others[".".join([*folders[start:], module])].append(file)
        self._modules = {m: files[0] for m, files in others.items() if len(files) == 1} | modules

    def of(self, result: Result) -> str:
        """pytest's id for a test in one of the files, and otherwise CLASS::NAME."""
        parts = result.group.split(".") if result.group else []
        if not parts and result.name in self._modules:  # the whole file could not be imported
            return self._modules[result.name]
        for cut in range(len(parts), 0, -1):
            if file := self._modules.get(".".join(parts[:cut])):
                return "::".join([file, *parts[cut:], result.name])
        if result.file in self._files:
            return "::".join([result.file, *parts[-1:], result.name])
        group = result.group or result.suite
        return result.name if group in ("", result.name) else f"{group}::{result.name}"
