"""A pytest plugin: the tests in quarantine.json still run, but their failures fail no build.

Copy it into conftest.py.
"""

import functools
import json
import os
import re
from pathlib import Path

import pytest


# Under a name of its own, so that it does not replace a hook that conftest.py has already.
@pytest.hookimpl(specname="pytest_collection_modifyitems")
def pytest_mark_quarantined(items: list[pytest.Item]) -> None:
    if "TRIAGE_RERUN" in os.environ:  # the triage must see real failures
        return
    listed_in = functools.cache(_quarantined)
    for item in items:
        name = re.sub(r"@[^\]]*$", "", item.nodeid.partition("::")[2])  # without xdist's group
        for folder in item.path.parents:
            if reasons := listed_in(folder):
                file = item.path.relative_to(folder).as_posix()
                if reason := reasons.get(f"{file}::{name}"):
                    item.add_marker(pytest.mark.xfail(reason=reason, strict=False))


def _quarantined(folder: Path) -> dict[str, str]:
    path = folder / "quarantine.json"
    if not path.is_file():
        return {}
    try:
        return {
            entry["test"]: f"quarantined by run {entry.get('run')}, owner {entry.get('owner')}"
            for entry in json.loads(path.read_bytes().strip() or b"[]")
        }
    except (ValueError, TypeError, KeyError) as error:
        raise pytest.UsageError(f"{path} is no list of tests: {error!r}") from None
