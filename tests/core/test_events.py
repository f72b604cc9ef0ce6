"""An event that `decide` does not know could be written, and never read again."""

import re
from importlib import import_module
from pathlib import Path

import podwall
from podwall.core.decide import EVENTS
from podwall.core.events import Event


def subclasses(cls):
    for subclass in cls.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


def test_every_event_with_a_kind_is_registered_under_a_kind_of_its_own():
    root = Path(podwall.__file__).parent
    for path in root.rglob("*.py"):  # also the modules that `decide` does not import
        if re.search(r"@(events\.)?event\(", path.read_text(encoding="utf-8")):
            import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
    ours = {cls for cls in subclasses(Event) if cls.__module__.startswith("podwall.")}
    assert {cls for cls in ours if hasattr(cls, "kind")} == set(EVENTS)
    assert len({cls.kind for cls in EVENTS}) == len(EVENTS)
