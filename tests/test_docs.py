"""The Python in the docs runs as it is written."""

import ast
import os
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer
from markdown_it import MarkdownIt

from podwall.cli import COMMANDS, _parser
from tests.cli.shell import Shell

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def script_of(page):
    """The page's runnable blocks, each on the lines it has there, so that tracebacks fit both."""
    lines = []
    for token in MarkdownIt().parse(page):
        if token.type == "fence" and token.info.split() == ["python"]:
            lines += [""] * (token.map[0] + 1 - len(lines)) + token.content.splitlines()
    return "\n".join(lines)


SCRIPTS = {page.name: script_of(page.read_text(encoding="utf-8")) for page in PAGES}


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_of(page, *info):
    return [token for token in parsed(page) if token.info.split()[: len(info)] == list(info)]


def fragment(name, word):
    """The one block marked `notest` on this page that has this word."""
    blocks = blocks_of(ROOT / "docs" / name, "python", "notest")
    (found,) = [block.content for block in blocks if word in block.content]
    return found


POD = """
from enum import StrEnum
from pydantic import BaseModel
from podwall import Artifact, Position, Transcript
Verdict = StrEnum("Verdict", ["FLAKY", "BROKEN"])
class Case(BaseModel):
    log: Artifact
"""
# These run after their page's script, and give its fragments what the page leaves to the reader.
SEQUELS = {
    "langgraph.md": f"""{POD}
from langgraph.graph import MessagesState
from podwall.integrations.langgraph import graph_member
review_graph = writer
{fragment("langgraph.md", "graph_member")}
""",
    "models.md": f"""{POD}
from podwall import agent_member
{fragment("models.md", "agent_member").replace('"openai:MODEL"', "TestModel()")}
""",
    "pods.md": f"""
import sys
from pathlib import Path
sys.modules["checks"] = sys.modules[__name__]
Path("triage.yaml").write_text({blocks_of(ROOT / "docs/pods.md", "yaml")[0].content!r})
{fragment("pods.md", "from_yaml")}
""",
}


@pytest.mark.parametrize("name", [name for name, script in SCRIPTS.items() if script])
def test_the_blocks_of_a_page_run_in_order(name, tmp_path):
    script, folder = tmp_path / "page.py", tmp_path / "empty"
    script.write_text(SCRIPTS[name] + SEQUELS.get(name, ""), encoding="utf-8")
    folder.mkdir()
    env = {key: value for key, value in os.environ.items() if not key.startswith("PODWALL_")}
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=env, capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, f"{name} failed; the line numbers are the page's.\n{done.stderr}"
    if name == "README.md":
        assert done.stdout == blocks_of(ROOT / name, "text")[0].content


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_blocks_marked_notest_compile_and_import_only_what_podwall_has():
    imported = set()
    for page in PAGES:
        for block in blocks_of(page, "python", "notest"):
            tree = ast.parse("\n" * (block.map[0] + 1) + block.content, page.name)
            compile(tree, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            imported |= {name for name in imports_of(tree) if name.startswith("podwall.")}
    assert imported
    for name in imported:
        resolve_name(name)


def test_only_runnable_python_is_taken_from_a_page():
    page = "```python\na\n```\n```python notest\nb\n```\n```sh\nc\n```\n"
    page += "- x\n  ```python\n  d\n  ```\n"
    taken = {number: line for number, line in enumerate(script_of(page).split("\n"), 1) if line}
    assert taken == {2: "a", 12: "d"}


def exit_codes_of(name, shell, asked):
    """Types the page's `$ podwall` lines. QUESTION is the first one in the inbox of `asked`."""
    page, codes = (ROOT / "docs" / name).read_text(encoding="utf-8"), []
    for line in re.findall(r"^\$ podwall (.*)", page, re.MULTILINE):
        if "QUESTION" in line:
            line = line.replace(
                "QUESTION", shell("inbox", "--owner", asked, "--json").json[0]["id"]
            )
        codes.append(shell(*shlex.split(line), code=None).code)
    return codes


@pytest.mark.servers
def test_the_app_for_production_asks_remembers_and_is_scheduled(tmp_path):
    shell = Shell(tmp_path)
    shell.write("app.py", SCRIPTS["production.md"])
    # The offline model calls a tool only if its conversation has no reply yet, so m2 asks nobody.
    assert exit_codes_of("production.md", shell, "supervisors") == [3, 0, 0, 0, 0, 0, 0, 0]
    [schedule] = shell("schedules", "--json").json
    assert (schedule["name"], schedule["tz"]) == ("report", "Europe/Berlin")


@pytest.mark.servers
def test_the_tutorials_commands_do_what_it_says(tmp_path):
    shell = Shell(tmp_path)
    shell.write("shop.py", SCRIPTS["tutorial.md"])
    assert exit_codes_of("tutorial.md", shell, "sales") == [0, 0, 1, 0, 3, 0, 0, 0]
    assert shell("show", "third", "--json").json["output"] == "charged 1800"
    reserved = {path.read_text() for path in (tmp_path / "reserved").iterdir()}
    assert reserved == {"2 x lamp", "50 x chair"}


def anchors_of(page):
    titles = (b.content for a, b in pairwise(parsed(page)) if a.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(page):
    """The file and the anchor of each link within the project."""
    for token in (child for block in parsed(page) for child in block.children or ()):
        target = token.attrGet("href") or token.attrGet("src")
        if target and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    broken = [
        (page.name, path.name, anchor)
        for page in PAGES
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert not broken
    assert {path for path, _ in links_of(PAGES[0])} >= set(PAGES[1:])


def commands_of(page):
    """The words after each `podwall` in the page's code spans and shell blocks."""
    tokens = [token for block in parsed(page) for token in (block, *(block.children or ()))]
    code = [t.content for t in tokens if t.type == "code_inline" or t.info in ("sh", "console")]
    lines = re.findall(r"(?m)(?:^|\$ |[|&=]\S* )podwall ([a-z][^#|&\n]*)", "\n".join(code))
    return [line.split() for line in lines]


def test_every_command_in_the_docs_exists_with_its_flags():
    podwall = typer.main.get_command(_parser(list(COMMANDS)))
    typed = [words for page in PAGES for words in commands_of(page)]
    assert {words[0] for words in typed} >= {"run", "export"}
    for words in typed:
        command = podwall.commands[words[0]]
        if hasattr(command, "commands") and words[1:]:
            command = command.commands[words[1]]
        known = {flag for each in command.params for flag in each.opts + each.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= known, words
