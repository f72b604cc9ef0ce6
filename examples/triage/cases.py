"""The contracts of the triage, from its input to its output."""

import re
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, DirectoryPath, Field, field_validator

from podwall import Artifact

PLACEHOLDER = re.compile(r"\{(test|classname|name|report)\}")


def _existing(path: Path) -> Path:
    if not path.exists():
        raise ValueError("there is no such file or folder")
    return path.resolve()


Folder = Annotated[DirectoryPath, AfterValidator(_existing)]


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid")

    repo: Folder
    report: Annotated[Path, AfterValidator(_existing)]
    history: Folder | None = None
    base: str | None = None
    rerun: list[str] | None = None
    runs: int = Field(default=20, ge=1, le=1000)
    timeout: float = Field(default=300, gt=0, le=86_400)

    @field_validator("rerun")
    @classmethod
    def _keeps_names_as_data(cls, command: list[str] | None) -> list[str] | None:
        if command is None:
            return None
        used = set(PLACEHOLDER.findall(" ".join(command)))
        if not used & {"test", "name"}:
            raise ValueError('it needs an argument "{test}", where the test goes')
        if "report" not in used and any(word.startswith("--junit") for word in command):
            raise ValueError("a rerun's report must go to {report}")
        for before, word in zip([None, *command], command, strict=False):
            is_code = before is None or re.fullmatch(r"-[a-z]{0,3}c|-e|--eval", before)
            if PLACEHOLDER.search(word) and (is_code or re.search(r"""[\s;|&<>`'"(]""", word)):
                raise ValueError(
                    f"{word!r} would make a test's name part of a program. Give it as an "
                    """argument of its own: ["sh", "-c", "./test \\"$1\\"", "sh", "{test}"]"""
                )
        return command


class Checkout(BaseModel):
    """What the later stages need of a job. They go on if a rerun cleans the report away."""

    folder: Path
    base: str | None  # the commit that the diff starts from
    ours: list[Path]  # the reports and the list, which may differ from HEAD
    rerun: list[str] | None
    runs: int
    timeout: float


class History(BaseModel):
    passed: int = 0
    failed: int = 0
    unreadable: list[str] = []

    def __str__(self) -> str:
        told = f"In earlier reports it passed {self.passed} and failed {self.failed} times."
        told = told if self.passed or self.failed else "No earlier report has this test."
        return " Left out: ".join([told, *self.unreadable])


class Suspect(BaseModel):
    """A test that failed. `group` and `name` are as the report has them."""

    test: str
    group: str
    name: str
    log: list[Artifact]
    history: History = History()

    def mentions(self, file: str) -> bool:
        return is_mentioned(file, self.test, self.log)


def is_mentioned(file: str, test: str, log: list[Artifact]) -> bool:
    """Whether the log names the file, or the test is named after it."""
    path = PurePosixPath(file)
    in_log = re.compile(rf"(?<![\w.-]){re.escape(path.name)}(?!\w)")
    in_name = re.search(rf"(?<![a-z]){re.escape(path.stem.lower())}(?![a-z])", test.lower())
    return bool(in_name) or any(in_log.search(line.text) for line in log)


class Reproduction(BaseModel):
    commit: str  # at which the reruns began
    uncommitted: list[str] = []  # before the first rerun, or after any
    passed: int = 0
    failed: int = 0
    not_run: int = 0
    obstacle: str = ""  # why the last of those did not run

    def __str__(self) -> str:
        told = f"At {self.commit[:12]} it passed {self.passed} and failed {self.failed} reruns."
        if self.not_run:
            told += f" Another {self.not_run} could not run it: {self.obstacle}"
        return told


class Case(BaseModel):
    """All that the pod and its checkpoint know. Members cite the artifacts."""

    test: str
    head: str  # read after the reruns
    past: History
    reproduction: Reproduction | None
    log: list[Artifact]
    history: Artifact
    diff: list[Artifact]
    reruns: Artifact

    @classmethod
    def of(
        cls, suspect: Suspect, head: str, diff: list[Artifact], reproduction: Reproduction | None
    ) -> Self:
        return cls(
            test=suspect.test,
            head=head,
            past=suspect.history,
            reproduction=reproduction,
            log=suspect.log,
            history=Artifact(id="history", text=str(suspect.history)),
            diff=diff or [Artifact(id="diff", text="There is no diff to read.")],
            reruns=Artifact(id="reruns", text=str(reproduction or "The reruns broke down.")),
        )


class Verdict(StrEnum):
    FLAKY = "flaky"
    BROKEN = "broken"
    UNKNOWN = "unknown"


class Triaged(BaseModel):
    test: str
    quarantined: bool
    reason: str
