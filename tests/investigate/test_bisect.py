from functools import partial

import pytest

from podwall import Ref, each, pipeline, repeat, stage
from podwall.investigate.bisect import bisect


@stage
async def rescore(points: int) -> int:
    return points + 1


def has_sixty_versions(points: int) -> bool:
    return points == 559


@pipeline(owner="credit")
def chain(points: Ref[int]) -> Ref[int]:
    return repeat(points, rescore, until=has_sixty_versions, at_most=100)


@pipeline(owner="credit")
def wide(points: Ref[list[int]]) -> Ref[list[int]]:
    return each(points, rescore, concurrency=1)


def find(harness, is_good, **options):
    """It counts the checks itself."""
    calls = []
    check = lambda versions: calls.append(1) or is_good(versions)  # noqa: E731
    found = harness.ask(partial(bisect, check=check), "r", **options)
    assert found["checks"] == len(calls)
    return found


def none_is(wrong):
    return lambda versions: all(version["data"] != wrong for version in versions)


async def test_a_wrong_score_at_any_of_60_versions_takes_at_most_7_checks(harness):
    await harness.run(chain, 500)
    for planted in range(60):
        found = find(harness, none_is(500 + planted))
        assert (found["versions"], found["first"]["version"]) == (60, planted)
        assert found["checks"] <= 7
        assert found["healed"] is found["together"] is None
    first = find(harness, none_is(507))["first"]
    assert (first["stage"], first["step"], first["data"]) == ("rescore", "rescore[6]", 507)
    assert [(one["version"], one["data"]) for one in first["inputs"]] == [(6, 506)]


async def test_among_58_siblings_it_takes_at_most_7_too(harness):
    await harness.run(wide, list(range(58)))
    for planted in range(1, 59, 3):
        found = find(harness, none_is(planted))
        assert (found["first"]["version"], found["together"]) == (planted, None)
        assert found["checks"] <= 7


@pytest.fixture
async def diamond(harness):
    """v1 is `left`, v2 is `right` beside it, and v3 joins them."""

    @stage
    async def left(start: int) -> int:
        return -1

    @stage
    async def right(start: int) -> int:
        return 2

    @stage
    async def join(left: int, right: int) -> int:
        return left * right

    @pipeline(owner="credit")
    def both(start: Ref[int]) -> Ref[int]:
        first = left(start)
        return join(first, right.after(first)(start))

    await harness.run(both, 0)
    return harness


async def test_a_check_of_only_the_latest_version_is_followed_to_the_guilty_parent(diamond):
    found = find(diamond, lambda versions: versions[-1]["data"] >= 0)
    assert (found["first"]["stage"], found["healed"]) == ("left", {"bad": 1, "good": 2})


async def test_a_sibling_that_only_reveals_a_clash_is_not_blamed_alone(diamond):
    def agree(versions):
        return len({v["data"] for v in versions if v["stage"] in ("left", "right")}) < 2

    found = find(diamond, agree)
    assert (found["first"]["stage"], found["together"]["stage"]) == ("right", "left")


@pytest.mark.parametrize(("begins", "ends"), [(507, 545), (507, 520)])
async def test_a_history_that_is_good_again_is_called_not_monotone(harness, begins, ends):
    await harness.run(chain, 500)
    found = find(harness, lambda versions: not begins <= versions[-1]["data"] < ends)
    assert found["first"]["version"] == 7
    assert 7 <= found["healed"]["bad"] < ends - 500 <= found["healed"]["good"]


async def test_one_bad_moment_needs_every_and_the_answer_says_so(harness):
    await harness.run(chain, 500)
    quick, whole = (find(harness, lambda v: v[-1]["data"] != 508, every=e) for e in (False, True))
    assert (quick["first"], quick["exhaustive"]) == (None, False)
    assert (whole["first"]["version"], whole["healed"]["bad"], whole["exhaustive"]) == (8, 8, True)


async def test_a_check_that_spoils_its_argument_harms_no_later_one(harness):
    await harness.run(chain, 500)

    def greedy(versions):
        return all(version.pop("data") != 507 for version in versions)

    assert find(harness, greedy)["first"]["version"] == 7
