"""As much of a value as a page can show."""

from itertools import islice
from typing import Any

_PARTS, _CHARACTERS, _LEVELS = 400, 40_000, 8


def excerpt(data: Any) -> tuple[Any, bool]:
    """The beginning of some JSON data, and whether any of it is missing."""
    parts, characters, is_cut = _PARTS, _CHARACTERS, False

    def clipped(text: str) -> str:
        nonlocal characters, is_cut
        room = max(characters, 80)
        characters, is_cut = characters - len(text), is_cut or len(text) > room
        return text if len(text) <= room else text[:room] + "…"

    def take(value: Any, level: int) -> Any:
        nonlocal parts, is_cut
        if not (value and isinstance(value, dict | list)):
            return clipped(value) if isinstance(value, str) else value
        # Siblings are counted before their children, so that a long list hides no field after it.
        room = 0 if level == _LEVELS else min(len(value), parts // 2)
        parts, is_cut = parts - room, is_cut or room < len(value)
        if not room:
            return "…"
        if isinstance(value, list):
            return [take(item, level + 1) for item in value[:room]]
        return {clipped(key): take(item, level + 1) for key, item in islice(value.items(), room)}

    return take(data, 0), is_cut
