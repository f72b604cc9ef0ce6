from itertools import combinations

import pytest

from podwall.console.excerpts import excerpt
from podwall.console.layout import HEIGHT, lay_out
from podwall.console.passages import changed_words
from podwall.define.pipeline import program_of
from podwall.investigate.drawing import draw
from tests.console.apps import forty, orders


@pytest.mark.parametrize("pipeline", [forty, orders])
def test_no_nodes_overlap_and_every_arrow_points_down(pipeline):
    drawing = draw(program_of(pipeline).graph)
    widths = {box.id: 60 + 8 * len(box.title) for box in drawing.boxes}
    corners = lay_out(drawing, widths).corners
    for left, right in combinations(sorted(corners, key=corners.get), 2):
        (x, y), (other_x, other_y) = corners[left], corners[right]
        assert x + widths[left] < other_x or abs(y - other_y) > HEIGHT
    assert all(corners[arrow.source][1] < corners[arrow.target][1] for arrow in drawing.arrows)


def test_a_value_that_an_arm_passes_on_has_its_arrow():
    arrows = draw(program_of(orders).graph).arrows
    assert ("ship", "$output") in {(arrow.source, arrow.target) for arrow in arrows}


def test_an_excerpt_keeps_the_fields_after_a_long_one():
    assert excerpt({"a": [1, {"b": None}], "c": ""}) == ({"a": [1, {"b": None}], "c": ""}, False)
    part, is_cut = excerpt({"items": list(range(10_000)), "text": "x" * 10**6, "total": 5})
    assert (is_cut, part["total"]) == (True, 5)
    assert len(str(part)) < 50_000


@pytest.mark.parametrize(
    ("before", "after", "marked"),
    [
        ("a " * 9000 + "old " + "z " * 9000, "a " * 9000 + "new " + "z " * 9000, ["new "]),
        ("x" * 809 + "1", "x" * 809 + "2", ["x" * 29 + "2"]),
        ("pay ann now", "pay ann\u200b now", ["ann\\u200b "]),
        ("one, two and three", "1, two and 3", ["1", "3"]),
    ],
    ids=["long", "one word", "unseen", "two"],
)
def test_the_changed_words_are_marked_and_the_rest_is_short(before, after, marked):
    _, pieces = changed_words(before, after)
    assert [text for text, is_changed in pieces if is_changed] == marked
    assert sum(len(text) for text, _ in pieces) < 400
