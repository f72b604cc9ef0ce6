"""`podwall new`."""

import re
import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

import podwall
from podwall.base.errors import InputError
from podwall.cli import output
from podwall.cli.options import Json

_NOT_COPIED = re.compile(r"\..*|__pycache__|.*\.db(-wal|-shm)?")


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An example, such as loans.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where its files go.")],
    as_json: Json = False,
) -> None:
    """Copy an example into a folder of your own. No file is ever overwritten."""
    examples = {app.parent.name: app.parent for app in sorted(_shipped().glob("*/app.py"))}
    if name not in examples:
        raise InputError(f"There is no example {name!r:.80}. Choose from: {', '.join(examples)}.")
    files = _files_of(examples[name])
    try:
        if taken := [str(folder / file) for file in files if (folder / file).exists()]:
            raise InputError(f"Nothing was copied, since these exist: {', '.join(taken)}.")
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(examples[name] / file, folder / file)
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}.") from None
    if as_json:
        output.emit({"example": name, "files": [str(folder / file) for file in files]})
    else:
        output.say(f"Copied {output.count(len(files), 'file')} to {folder.resolve()}.")
        output.say(f"Start with {shlex.quote(str(folder / 'app.py'))}, which says how to run it.")


def _shipped() -> Path:
    """In a wheel the examples are inside the package; in a checkout they are beside src/."""
    package = Path(podwall.__file__).parent
    return (
        package / "examples" if (package / "examples").exists() else package.parents[1] / "examples"
    )


def _files_of(example: Path) -> list[Path]:
    """The example's files, without the caches and ledgers that running it leaves."""
    files = (path.relative_to(example) for path in sorted(example.rglob("*")) if path.is_file())
    return [file for file in files if not any(map(_NOT_COPIED.fullmatch, file.parts))]
