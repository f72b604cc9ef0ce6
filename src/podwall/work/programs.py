"""Today's code for a run's graph, which may be older or newer than the code."""

import difflib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from podwall.base.errors import ContractError, DefinitionError
from podwall.core.graph import Node, NodeKind
from podwall.core.state import RunState
from podwall.core.values import ErrorKind, Failure, Value
from podwall.define.contracts import Contract
from podwall.define.functions import Function
from podwall.define.orchestrator import Orchestrator
from podwall.define.pod_code import Member, PodCode
from podwall.define.program import DEFINED_NAMES, Program
from podwall.define.stage import Stage
from podwall.ledger import payloads
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.sql import Tx
from podwall.work.mismatches import GraphCheck

Overrides = Mapping[Any, Callable[..., Any]]


class Code:
    """A program, bound to the graph of some runs."""

    def __init__(
        self, program: Program, stored: StoredGraph, functions: dict[str, Function], *, own: bool
    ) -> None:
        self.program, self.stored, self.graph = program, stored, stored.graph
        self.functions = functions
        self._own = own  # the graph is the program's own
        self.remembers = any(node.remember for node in self.graph.nodes.values())
        specs = self.graph.contracts.values()
        self._versions = {name: n for spec in specs for name, n in spec.versions.items()}

    def function(self, node: Node) -> Function:
        return self.functions[node.function or ""]

    def contract(self, node: Node) -> Contract:
        """The contract of the node's result."""
        if node.kind in (NodeKind.STAGE, NodeKind.CACHED, NodeKind.ORCHESTRATOR):
            return self.function(node).output
        return self.program.contracts[node.contract or ""]

    def versions_of(self, value: Value) -> Mapping[str, int]:
        """The contract versions that wrote a value. A constant is as old as its graph."""
        return value.contract_versions if value.digest else self._versions

    def incompatibility(self, tx: Tx, state: RunState, since: int = 0) -> Failure | None:
        """Why this code cannot continue the run, or None if it can.

        The versions before `since` have been checked already.
        """
        if since == state.version_count:
            return None
        for node in () if self._own or since else self.graph.nodes.values():
            if missing := self._missing_part(node):
                return incompatible(state.run_id, node.stage, missing)
        for value, contract in self._sealed(state, since):
            if self._own and value.contract_versions == contract.versions:
                continue
            try:
                self._read(tx, contract, value)
            except ContractError as error:
                cause = f"cannot read version {value.version} as {contract.label}: {error}"
                return incompatible(state.run_id, value.stage or "input", cause)
        if not (self._own or since):
            graph_check = GraphCheck(state, self.functions, self.contract, partial(self._read, tx))
            for node, cause in graph_check.mismatches(self.graph.root):
                return incompatible(state.run_id, node.stage, cause)
        return None

    def _read(self, tx: Tx, contract: Contract, value: Value) -> Any:
        return contract.read(payloads.raw(tx, value), self.versions_of(value))

    def _missing_part(self, node: Node) -> str | None:
        if node.function is None:
            known = node.contract is None or node.contract in self.program.contracts
            return None if known else f"has no contract {node.contract}"
        function = self.functions.get(node.function)
        if function is None:
            return f"has no stage '{node.function}'"
        if node.pod is not None and isinstance(function.fn, PodCode):
            for part in (*node.pod.members, node.pod.checkpoint):
                if function.fn.part(part) not in self.functions:
                    return f"has no '{part}' in pod '{node.function}'"
        if bool(function.callees) != (node.kind is NodeKind.ORCHESTRATOR):
            return f"has '{node.function}' as {'an' if function.callees else 'no'} orchestrator"
        if function.role is not node.role:
            return f"has '{node.function}' as {'part of an' if function.role else 'no'} agent loop"
        if node.compensation and not function.compensate:
            return f"has no compensation for '{node.function}'"
        return None

    def _sealed(self, state: RunState, since: int) -> list[tuple[Value, Contract]]:
        sealed = [
            (step.result, self.contract(step.node))
            for step in state.steps.values()
            if step.result and (step.result.version or 0) >= since
            if step.node.contract and step.node.kind is not NodeKind.RECOVER
        ]
        return sealed if since else [(state.input, self.program.inputs[0].contract), *sealed]

    def output(self, raw: bytes, value: Value) -> Any:
        """A run's output in its type, or as plain data if today's type cannot hold it."""
        try:
            return self.program.output.read(raw, self.versions_of(value))
        except ContractError:
            return json.loads(raw)


