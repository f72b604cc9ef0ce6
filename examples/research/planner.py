"""Research whose steps are known only as it goes: a planner, workers and a critic.

    podwall run planner.py:deep_research questions.json --id deep
    podwall show deep

The planner makes a task of each question. One that refers back, with "that" or "it", needs the
answer before it. Each worker starts as soon as its own needs are met. The critic has a weakly
answered question split up, for another round. The analysis and the report are those of app.py.

These agents are rules. Each reserves tokens as a model call would, so that one budget bounds all
rounds: RESEARCH_TOKENS, by default 5,000. A run that passes it fails, and its files are deleted.
"""

import asyncio
import os
import re
from statistics import mean

from app import Question, Report, Research, analyse, gather, is_confident, report, runtime
from pydantic import BaseModel

from podwall import Ref, context, orchestrator, pipeline, stage

__all__ = ["deep_research", "runtime"]  # the command line takes its resources from `runtime`

LONGEST_QUESTION = 1000
ROUNDS = 3
TOKENS_PER_CALL = 200


class Task(BaseModel):
    question: str
    needs: list[int] = []  # the positions of earlier tasks of the same round


class Review(BaseModel):
    accepted: list[Research]
    tasks: list[Task]  # for another round


@stage
def plan(question: Question) -> list[Task]:
    with context().budget.reserve(TOKENS_PER_CALL):
        tasks: list[Task] = []
        for text in re.split(r"(?<=\?)\s+", question.text.strip()):
            refers_back = tasks and re.search(r"\b(that|it)\b", text, re.IGNORECASE)
            tasks.append(Task(question=text, needs=[len(tasks) - 1] if refers_back else []))
        return tasks


@stage
def brief(task: Task, needed: list[Research]) -> Question:
    """Put the best finding of each task that it needs before the task's own question."""
    with context().budget.reserve(TOKENS_PER_CALL):
        earlier = [research.findings[0].text for research in needed if research.findings]
        return Question(text=" ".join([*earlier, task.question])[-LONGEST_QUESTION:])


@pipeline
def worker(task: Ref[Task], needed: Ref[list[Research]]) -> Ref[Research]:
    return gather(brief(task, needed))


@stage
def criticise(answers: list[Research]) -> Review:
    with context().budget.reserve(TOKENS_PER_CALL):
        review = Review(accepted=[], tasks=[])
        for answer in answers:
            parts = answer.question.split(" and ", 1)
            if is_confident(answer) or len(parts) == 1:
                review.accepted.append(answer)
            else:
                review.tasks += [Task(question=part) for part in parts]
        return review


@stage
def combine(question: Question, answers: list[Research]) -> Research:
    findings = {(f.source, f.line, f.text): f for answer in answers for f in answer.findings}
    return Research(
        question=question.text,
        findings=list(findings.values()),
        confidence=round(mean(answer.confidence for answer in answers), 2),
        sources=sorted({source for answer in answers for source in answer.sources}),
        timestamp=max(answer.timestamp for answer in answers),
    )


async def work_on(tasks: list[Task]) -> list[Research]:
    started: list[asyncio.Task[Research]] = []

    async def when_ready(task: Task) -> Research:
        needed = [await started[position] for position in task.needs]
        return await worker.call(task, needed)

    started += [asyncio.create_task(when_ready(task)) for task in tasks]
    return await asyncio.gather(*started)


@orchestrator(uses=[plan, worker, criticise], at_most=100)
async def investigate(question: Question) -> list[Research]:
    accepted: list[Research] = []
    answers = await work_on(await plan.call(question))
    for _ in range(ROUNDS - 1):
        review = await criticise.call(answers)
        if not review.tasks:
            break
        accepted += review.accepted
        answers = await work_on(review.tasks)
    return accepted + answers


@pipeline(owner="research-oncall", tokens=int(os.environ.get("RESEARCH_TOKENS", 5000)))
def deep_research(question: Ref[Question]) -> Ref[Report]:
    return report(analyse(combine(question, investigate(question))))
