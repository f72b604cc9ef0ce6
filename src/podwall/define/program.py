"""A graph together with the code that a worker needs to run it."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from podwall.core.constructs import rules_needed
from podwall.core.graph import Graph, NodeKind
from podwall.define.contracts import Contract
from podwall.define.functions import Function, Input, body_of
from podwall.define.pod_code import PodCode

# The function names of every pipeline defined in this process, for spotting a misspelt override.
# A Runtime cannot use its own pipelines for that, since it learns of each only when it runs it.
DEFINED_NAMES: set[str] = set()


@dataclass(frozen=True, eq=False)
class Program:
    outline: Graph  # `graph` without the JSON Schemas, which are slow to make and seldom needed
    functions: dict[str, Function]
    contracts: dict[str, Contract]
    inputs: tuple[Input, ...]
    output: Contract

    def __post_init__(self) -> None:
        DEFINED_NAMES.update(self.functions)
        for function in self.functions.values():
            if isinstance(code := function.fn, PodCode):
                DEFINED_NAMES.update(code.members, [code.checkpoint_name])

    @cached_property
    def graph(self) -> Graph:
        specs = {key: contract.spec for key, contract in self.contracts.items()}
        for node in self.outline.nodes.values():
            is_typed = node.kind in (NodeKind.ASK, NodeKind.WAIT) or node.irreversible
            if is_typed and node.contract in specs:
                specs[node.contract] = self.contracts[node.contract].spec_with_form
        return replace(self.outline, contracts=specs, rules=rules_needed(self.outline))

    @cached_property
    def revision(self) -> str:
        """`PODWALL_REVISION`, or else a hash of the Python files in the stages' folders."""
        if given := os.environ.get("PODWALL_REVISION"):
            return given
        codes = (getattr(body_of(f.fn), "__code__", None) for f in self.functions.values())
        # Code that was typed into an interpreter, or frozen, has no file.
        own = set(filter(os.path.isfile, {Path(code.co_filename) for code in codes if code}))
        beside = (file for folder in {one.parent for one in own} for file in folder.glob("*.py"))
        digest = hashlib.sha256()
        for file in sorted({*own, *beside}):
            with suppress(OSError):
                digest.update(file.read_bytes())
        return digest.hexdigest()[:12]
