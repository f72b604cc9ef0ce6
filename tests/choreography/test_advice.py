"""What `check`, `why` and `dead-letters` make of a choreography's ledger."""

import pytest
from pydantic import create_model

from podwall import Choreography, InputError, Ref, Retry, pipeline
from podwall.cli.commands.dead_letters import dead_letters
from podwall.define.choreography import programs_of
from podwall.investigate import deploys
from podwall.investigate.advice import advice
from podwall.ledger import history, workers
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.database import Database
from tests.choreography.shop import (
    Order,
    Reserved,
    chain,
    dead,
    hybrid,
    redeliver,
    reserve,
    subscriber,
)
from tests.conformance.site import Site, until


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path, tmp_path / "ledger.db", "local")


async def deliver(site, choreography):
    async with site.runtime(choreography) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await runtime.idle()


def checked(site, choreography):
    return site.read(lambda tx: deploys.check(tx, programs_of(choreography)))


def advised(site, run_id):
    def read(tx):
        return advice(tx, RunAnalysis(history.load(tx, run_id)), open_breakers=[], rejected=[])

    return {each["command"]: each["reason"] for each in site.read(read)}


@pytest.mark.parametrize("stuck", [False, True])
async def test_the_same_code_is_safe_to_deploy_after_an_undoing(site, stuck):
    for flag in ["fail ship", *["fail undo charge"] * stuck]:
        site.world.set(flag)
    await deliver(site, hybrid)
    assert checked(site, hybrid) == deploys.Findings(runs=int(stuck))


async def test_check_sees_a_change_in_an_event_that_only_others_take(site):
    await deliver(site, Choreography("shop", stages=[reserve]))
    changed = subscriber("reserve", Order, create_model("Reserved", n=int, depot=str))
    (found,) = checked(site, Choreography("shop", stages=[changed])).contracts
    assert (found.contract, found.changes) == ("Reserved", ["field 'depot' is new and required"])


async def test_a_dead_delivery_is_to_be_redelivered_since_a_fork_publishes_nothing(site):
    site.world.set("fail reserve")
    await deliver(site, chain)
    assert list(advised(site, "o:shop.reserve")) == [
        "podwall dead-letters o:shop.reserve --redeliver",
        "podwall trace o",
    ]
    async with site.runtime(chain) as runtime:
        await redeliver(runtime, "o:shop.reserve")
        await runtime.idle()
    assert list(advised(site, "o:shop.reserve")) == ["podwall trace o"]


async def test_a_closed_correlation_is_not_to_be_redelivered(site):
    site.world.set("fail ship")
    await deliver(site, hybrid)
    (letter,) = dead(site)
    discard = f"podwall dead-letters {letter['id']} --discard"
    assert list(advised(site, letter["run"])) == [discard, "podwall trace o"]


@pytest.mark.parametrize("holds", [False, True])
async def test_a_killed_worker_does_not_count_as_serving(site, holds):
    async with site.runtime(chain):
        pass
    async with site.runtime() as runtime:
        await runtime.publish(Order(n=1), id="o")
    database = Database(site.ledger)
    with database.write() as tx:  # all that a killed worker leaves: rows, and no lock
        workers.register(tx, "killed", ["shop.reserve"])
        if holds:
            workers.hold(tx, "o:shop.reserve", "killed")
    database.close()
    reason = advised(site, "o:shop.reserve")["podwall worker APP"]
    assert reason == "since no worker serves 'shop.reserve'"


async def test_the_living_starter_of_a_parked_run_counts_as_serving(site):
    @pipeline
    def patient(order: Ref[Order]) -> Ref[Reserved]:
        return subscriber("slow", Order, Reserved, retry=Retry(2, delay=50))(order)

    site.world.set("fail slow")
    async with site.runtime(drain=0) as runtime:
        await runtime.start(patient, Order(n=1), id="p")
        await until(lambda: site.history("p").summary.worker is None)
        assert "no worker" not in advised(site, "p")["podwall worker APP"]
    assert "no worker" in advised(site, "p")["podwall worker APP"]


async def test_a_mistyped_subscriber_does_not_pass_for_one_without_dead_letters(site, capsys):
    site.world.set("fail reserve")
    await deliver(site, chain)
    with pytest.raises(InputError, match=r"no subscriber 'reserve'.*shop\.reserve"):
        dead_letters(subscriber="reserve", ledger=site.ledger)
    assert dead_letters(subscriber="shop.ship", ledger=site.ledger) == 0
    assert "There are no dead letters." in capsys.readouterr().out
