"""The outline as a Python module that imports, type-checks and runs before anything is filled in.

An agent's name reaches the file in two ways only: reduced to an identifier, or quoted in a comment.
"""

import builtins
import hashlib
import keyword
import re
import textwrap
import unicodedata
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from podwall.base.errors import InputError
from podwall.paths import wording
from podwall.paths.outline import Repeat, Step, outline
from podwall.paths.regions import Region
from podwall.paths.report import LogReport

MOST_STAGES = 2000

_INPUTS = 8  # that a stage can take
_LONGEST = 40
_CHECKSUM_LINE = "# podwall paths overwrites this file only while it is unedited: "
_RESERVED = "branch case flow outcome pipeline proposal repeat runtime stage talk work"
_TEMPLATES = Environment(
    loader=PackageLoader("podwall.paths"),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def render(report: LogReport) -> str:
    module = _Module(report)
    body = list(module.wire(outline(report)))
    about = [wording.totals(report), f"Shape: {report.structure.shape}.", wording.caution(report)]
    text = _TEMPLATES.get_template("skeleton.py.jinja").render(
        about=textwrap.fill(" ".join(filter(None, about)), 96),
        imports=sorted(module.imports),
        definitions=module.definitions,
        body=body,
    )
    return _with_checksum(text)


def is_untouched(path: Path) -> bool:
    """Whether writing over the file would lose nobody's work."""
    text = path.read_text(encoding="utf-8", errors="replace")
    return not text or text == _with_checksum(text.rpartition(f"\n\n{_CHECKSUM_LINE}")[0])


def _with_checksum(text: str) -> str:
    return f"{text}\n\n{_CHECKSUM_LINE}{hashlib.sha256(text.encode()).hexdigest()[:12]}\n"


def _identifier(agent: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unicodedata.normalize("NFKC", agent)).lower()
    letters = "".join(c if c.isalnum() and f"_{c}".isidentifier() else " " for c in words)
    # Python compares identifiers in this form.
    name = unicodedata.normalize("NFKC", "_".join(letters.split()))[:_LONGEST].rstrip("_")
    return name if name.isidentifier() else f"agent_{name}".rstrip("_")


class _Module:
    def __init__(self, report: LogReport) -> None:
        self.imports = {"Artifact", "Ref", "pipeline", "stage"}
        self.definitions: list[str] = []
        self._found = report.structure
        self._parts = _TEMPLATES.get_template("parts.py.jinja").module
        self._taken = {*keyword.kwlist, *dir(builtins), *_RESERVED.split(), "reveal_type"}
        self._stages: dict[str, str] = {}
        self._calls = 0

    def wire(self, steps: list[Step]) -> Iterator[str]:
        """The lines of a pipeline's body. What they call is defined on the way."""
        for step in steps:
            if isinstance(step, Region):
                yield self._region(step)
            elif isinstance(step, Repeat):
                yield from self._repeat(step)
            else:
                yield from self._wave([self._stage(agent) for agent in step])

    def _name(self, wanted: str, role: str = "") -> str:
        tries = chain([wanted, f"{wanted}_{role}".rstrip("_")], (f"{wanted}_{n}" for n in count(2)))
        name = next(name for name in tries if name not in self._taken)
        self._taken.add(name)
        return name

    def _define(self, part: str, *arguments: object) -> None:
        self.definitions.append(getattr(self._parts, part)(*arguments).strip())

    def _stage(self, agent: str) -> str:
        self._calls += 1
        if self._calls > MOST_STAGES:
            raise InputError(f"The spine has over {MOST_STAGES:,} steps, the limit of --emit.")
        if agent not in self._stages:
            self._stages[agent] = self._name(_identifier(agent), "agent")
            self._define("agent", self._stages[agent], _quoted(agent))
        return self._stages[agent]

    def _wave(self, stages: list[str]) -> Iterator[str]:
        calls = [(stage, f"{stage}(work)") for stage in stages]
        while len(calls) > 1:
            some, merge = calls[:_INPUTS], self._name("merge")
            self._define("merge", merge, [stage for stage, _ in some])
            arguments = textwrap.indent("".join(f"{call},\n" for _, call in some), "    ")
            calls = [*calls[_INPUTS:], (merge, f"{merge}(\n{arguments})")]
        yield from f"work = {calls[0][1]}".split("\n")

    def _repeat(self, loop: Repeat) -> Iterator[str]:
        lines = list(self.wire(loop.body))
        body, test = self._name("one_round"), self._name("is_done")
        self._define("loop", body, test, lines)
        self.imports.add("repeat")
        call = f"repeat(work, {body}, until={test}, at_most={loop.at_most})"
        if loop.is_optional:
            self.imports.add("branch")
            arguments = [test, "work", "then=lambda: work", f"otherwise=lambda: {call}"]
            yield from ("work = branch(", *(f"    {argument}," for argument in arguments), ")")
        else:
            yield f"work = {call}"

    def _region(self, region: Region) -> str:
        if self._found.varies_everywhere:
            name = self._name("free_talk")
            self._define("swarm", name, _quoted(wording.names(region.agents), 400))
            return f"work = {name}(work)"
        self.imports |= {"Budget", "Outcome", "Pod", "Position", "Proposal", "Transcript"}
        members = {self._name(_identifier(a), "member"): _quoted(a) for a in region.agents}
        pod, check, settle = map(self._name, ("debate", "check_verdict", "use_verdict"))
        verdict, questions = self._name("Verdict"), wording.QUESTIONS
        self._define("pod", pod, verdict, members, check, settle, questions, region.is_one_choice)
        return f"work = {settle}(work, {pod}(work))"


def _quoted(name: str, width: int = 70) -> str:
    """`repr` escapes whatever could end a comment or reorder its line."""
    return repr(wording.short(name, width))
