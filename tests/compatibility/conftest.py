import shutil
from pathlib import Path

import pytest

from tests.cli.warm import WarmShell
from tests.compatibility.release import Release

HERE = Path(__file__).parent


@pytest.fixture
def podwall(tmp_path):
    """The command, on a copy of the format-1 ledger, beside the program that wrote it."""
    shutil.copy(HERE / "app.py", tmp_path)
    shutil.copy(HERE / "format-1.db", tmp_path / "ledger.db")
    shutil.copy(HERE / "format-1.calls", tmp_path / "calls-before.log")
    return WarmShell(tmp_path, PODWALL_LEDGER="ledger.db")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))