def incompatible(run_id: str, stage: str, cause: str) -> Failure:
    message = (
        f"Today's code {cause}. Start a worker with code that fits run '{run_id}': "
        "the earlier code, or a contract with a new version and upgrade=."
    )
    return Failure(stage, ErrorKind.INCOMPATIBLE, message)


class ProgramRegistry:
    """The programs that a worker knows."""

    def __init__(self, overrides: Overrides | None = None) -> None:
        overrides = overrides or {}
        self.overrides = {name_of_key(stage): override for stage, override in overrides.items()}
        self._names = [name_of_key(key) for key in overrides if not isinstance(key, Stage | Member)]
        for name, override in self.overrides.items():
            if not isinstance(override, Member) and not callable(override):
                raise DefinitionError(
                    f"overrides= takes a function for '{name}', not {override!r:.60}."
                )
        self._own: dict[Program, Code] = {}
        self._by_name: dict[str, Code] = {}
        self._by_graph: dict[str, Code] = {}

    def add(self, program: Program) -> Code:
        """Register a program. It replaces an earlier one with the same name or graph."""
        code = self._own.get(program)
        if code is None:
            self._check_names()
            functions = {name: self._overridden(f) for name, f in program.functions.items()}
            functions |= self._overridden_members(program)
            stored = StoredGraph(program.graph)
            code = self._own[program] = Code(program, stored, functions, own=True)
        self._by_name[code.graph.name] = self._by_graph[code.stored.digest] = code
        return code

    def names(self) -> list[str]:
        return list(self._by_name)

    def named(self, pipeline: str) -> Code | None:
        return self._by_name.get(pipeline)

    def find(self, pipeline: str, graph: str) -> Code | None:
        """The code that is bound to a graph's digest already, or else the pipeline's."""
        return self._by_graph.get(graph) or self.named(pipeline)

    def bind(self, stored: StoredGraph) -> Code | None:
        """The code for a stored graph, or None if this worker lacks its pipeline."""
        code = self.find(stored.graph.name, stored.digest)
        if code is not None and code.stored.digest != stored.digest:
            code = Code(code.program, stored, code.functions, own=False)
            self._by_graph[stored.digest] = code
        return code

    def _check_names(self) -> None:
        """Refuse an override that matches nothing, or a test would call the real stage."""
        for name in self._names:
            if name not in DEFINED_NAMES:
                near = difflib.get_close_matches(name, sorted(DEFINED_NAMES), n=1)
                raise DefinitionError(
                    f"overrides= names {name!r:.80}, but no pipeline has a stage, a test, a member "
                    "or a checkpoint of that name." + "".join(f" Is it '{n}'?" for n in near)
                )

    def _overridden_members(self, program: Program) -> dict[str, Function]:
        """A member or a checkpoint is overridden as `pod.name`, or in every pod by its name."""
        return {
            pod.part(name): self._overridden(program.functions[pod.part(name)], name)
            for function in program.functions.values()
            if isinstance(pod := function.fn, PodCode)
            for name in (*pod.members, pod.checkpoint_name)
        }

    def _overridden(self, function: Function, alias: str = "") -> Function:
        override = self.overrides.get(function.name) or self.overrides.get(alias)
        if isinstance(override, Member):
            return replace(function, fn=override.fn)
        if isinstance(override, Orchestrator):
            return replace(function, fn=override._function.fn)
        if isinstance(override, Stage):
            undo = override._function.compensate or function.compensate
            return replace(function, fn=override.fn, compensate=undo)
        return function if override is None else replace(function, fn=override)


def name_of_key(stage: object) -> str:
    name = stage if isinstance(stage, str) else getattr(stage, "name", None)
    name = name or getattr(stage, "__name__", None)
    if not isinstance(name, str):
        raise DefinitionError(f"overrides= takes stages or their names as keys, not {stage!r:.60}.")
    return name
