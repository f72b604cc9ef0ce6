import shutil
from pathlib import Path

import pytest

from tests.cli.warm import WarmShell
from tests.compatibility.release import Release

HERE = Path(__file__).parent


def shell_on(folder, number, program):
    """The command, on a copy of a committed ledger, beside the program that wrote it."""
    folder.mkdir(exist_ok=True)
    shutil.copy(HERE / program, folder / "app.py")
    shutil.copy(HERE / f"format-{number}.db", folder / "ledger.db")
    shutil.copy(HERE / f"format-{number}.calls", folder / "calls-before.log")
    return WarmShell(folder, PODWALL_LEDGER="ledger.db")


@pytest.fixture
def podwall(tmp_path):
    return shell_on(tmp_path, 1, "app.py")


@pytest.fixture
def on_format_2(tmp_path):
    return shell_on(tmp_path / "second", 2, "app_2.py")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))
