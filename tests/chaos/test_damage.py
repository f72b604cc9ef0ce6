"""A ledger file with some of its bytes changed, or its end cut off."""

import asyncio
from contextlib import closing, suppress
from random import Random

import pytest

from podwall import PodwallError, Ref, Runtime, pipeline, stage, wait_for
from podwall.ledger import history, payloads, runs
from podwall.ledger.database import Database
from podwall.ledger.verify import verify
from tests.chaos.mutations import ROUNDS
from tests.cli.apps import payment
from tests.ledger.direct import past_the_triggers

IDS = ["waits", "ended", "stuck"]
AMOUNT = 123_456_789


@stage
async def double(amount: int) -> int:
    return 2 * amount


@stage
async def total(doubled: int, tip: int | None) -> int:
    return doubled + tip


@pipeline
def delivery(amount: Ref[int]) -> Ref[int]:
    return total(double(amount), wait_for("arrived", int))


@pytest.fixture
async def sound(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Runtime("sound.db") as runtime:
        await runtime.run(delivery, AMOUNT, id="waits")
        await runtime.run(delivery, 2 * AMOUNT, id="ended")
        await runtime.signal("ended", "arrived", 5)
        await runtime.run(payment, 3, id="stuck")
        await runtime.idle()
    return tmp_path / "sound.db"


def damaged(sound, rounds):
    rng, whole = Random(1), sound.read_bytes()
    used = [at for at, byte in enumerate(whole) if byte]
    for number in range(rounds):
        data, at = bytearray(whole), rng.choice(used)
        if number % 10 == 0:
            del data[at:]
        elif number % 10 == 1:
            data[at : at + 512] = rng.randbytes(512)
        else:
            data[at] ^= 1 << rng.randrange(8)
        path = sound.with_name(f"damaged-{number}.db")
        path.write_bytes(data)
        yield path
        path.unlink()


def story_of(path):
    with closing(Database(path, create=False)) as database, database.read() as tx:
        past = [history.load(tx, run_id) for run_id in IDS]
        data = [payloads.raw(tx, version.digest) for run in past for version in run.versions]
        listed = [(run.id, run.status, run.output, run.error) for run in runs.search(tx)]
    return [(run.entries, run.versions, run.state.status) for run in past], data, sorted(listed)


def passes_verify(path):
    with suppress(PodwallError), closing(Database(path, create=False)) as database:
        return not verify(database).problems
    return False


def test_damage_that_changes_a_history_never_passes_verify(sound):
    truth, found = story_of(sound), 0
    for path in damaged(sound, ROUNDS):
        analysis = None
        with suppress(PodwallError):
            analysis = story_of(path)
        if analysis != truth:
            found += 1
            assert not passes_verify(path), path.name
    assert found


async def waits_to_its_end(path):
    async with asyncio.timeout(60), Runtime(path, serve=[delivery], drain=0) as runtime:
        await runtime.signal("waits", "arrived", 7)
        return await runtime.wait("waits")


async def test_a_worker_on_a_damaged_ledger_gives_the_right_output_or_says_why_not(sound):
    finished = 0
    for path in damaged(sound, ROUNDS // 5):
        with suppress(PodwallError):
            run = await waits_to_its_end(path)
            if run.status == "completed":
                assert run.output == 2 * AMOUNT + 7, path.name
                finished += 1
            else:
                assert run.error, path.name
    assert finished


async def test_a_sealed_value_with_one_digit_changed_is_never_handed_on(sound):
    """Chance seldom hits so few bytes."""
    whole, sealed = sound.read_bytes(), b"%d" % (2 * AMOUNT)
    assert sealed in whole
    sound.write_bytes(whole.replace(sealed, b"%d" % (2 * AMOUNT + 1)))
    with pytest.raises(PodwallError, match="lost or changed"):
        await waits_to_its_end(sound)


@pytest.mark.parametrize("kept", [0, 2])
async def test_nothing_is_appended_to_a_run_that_has_lost_its_last_events(sound, kept):
    past_the_triggers(str(sound), f"DELETE FROM events WHERE run = 'waits' AND seq >= {kept}")
    with pytest.raises(PodwallError, match="has lost events"):
        await waits_to_its_end(sound)
