"""Each way in which podwall calls a model, with each provider's own client."""

from dataclasses import dataclass

import pytest

from podwall import Ref, agent_loop, agent_stage, pipeline
from tests.models.asking import about

MODELS = {
    "chat": "gpt-4o",
    "responses": "gpt-5.4",
    "anthropic": "claude-sonnet-4-5",
    "google": "gemini-2.5-flash",
}


def agents_model(protocol, url, name=None, **options):
    """The clients of Anthropic and Google are installed with the servers."""
    name = name or MODELS[protocol]
    if protocol == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(
            name, provider=AnthropicProvider(base_url=url, api_key="key"), **options
        )
    if protocol == "google":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel(name, provider=GoogleProvider(base_url=url, api_key="key"), **options)
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = OpenAIChatModel if protocol == "chat" else OpenAIResponsesModel
    return kind(name, provider=OpenAIProvider(base_url=f"{url}/v1", api_key="key"), **options)


def graphs_model(protocol, url, name=None, **settings):
    settings |= {"model": name or MODELS[protocol], "api_key": "key", "max_retries": 0}
    if protocol == "anthropic":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(base_url=url, **settings)
    if protocol == "google":
        from langchain_google_genai import ChatGoogleGenerativeAI

        return ChatGoogleGenerativeAI(base_url=url, **settings | {"max_retries": 1})  # attempts
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(base_url=f"{url}/v1", use_responses_api=protocol == "responses", **settings)


@dataclass(frozen=True)
class Door:
    kind: str  # "stage", "loop", "chat" or "graph"
    protocol: str

    def step(self, url, *, model=None, settings=None, tools=(), way="ainvoke", **options):
        """A stage or a loop that gives the model's text on a topic."""
        settings, options = settings or {}, {"name": "answer"} | options
        if self.kind == "chat":
            from podwall.integrations.serving import chat_stage

            options |= {"returns": str, "params": {"model": model or MODELS["chat"]}} | settings
            return chat_stage(f"{url}/v1/chat/completions", **options)(about)
        if self.kind == "graph":
            from podwall.integrations.langgraph import graph_stage
            from tests.models.graphs import last, node_of, opening, side_by_side

            graph = side_by_side(node_of(graphs_model(self.protocol, url, model, **settings), way))
            return graph_stage(graph, input=opening, output=last, **options)
        from pydantic_ai import Agent

        agent = Agent(agents_model(self.protocol, url, model), model_settings=settings, tools=tools)
        if self.kind == "loop":
            return agent_loop(agent, prompt=about, **{"at_most": 10} | options)
        return agent_stage(agent, prompt=about, **options)

    def pipeline(self, cloud, tokens=None, dollars=None, **options):
        return around(self.step(cloud.url, **options), tokens=tokens, dollars=dollars)


def around(step, **options):
    @pipeline(**{"name": "ask", "owner": "desk"} | options)
    def ask(topic: Ref[str]) -> Ref[str]:
        return step(topic)

    return ask


def through(*kinds, protocols=tuple(MODELS)):
    """Parametrise `door`. Only OpenAI's chat protocol is among the quick tests."""
    doors = [
        pytest.param(
            Door(kind, protocol),
            id=f"{kind}-{protocol}",
            marks=[pytest.mark.servers] * (protocol != "chat"),
        )
        for kind in kinds or ("stage", "loop", "chat", "graph")
        for protocol in protocols
        if kind != "chat" or protocol == "chat"
    ]
    return pytest.mark.parametrize("door", doors)
