"""Installed outside the checkout, the examples work with only the extras that they name."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.shell import ROOT, Shell

pytestmark = [pytest.mark.servers, pytest.mark.timeout(900)]

UV = Path(sys.executable).with_name("uv")
PINS = ROOT / "constraints.txt"


def call(*command, cwd):
    env = {k: v for k, v in Shell(cwd).env.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(source):
    call(UV, "build", "--build-constraint", PINS, cwd=source)  # by way of the source archive
    [built] = (source / "dist").glob("*.whl")
    return built.as_uri()


def git_url(source):
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    call("git", *author, "commit", "--no-gpg-sign", "-m", "Add everything", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_a_new_user_runs_the_loans_and_support_examples(package, tmp_path):
    source, home = tmp_path / "source", tmp_path / "home"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    home.mkdir()
    pins = ("--constraint", PINS, "--build-constraint", PINS)
    place = package(source)
    for venv, requirement in (("bare", "podwall"), ("mcp", "podwall[mcp]")):
        call(sys.executable, "-m", "venv", "--without-pip", venv, cwd=home)
        install = (UV, "pip", "install", "--python", f"{venv}/bin/python", *pins)
        call(*install, f"{requirement} @ {place}", cwd=home)
    shutil.rmtree(source)

    podwall = home / "bare/bin/podwall"
    call(podwall, "new", "loans", "d", cwd=home)
    lines = call(podwall, "run", "d/app.py:loan", "d/applications.csv", "--json", cwd=home)
    assert [json.loads(line)["status"] for line in lines.splitlines()] == ["completed"] * 6
    assert list(home.glob("bare/lib/*/site-packages/podwall/py.typed"))

    podwall = home / "mcp/bin/podwall"
    call(podwall, "new", "support", "s", cwd=home)
    run = json.loads(call(podwall, "run", "app.py:desk", "small.json", "--json", cwd=home / "s"))
    assert run["output"] == "T-1 closed: Refunded 12 euros of order A1."
    assert json.loads((home / "s/outbox.jsonl").read_text())["to"] == "c1@example.com"
