import pytest

from podwall.base.trace_context import parent_of, trace_id

TRACE, SPAN = "12" * 16, "ab" * 8


def test_a_trace_id_is_fixed_by_the_runs_id_and_start():
    """Exported tables hold these ids, so the rule can never change."""
    assert trace_id("app-42", 1700000000.5, {}) == "839b656b873251804e053be81039b61c"
    assert trace_id("app-42", 1700000000, {}) == trace_id("app-42", 1700000000.0, {})
    assert len({trace_id(run, at, {}) for run in ("a", "b") for at in (1.0, 2.0)}) == 4


@pytest.mark.parametrize("header", [f"00-{TRACE}-{SPAN}-01", f"01-{TRACE}-{SPAN}-01-later"])
def test_a_run_joins_the_trace_that_caused_it(header):
    assert trace_id("a", 1.0, {"traceparent": header}) == TRACE
    assert parent_of({"traceparent": header}) == (TRACE, SPAN, 1)


@pytest.mark.parametrize(
    "header",
    [
        "",
        f"00-{'0' * 32}-{SPAN}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"ff-{TRACE}-{SPAN}-01",
        f"00-{TRACE}-{SPAN}-01-later",
        f"00-{TRACE}-{SPAN.upper()}-01",
    ],
)
def test_an_invalid_trace_context_is_ignored(header):
    assert trace_id("a", 1.0, {"traceparent": header}) == trace_id("a", 1.0, {})
