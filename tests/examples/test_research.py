"""The research example, as a pipeline, as a choreography and with a planner."""

import importlib.util
import json
import runpy
import sys
import threading

import pytest

from podwall.investigate import traces
from podwall.testing import Sandbox
from tests.cli.shell import ROOT, Shell

EXAMPLE = ROOT / "examples/research"
MARCH = "Why were deliveries late in March?"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)

    def load(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        spec = importlib.util.spec_from_file_location("research_app", EXAMPLE / "app.py")
        monkeypatch.setitem(sys.modules, spec.name, app := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(app)
        return app

    return load


@pytest.fixture(params=["research", "desk"])
def ask(request):
    """Gives the report or None, and the error's message or None."""

    async def ask(app, text):
        resources = app.runtime()._options["resources"]
        async with app.Runtime(":memory:", resources=resources, serve=[app.desk]) as runtime:
            if request.param == "research":
                run = await runtime.run(app.research, app.Question(text=text))
                return run.output and run.output.model_dump(), run.error and run.error.message
            await runtime.publish(app.Question(text=text), id="q")
            await runtime.idle()
            found = await runtime._read(lambda tx: traces.trace(tx, "q"))
        errors = (closed["error"]["message"] for closed in found["closed"])
        return found["events"][-1]["data"], next(errors, None)

    return ask


def shelved(folder):
    return sorted(path.parent.name for path in folder.glob("research-out/*/*"))


async def test_a_question_gets_a_report_from_its_sources(load, ask, tmp_path):
    report, _ = await ask(load(), MARCH)
    assert report["sources"] == ["operations-review.md", "support-notes.md"]
    assert (
        "operations-review.md, line 3: Deliveries were" in (tmp_path / report["path"]).read_text()
    )
    assert "sorting belt" in report["summary"]
    assert shelved(tmp_path) == ["cache", "drafts", "reports"]


@pytest.mark.parametrize(
    ("question", "cause"),
    [("Who painted the moon?", "no sources"), ("Are electric vans cheap to insure?", "under 0.7")],
)
async def test_the_analysis_refuses_weak_research(load, ask, tmp_path, question, cause):
    report, error = await ask(load(), question)
    assert (report, shelved(tmp_path)) == (None, [])
    assert cause in error


async def test_the_draft_is_deleted_first_and_the_cached_research_second(
    load, ask, tmp_path, monkeypatch
):
    app, left = load(RESEARCH_DOWN="reports"), []
    delete = app.Shelves.delete

    def watched(*arguments):
        delete(*arguments)
        left.append(shelved(tmp_path))

    monkeypatch.setattr(app.Shelves, "delete", watched)
    assert "the reports service is down" in (await ask(app, MARCH))[1]
    assert left == [["cache", "drafts"], ["cache"], []]


async def test_a_configured_model_writes_the_summary_and_not_the_sources(load, ask, tmp_path):
    from tests.models.provider import Provider, Says

    provider = Provider(Says("The belt stood still."))
    settings = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "key"}
    try:
        report, error = await ask(load(RESEARCH_MODEL="openai-chat:small", **settings), MARCH)
    finally:
        provider.close()
    assert (error, report["summary"], len(report["sources"])) == (None, "The belt stood still.", 2)
    assert "sorting belt" in json.dumps(provider.requests)
    assert shelved(tmp_path) == ["cache", "drafts", "reports"]


@pytest.fixture
def plan(load, monkeypatch):
    """Runs the planner on its sample. Gives the run, and the steps in the order of their starts."""

    def plan(arrange=lambda sandbox, app: None, **settings):
        monkeypatch.setitem(sys.modules, "app", app := load(**settings))
        planner = runpy.run_path(EXAMPLE / "planner.py")
        question = app.Question.model_validate_json((EXAMPLE / "questions.json").read_text())
        with Sandbox(resources=app.runtime()._options["resources"]) as sandbox:
            arrange(sandbox, app)
            run = sandbox.run_sync(planner["deep_research"], question)
        return run, [call.step for call in sandbox.calls if not call.undoing]

    return plan


def test_a_worker_waits_only_for_what_it_needs_and_the_critic_gets_another_round(plan):
    asked, follow_up_began = [], threading.Event()

    def arrange(sandbox, app):
        def gather(question):
            asked.append(question.text)
            if "complaints" in question.text:
                follow_up_began.set()
            elif "refunds" in question.text:
                assert follow_up_began.wait(20), "the follow-up waited for an unrelated task"
            return app.gather.fn(question)

        sandbox.override(app.gather, gather)

    run, steps = plan(arrange)
    assert run.output.sources == ["fleet.txt", "operations-review.md", "support-notes.md"]
    assert asked[2].endswith("stood still for nine days. What did that do to complaints?")
    assert sorted(asked[3:]) == ["What did refunds cost", "what about frost?"]
    assert [step for step in steps if "criticise" in step] == ["criticise[4]", "criticise[7]"]


def test_one_budget_bounds_all_rounds_and_a_run_past_it_leaves_nothing(plan, tmp_path):
    run, steps = plan(RESEARCH_TOKENS=1500)
    assert (run.status, run.error.kind, steps[-1]) == ("failed", "limit", "criticise[7]")
    assert shelved(tmp_path) == []


def test_documents_read_alike_however_they_were_saved(load, tmp_path):
    text = "# Café\n\nIntro\n\n- The café opens\n  at nine\n- Tea is free.\n"
    library, file = load().Library(tmp_path), tmp_path / "a.TXT"
    for raw in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
        file.write_bytes(raw)
        ((finding,), confidence) = library.search("When does the café open?")
        assert (finding.text, finding.line, confidence) == ("- The café opens at nine", 5, 0.8)
    for encoding in ("cp1252", "utf-16"):
        file.write_bytes(text.encode(encoding))
        with pytest.raises(ValueError, match=r"a\.TXT is not UTF-8"):
            library.search("café")


@pytest.mark.servers
def test_the_commands_at_the_top_of_the_app_work(tmp_path):
    podwall = Shell(tmp_path)
    podwall("new", "research", ".")
    lines = (tmp_path / "app.py").read_text().splitlines()
    outputs = [podwall(*line.split()[1:]).out for line in lines if line.startswith("    podwall ")]
    assert "from desk.report: published" in outputs[-1]
    assert shelved(tmp_path).count("reports") == 2
    for line in (tmp_path / "planner.py").read_text().splitlines():
        if line.startswith("    podwall "):
            podwall(*line.split()[1:])
    assert shelved(tmp_path).count("reports") == 3
