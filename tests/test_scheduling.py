from datetime import UTC, datetime

import pytest

from podwall.scheduling import ScheduleSpec, ScheduleState, advance, with_missed


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def spec(cron, tz="UTC", *, may_overlap=False, catch_up=1):
    return ScheduleSpec("s", "p", cron, tz, may_overlap, catch_up)


@pytest.mark.parametrize(
    ("cron", "day", "expected"),
    [
        ("30 2 * * *", "2026-10-25", ["00:30:00"]),
        ("15 30 2 * * *", "2026-10-25", ["00:30:15"]),
        ("30 2 * * *", "2026-03-29", ["01:00:00"]),
        ("0,30 2 * * *", "2026-03-29", ["01:00:00"]),
        ("0 * * * *", "2026-10-25", ["00:00:00", "01:00:00", "02:00:00", "03:00:00"]),
    ],
)
def test_a_clock_change_fires_each_instant_once_from_wherever_one_looks(cron, day, expected):
    berlin, start = spec(cron, "Europe/Berlin"), at(day) - 1
    instants = [at(f"{day}T{time}") for time in expected]
    for after in range(int(start), int(start) + 3 * 3600, 299):
        assert berlin.between(after, start + 3.5 * 3600) == [t for t in instants if t > after]


def test_a_long_downtime_keeps_only_the_latest_instants():
    state = with_missed(ScheduleState(spec("* * * * * *", catch_up=3), 0.0), 1e9)
    assert state.backlog == (1e9 - 2, 1e9 - 1, 1e9)


@pytest.mark.parametrize(("may_overlap", "fired", "skips"), [(True, [600], 0), (False, [], 1)])
def test_an_instant_that_meets_an_open_run(may_overlap, fired, skips):
    before = ScheduleState(spec("*/10 * * * *", may_overlap=may_overlap), 0.0)
    state, instants = advance(before, 601, is_busy=True)
    assert (instants, state.skips, state.cursor) == (fired, skips, 600)


def test_missed_instants_run_one_after_another_even_where_runs_may_overlap():
    state = ScheduleState(spec("0 * * * *", may_overlap=True, catch_up=2), 0.0)
    seen = []
    for is_busy in (False, True, False, False):
        state, instants = advance(state, 5.5 * 3600, is_busy)
        seen.append(instants)
    assert seen == [[4 * 3600], [], [5 * 3600], []]
