"""A pipeline of one agent, and what its run was charged."""

from pydantic import BaseModel
from pydantic_ai import Agent

from podwall import Ref, agent_stage, pipeline


class Score(BaseModel):
    value: int


def about(topic: str) -> str:
    return f"Tell me about {topic}."


def asking(agent, tokens=None, **options):
    agent = agent if isinstance(agent, Agent) else Agent(agent.model())
    answer = agent_stage(agent, name="answer", **{"prompt": about} | options)

    @pipeline(tokens=tokens)
    def ask(topic: Ref[str]) -> Ref[answer._function.output.annotation]:
        return answer(topic)

    return ask


def reserved(site, run):
    return [event.tokens for event in site.events(run.id, "tokens_reserved")]


def charged(site, run):
    return site.history(run.id).state.spending.total.tokens
