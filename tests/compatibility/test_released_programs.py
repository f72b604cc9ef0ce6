"""The release's manual and examples, unchanged, work with today's code.

The release's own tests say which blocks of its manual run. Only those blocks meet today's code.
"""

import asyncio
import json
import re
import shlex
import shutil
import subprocess
import sys
from pkgutil import resolve_name

import psycopg
import pytest

from tests.cli.warm import WarmShell
from tests.test_docs import script_of
from tests.test_records_page import add_at_once

pytestmark = pytest.mark.servers


@pytest.fixture
def podwall(tmp_path):
    return WarmShell(tmp_path)


@pytest.fixture(scope="module")
def manual(release):
    """Each page's script, and all that the blocks which do not run import."""
    scripts = "{name: text + SEQUELS.get(name, '') for name, text in SCRIPTS.items() if text}"
    imports = """[
        name
        for page in PAGES
        for block in blocks_of(page, 'python', 'notest')
        for name in imports_of(ast.parse(block.content))
    ]"""
    return release.evaluate("tests.test_docs", f"{scripts}, {imports}")


def python(podwall, *arguments, folder="."):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=podwall.folder / folder,
        env=podwall.env,
        capture_output=True,
        text=True,
    )


def copy_example(release, name, podwall):
    shutil.copytree(release.tree / "examples" / name, podwall.folder, dirs_exist_ok=True)


@pytest.mark.timeout(600)
def test_the_blocks_of_every_page_run(manual, podwall):
    scripts, _ = manual
    assert len(scripts) == 15
    failures = []
    for name, script in scripts.items():
        podwall.write(f"{name}/page.py", "").write_text(script, encoding="utf-8")
        done = python(podwall, "page.py", folder=name)
        if done.returncode:
            failures.append(f"{name} failed; the line numbers are the page's.\n{done.stderr}")
    assert not failures, "\n".join(failures)


def test_what_the_other_blocks_import_is_still_there(manual):
    _, imports = manual
    assert [resolve_name(name) for name in imports if name.startswith("podwall.")]


def test_the_tutorials_commands_do_what_it_said(release, manual, podwall):
    scripts, _ = manual
    podwall.write("shop.py", scripts["tutorial.md"])
    page = (release.tree / "docs/tutorial.md").read_text(encoding="utf-8")
    codes = []
    for line in re.findall(r"^\$ podwall (.*)", page, re.MULTILINE):
        if "QUESTION" in line:
            [question] = podwall("inbox", "--owner=sales", "--json").json
            line = line.replace("QUESTION", question["id"])
        codes.append(podwall(*shlex.split(line), code=None).code)
    assert codes == [0, 0, 1, 0, 3, 0, 0, 0]
    assert podwall("show", "third", "--json").json["output"] == "charged 1800"


@pytest.mark.parametrize("recipe", ["add_under_lock", "add_serializably"])
def test_the_recipes_for_postgresql_apply_every_update_once(release, postgres_url, recipe):
    text = (release.tree / "docs/records.md").read_text(encoding="utf-8")
    page = {}
    exec(script_of(text.replace("```python postgres", "```python")), page)
    with psycopg.connect(postgres_url) as db:
        db.execute(page["TABLES"] + "INSERT INTO scores VALUES ('c-1', 680, 1)")
    assert asyncio.run(add_at_once(page, postgres_url, page[recipe])) == (36, 716)


def test_the_loans_example_decides_falls_back_asks_and_compensates(release, podwall):
    copy_example(release, "loans", podwall)
    batch = ("run", "app.py:loan", "applications.csv", "--json")
    approvals = [run["output"]["approved"] for run in podwall(*batch, "--id=a").lines]
    assert approvals == [True, False, True, True, False, False]
    bank = python(podwall, "bank.py").stdout
    assert "a-4 5200 24 issued" in bank

    podwall(*batch, env={"LOANS_DOWN": "signing"}, code=1)
    large = ("run", "app.py:loan", "large.json", "--id=large", "--json")
    podwall(*large, env={"LOANS_DOWN": "risk"}, code=3)
    [question] = podwall("inbox", "--owner=credit-committee", "--json").json
    refusal = {"approved": False, "reasons": ["too long"]}
    podwall("answer", question["id"], json.dumps(refusal))
    assert podwall(*large).json["output"] == refusal
    assert python(podwall, "bank.py").stdout == bank


def test_the_research_example_reports_as_a_pipeline_and_as_a_choreography(release, podwall):
    copy_example(release, "research", podwall)
    for line in re.findall(r"(?m)^    podwall (.*)", (podwall.folder / "app.py").read_text()):
        podwall(*line.split())
    reports = [path.read_text() for path in podwall.folder.glob("research-out/reports/*")]
    assert len(reports) == 2 and all("operations-review.md, line" in text for text in reports)


def test_the_triage_example_leaves_a_regression_red(release, podwall):
    copy_example(release, "triage", podwall)
    podwall.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    python(podwall, "demo.py", "shop").check_returncode()
    job = json.loads((podwall.folder / "shop/job.json").read_text()) | {"runs": 3}
    output = podwall("run", "app.py:triage", json.dumps(job), "--json").json["output"]
    quarantined = {test["test"]: test["quarantined"] for test in output}
    assert len(quarantined) == 2  # three reruns leave the flaky test's fate to chance
    assert not quarantined["tests/test_refunds.py::test_refund_is_retried"]
    assert any("test_refund_is_retried" in page["text"] for page in podwall("inbox", "--json").json)
