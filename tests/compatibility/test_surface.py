"""The public surface only grows. `PODWALL_PIN=1 pytest tests/compatibility` pins what is new."""

import os
from importlib import import_module
from pathlib import Path

import pytest

from tests.cli.shell import ROOT
from tests.compatibility import surface
from tests.integrations.calls import no_real_accounts  # noqa: F401

LISTS_WITHOUT_KEYS = {
    "fork .tools",
    "why .causes[].refused",
    "bisect .first.inputs[].path",
    "bisect .together.inputs[].path",
    "check .warnings",
    "show .parents",
    "trace .closed[].kept",
    "why .causes[].inputs[].path",
    "why .pods[].changes[].new_evidence",
}


def hold_to(name, lines):
    path, found = Path(__file__).with_name("pinned") / f"{name}.txt", set(lines)
    pinned = set(path.read_text().splitlines())
    assert not pinned - found, "Users' programs may depend on these, so they must stay."
    if os.environ.get("PODWALL_PIN"):
        path.write_text("".join(f"{line}\n" for line in sorted(found)))
    else:
        assert not found - pinned, "These are new. Pin them for good, or make them private."


@pytest.mark.parametrize("part", [surface.python, surface.flags, surface.routes])
def test_names_signatures_flags_and_routes_stay(part):
    hold_to(part.__name__, part())


def test_json_keys_stay(podwall, on_format_2):
    places = [*surface.json_places(podwall), *surface.json_places_on_format_2(on_format_2)]
    hold_to("json", (path for path, _ in places))
    empty = {path for path, value in places if value == []}
    never_filled = empty - {path for path, value in places if value}
    assert never_filled <= LISTS_WITHOUT_KEYS, "Fill these in troubles.py, to pin what they hold."


@pytest.mark.servers
@pytest.mark.usefixtures("no_real_accounts")
def test_json_keys_of_commands_that_are_or_need_a_server_stay(podwall):
    hold_to("json-servers", (path for path, _ in surface.json_places_with_servers(podwall)))


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    names = [name for module in surface.MODULES for name in import_module(module).__all__]
    assert not [name for name in names if f"`{name}`" not in page]
