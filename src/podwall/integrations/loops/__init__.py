"""Agent loops: a pydantic-ai agent as an orchestrator, whose every request and tool call is a step.

definition   `agent_loop`, which makes the orchestrator
tools        `tool`: what the user says of a tool
steps        the callees of a loop, with their contracts
run          one run of the agent: the key of each call, and the model's requests
calls        one tool call, through its check and its approval
toolset      the tools that the model is offered
capability   what attaches all this to an unchanged agent
private      every private name of pydantic-ai that is used

The first three import no model library. `work/orchestrators/agent.py` holds the agent against the
record.
"""

from podwall.integrations.loops.definition import agent_loop
from podwall.integrations.loops.tools import tool

__all__ = ["agent_loop", "tool"]
