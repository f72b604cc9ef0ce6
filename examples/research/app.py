"""Research over a folder of documents, an analysis and a report: three stages, wired twice.

As a pipeline, in which one graph says what follows what:

    podwall run app.py:research question.json

As a choreography, in which each stage knows only the event that it takes:

    podwall publish app.py:desk Question question.json --id q1
    podwall worker app.py:desk --until-idle
    podwall trace q1

Both leave files in ./research-out: cache/, drafts/ and reports/. The settings:

    RESEARCH_DOCUMENTS   a folder of .md and .txt files, in place of the made-up ones beside this
    RESEARCH_MODEL       a model, such as openai:gpt-5, to write the summary in place of a rule
    RESEARCH_DOWN        if it is `reports`, the last stage fails: the draft is deleted first,
                         and the cached research second

planner.py has another shape, for a question whose steps are known only as the run goes.
"""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from library import Finding, Library
from pydantic import BaseModel, Field
from shelves import Shelves

from podwall import Choreography, Ref, Require, Resource, Retry, Runtime, context, pipeline, stage

LIBRARY = Resource[Library]("library")
SHELVES = Resource[Shelves]("shelves")


class Question(BaseModel):
    text: str = Field(min_length=1, max_length=1000)


class Research(BaseModel):
    question: str
    findings: list[Finding]
    confidence: float = Field(ge=0, le=1)
    sources: list[str]
    timestamp: datetime


class Analysis(BaseModel):
    summary: str
    research: Research


class Report(BaseModel):
    question: str
    summary: str
    sources: list[str]
    path: str


def has_sources(research: Research) -> bool:
    return bool(research.sources)


def is_confident(research: Research) -> bool:
    return research.confidence >= 0.7


Sound = Annotated[
    Research,
    Require(has_sources, "it has no sources"),
    Require(is_confident, "its confidence is under 0.7"),
]


# A compensation goes by the key, since the result is None when the stage was cut short.
def delete_cached(research: Research | None) -> None:
    SHELVES.get().delete("cache", context().key)


def delete_draft(analysis: Analysis | None) -> None:
    SHELVES.get().delete("drafts", context().key)


def delete_report(report: Report | None) -> None:
    SHELVES.get().delete("reports", context().key)


@stage(compensate=delete_cached)
def gather(question: Question) -> Research:
    findings, confidence = LIBRARY.get().search(question.text)
    found = Research(
        question=question.text,
        findings=findings,
        confidence=confidence,
        sources=sorted({finding.source for finding in findings}),
        timestamp=datetime.now(UTC),
    )
    SHELVES.get().put("cache", context().key, found.model_dump_json(indent=2))
    return found


def draft(summary: str, research: Research) -> Analysis:
    SHELVES.get().put("drafts", context().key, summary)
    return Analysis(summary=summary, research=research)


def by_rule(research: Sound) -> Analysis:
    """The summary is the best finding of each source, word for word."""
    best: dict[str, str] = {}
    for finding in research.findings:
        best.setdefault(finding.source, finding.text)
    return draft(" ".join(best.values()), research)


def prompt(research: Sound) -> str:
    findings = "\n".join(f"- {finding.text}" for finding in research.findings)
    return f"Answer in three sentences, from the findings alone.\n{research.question}\n{findings}"


if model := os.environ.get("RESEARCH_MODEL"):
    from pydantic_ai import Agent, RunContext, TextOutput

    from podwall import agent_stage

    def by_model(run: RunContext[Research], summary: str) -> Analysis:
        """The model gives only the summary, so it cannot make up a source."""
        return draft(summary, run.deps)

    analyse = agent_stage(
        Agent(model, deps_type=Research, output_type=TextOutput(by_model)),
        name="analyse",
        prompt=prompt,
        deps=lambda research: research,
        compensate=delete_draft,
        retry=Retry(),
    )
else:
    analyse = stage(by_rule, name="analyse", compensate=delete_draft)


@stage(compensate=delete_report, retry=Retry(attempts=2, delay=0.2))
def report(analysis: Analysis) -> Report:
    if os.environ.get("RESEARCH_DOWN") == "reports":
        raise ConnectionError("the reports service is down (RESEARCH_DOWN)")
    found = analysis.research
    lines = [found.question, "", analysis.summary, ""]
    lines += [f"Confidence {found.confidence:g}, as of {found.timestamp:%Y-%m-%d %H:%M} UTC, from:"]
    lines += [f"  {each.source}, line {each.line}: {each.text}" for each in found.findings]
    path = SHELVES.get().put("reports", context().key, "\n".join(lines))
    return Report(
        question=found.question, summary=analysis.summary, sources=found.sources, path=str(path)
    )


@pipeline(owner="research-oncall")
def research(question: Ref[Question]) -> Ref[Report]:
    return report(analyse(gather(question)))


desk = Choreography("desk", owner="research-oncall", saga=[gather, analyse, report])


def runtime() -> Runtime:
    """The command line takes its resources from here."""
    documents = os.environ.get("RESEARCH_DOCUMENTS") or Path(__file__).with_name("documents")
    return Runtime(resources={LIBRARY: Library(Path(documents)), SHELVES: Shelves("research-out")})
