"""Bad input is refused whole and by name, and a ledger that fails loses nothing."""

import resource
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest

from tests.cli.shell import calls, finish, orders, until

APP = "app.py:orders"


def test_one_bad_row_keeps_the_whole_batch_from_starting(shop):
    shop.write("orders.csv", "units,fate\n1,ship\n\nmany,ship\n")
    result = shop("run", APP, "orders.csv", "--json", code=2)
    assert "orders.csv, line 4: field 'units'" in result.err and result.out == ""
    assert not (shop.folder / ".podwall").exists()


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("a.jsonl", '{"units": 1}\n{"units": }', "a.jsonl, line 2, column 11: this is not JSON"),
        ("a.csv", "count,fate\n1,ship", "a.csv, line 1: the header lacks 'units'"),
    ],
)
def test_an_unreadable_file_is_named_with_its_line(shop, name, text, told):
    shop.write(name, text)
    assert told in shop("run", APP, name, code=2).err and calls(shop, "pack") == []


def test_an_id_that_has_another_input_keeps_the_whole_batch_from_starting(shop):
    shop("run", APP, '{"units": 99}', "--id", "b-2")
    result = shop("run", APP, orders(shop, "ship", "ship"), "--id", "b", code=2)
    assert "orders.csv, line 3: Run 'b-2' exists with another input" in result.err
    assert calls(shop, "pack") == ["b-2"]


def test_an_app_that_fails_to_import_is_blamed_by_its_own_line(podwall):
    podwall.write("app.py", "import podwall\nimport missing_thing\n")
    error = podwall("run", "app.py", "1", code=2).err
    assert "No module named 'missing_thing'" in error and "app.py, line 2" in error
    assert "cli" not in error.replace(str(podwall.folder), "")


def test_a_request_makes_no_ledger_and_an_unknown_run_is_named(shop):
    assert "There is no ledger" in shop("cancel", "x", code=2).err
    assert not (shop.folder / ".podwall").exists()
    shop("run", APP, '{"units": 1}')
    assert "There is no run 'x'" in shop("cancel", "x", code=2).err


@contextmanager
def locked(shop, process):
    with closing(sqlite3.connect(shop.folder / ".podwall/ledger.db", timeout=60)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def full(shop, process):
    """No file of the process can be written past its first kilobyte."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1024, before[1]))
    yield
    if process.poll() is None:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)


def halfway(shop):
    """A batch whose first stages are sealed, and whose second ones wait for the file `go`."""
    command = ("run", APP, orders(shop, "hold", "hold", "hold"), "--id", "b", "--json")
    process = shop.start(*command)
    until(lambda: len(calls(shop, "ship")) == 3)
    return command, process


@pytest.mark.parametrize("fault", [locked, full])
@pytest.mark.servers
def test_a_ledger_that_fails_for_a_while_is_waited_for_and_no_stage_runs_twice(shop, fault):
    _, process = halfway(shop)
    with fault(shop, process):
        shop.write("go", "")
        until(lambda: "Trying again" in process.stderr.readline())
    assert [run["output"]["units"] for run in finish(process).lines] == [1, 2, 3]
    assert sorted(calls(shop, "pack")) == sorted(calls(shop, "ship")) == ["b-1", "b-2", "b-3"]


@pytest.mark.servers
@pytest.mark.parametrize("fault", [locked, full])
def test_a_ledger_that_stays_down_ends_the_command_and_keeps_what_was_sealed(shop, fault):
    command, process = halfway(shop)
    with fault(shop, process):
        shop.write("go", "")
        assert "repeat the command with --id b" in finish(process, code=2).err
    assert [run["output"]["units"] for run in shop(*command).lines] == [1, 2, 3]
    assert sorted(calls(shop, "pack")) == ["b-1", "b-2", "b-3"]


@pytest.fixture
def small_disk(shop):
    """The ledger's folder, as a file system of its own."""
    folder = shop.folder / ".podwall"
    folder.mkdir()
    if not shutil.which("mount"):
        pytest.skip("needs the mount command")
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]
    if (tried := subprocess.run(mount, capture_output=True, text=True)).returncode:
        pytest.skip(f"mounting a tmpfs is not permitted: {tried.stderr.strip()}")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.servers
def test_runs_on_a_disk_that_is_out_of_space_say_so_and_go_on_once_there_is_room(shop, small_disk):
    _, process = halfway(shop)
    try:
        with pytest.raises(OSError, match="No space left"):
            (small_disk / "ballast").write_bytes(bytes(8 * 2**20))
        shop.write("go", "")
        waiting = next(line for line in process.stderr if "Trying again" in line)
        assert "database or disk is full" in waiting
        (small_disk / "ballast").unlink()
        assert [run["output"]["units"] for run in finish(process).lines] == [1, 2, 3]
    finally:
        process.kill()
    assert sorted(calls(shop, "pack")) == sorted(calls(shop, "ship")) == ["b-1", "b-2", "b-3"]
    assert shop("verify", "--json").json["runs"] == 3
