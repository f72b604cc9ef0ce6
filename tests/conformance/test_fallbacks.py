"""The four fallbacks, alone and chained."""

from podwall import Records, Ref, each, pipeline, stage
from podwall.ledger import history
from tests.conformance.effects import effect, error_of
from tests.conformance.world import world

LIMITS = Records("limits", int)
DAY = 86_400


@stage
def score(customer: str) -> int:
    if world().has("down"):
        raise ConnectionError("the bureau is down")
    return 600 + len(customer) + (LIMITS.read(customer) or 0)


@stage
def estimate(customer: str) -> int:
    if world().has("no estimate"):
        raise ConnectionError("no estimate")
    return 500


@stage
def decide(points: int | None) -> str:
    return f"decided on {points}"


def through(chain):
    @pipeline
    def loan(customer: Ref[str]) -> Ref[str]:
        return decide(chain(customer))

    return loan


cached = through(score.or_cached(max_age=DAY))


def served(site, run):
    version = site.history(run.id).versions[1]
    assert version.stage == "score"
    return run.output, version.fallback


async def test_the_rest_of_the_graph_runs_after_a_fallback(site, runtime):
    site.world.set("down")
    run = await runtime.run(through(score.or_skip()), "c01")
    assert served(site, run) == ("decided on None", "skip")


async def test_fallbacks_are_tried_in_the_order_written(site, runtime):
    loan = through(score.or_cached(max_age=DAY).or_use(estimate).or_ask("desk"))
    assert served(site, await runtime.run(loan, "c01")) == ("decided on 603", None)
    site.world.set("down")
    assert served(site, await runtime.run(loan, "c01")) == ("decided on 603", "cached")
    assert served(site, await runtime.run(loan, "c3")) == ("decided on 500", "use:estimate")
    site.world.set("no estimate")
    run = await runtime.run(loan, "c3")
    [question] = await runtime.inbox("desk")
    assert (run.status, question.about) == ("waiting", ["c3"])
    asks, why = question.text.splitlines()
    assert asks == "Stage 'score' failed. What should its result be?"
    assert why.startswith("The failure (exception): ConnectionError: the bureau is down.")
    assert why.endswith("Fallback 'estimate' failed too: ConnectionError: no estimate")
    await runtime.answer(question.id, 1)
    assert served(site, await runtime.wait(run.id)) == ("decided on 1", "ask")


async def test_the_cache_never_answers_with_another_customers_score(site, runtime):
    await runtime.run(cached, "c01")
    site.world.set("down")
    run = await runtime.run(cached, "c02")
    assert error_of(run) == ("failed", "score", "exception")
    assert "the bureau is down" in run.error.message


async def test_a_cached_result_ages_from_when_it_was_computed(site, runtime):
    await runtime.run(cached, "c01")
    site.world.set("down")
    site.clock.skip(DAY - 600)
    assert (await runtime.run(cached, "c01")).status == "completed"
    site.clock.skip(1200)
    assert (await runtime.run(cached, "c01")).status == "failed"


async def test_the_cache_misses_once_a_record_that_it_read_has_moved_on(site, runtime):
    await runtime.update_record(LIMITS, "c01", lambda _: 77)
    await runtime.run(cached, "c01")
    site.world.set("down")
    assert (await runtime.run(cached, "c01")).output == "decided on 680"
    await runtime.update_record(LIMITS, "c01", lambda _: 147)
    assert (await runtime.run(cached, "c01")).status == "failed"


async def test_a_failed_stage_is_undone_before_its_fallback_runs(site, runtime):
    @pipeline
    def booking(n: Ref[int]) -> Ref[int]:
        return effect("train").or_use(effect("bus"))(n)

    site.world.set("fail train")
    assert (await runtime.run(booking, 0)).output == 1
    assert site.world.notes() == ["train 0", "undo train None", "bus 0"]


async def test_recalling_an_item_reads_its_own_attempt_and_not_the_whole_batch(
    site, runtime, monkeypatch
):
    @pipeline
    def batch(customers: Ref[list[str]]) -> Ref[list[int]]:
        return each(customers, score, concurrency=1)

    await runtime.run(batch, [f"c{n}" for n in range(30)], id="batch")
    await runtime.update_record(LIMITS, "c21", lambda _: 1)
    site.world.set("down")
    read, real = [], history.linked_entries

    def watched(tx, run_id, *span, **options):
        found = real(tx, run_id, *span, **options)
        read.extend(found if run_id == "batch" else [])
        return found

    monkeypatch.setattr(history, "linked_entries", watched)
    assert (await runtime.run(cached, "c20")).output == "decided on 603"
    assert 0 < len(read) < 30
    assert (await runtime.run(cached, "c21")).status == "failed"
