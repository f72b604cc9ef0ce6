"""What the triage asks of git. It changes nothing in the repository."""

import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from podwall import Artifact, Fatal

_FILES, _HUNKS, _HUNK_LENGTH = 6, 6, 1000
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames")


def head(folder: Path) -> str:
    return _git(folder, "rev-parse", "--verify", "HEAD").strip()


def own_folder(folder: Path) -> Path:
    return Path(_git(folder, "rev-parse", "--absolute-git-dir").removesuffix("\n"))


def base_of(folder: Path, base: str | None) -> str | None:
    """Where HEAD left `base`, or else its first parent, which a shallow clone lacks."""
    _, *parents = _git(folder, "rev-list", "--parents", "-1", "HEAD", "--").split()
    if base is not None:
        return _git(folder, "merge-base", "--end-of-options", base, "HEAD").strip()
    return parents[0] if parents else None


def pytest_files(folder: Path) -> list[str]:
    """The tracked files from which pytest, its doctests or a common plugin may collect tests."""
    kinds = ("*.py", "*.txt", "*.rst", "*.md", "*.ipynb", "*.yaml", "*.yml")
    return _names(_git(folder, "ls-files", "-z", "--", *kinds))


def uncommitted(folder: Path, but: list[Path]) -> list[str]:
    """Some of the tracked files that differ from HEAD."""
    top = Path(_git(folder, "rev-parse", "--show-toplevel").removesuffix("\n"))
    changed = _names(_git(top, *_DIFF, "--name-only", "-z", "HEAD", "--", ":!*.pyc"))
    ours = [path for path in but if not folder.is_relative_to(path)]
    return [name for name in changed if not any(map((top / name).is_relative_to, ours))][:5]


def hunks(folder: Path, base: str | None, first: Callable[[str], bool]) -> list[Artifact]:
    """A few hunks, each starting with its file's name, from the files that are wanted first."""
    if base is None:
        return []
    between = (*_DIFF, "--no-relative", base, "HEAD")
    files = _names(_git(folder, *between, "--name-only", "-z", "--"))
    texts = []
    for file in sorted(files, key=first, reverse=True)[:_FILES]:
        patch = _git(folder, *between, "--", f":(top,literal){file}")
        found = re.split(r"^(?=@@ )", patch, flags=re.MULTILINE)[1:] or ["(no lines to show)"]
        texts += [f"{file}\n{hunk[:_HUNK_LENGTH]}" for hunk in found]
    return [Artifact(id=f"diff:{n}", text=text) for n, text in enumerate(texts[:_HUNKS], 1)]


def _names(output: str) -> list[str]:
    return output.split("\0")[:-1]


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise Fatal(f"git cannot be started: {error.strerror}.") from None
    if done.returncode:
        cause = done.stderr.strip() or "it found nothing"
        raise Fatal(f"git {arguments[0]} failed in {folder}: {cause}")
    return done.stdout
