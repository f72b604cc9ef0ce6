"""LangGraph, both ways: a graph as a stage or a member, and a pipeline as a graph's node."""

from podwall.base.extras import needs_extra

with needs_extra("langgraph", "podwall.integrations.langgraph"):
    from podwall.integrations.langgraph.graphs import graph_member, graph_stage
    from podwall.integrations.langgraph.nodes import pipeline_node

__all__ = ["graph_member", "graph_stage", "pipeline_node"]
