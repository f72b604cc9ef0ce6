"""What new code would do to the runs and contracts of a ledger, found without changing it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product

from podwall.base.errors import DefinitionError
from podwall.base.text import count
from podwall.choreography.rules import ENVELOPES
from podwall.core.graph import ContractSpec, Graph, Role
from podwall.core.state import Step
from podwall.core.values import ENDED, ErrorKind, Failure, Status
from podwall.define.compatibility import Schema, breaks
from podwall.define.contracts import Contract
from podwall.define.naming import Identity, classes_in
from podwall.define.program import Program
from podwall.ledger import graphs, history, runs
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.work.orchestrators.replay import divergence
from podwall.work.programs import ProgramRegistry


@dataclass(frozen=True)
class StrandedRun:
    run: str
    pipeline: str
    status: Status
    error: Failure


@dataclass(frozen=True)
class ChangedContract:
    contract: str
    version: int
    changes: list[str]


@dataclass
class Findings:
    runs: int = 0  # how many unfinished runs were checked
    stranded: list[StrandedRun] = field(default_factory=list)
    contracts: list[ChangedContract] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.stranded or self.contracts)


def check(tx: Tx, programs: Sequence[Program]) -> Findings:
    registry, findings = ProgramRegistry(), Findings()
    stored = cache(partial(graphs.get, tx))
    names = [registry.add(program).graph.name for program in programs]
    # A pipeline's latest run shows which graph is deployed, even if all its runs have ended.
    latest = [run for name in names for run in runs.search(tx, pipeline=name, limit=1)]
    in_use = {run.graph: stored(run.graph).graph for run in latest}
    unused = [p for p in programs if all(run.pipeline != p.graph.name for run in latest)]
    foreign: dict[str, int] = {}
    in_loops = 0
    for run in reversed(runs.search(tx, statuses=set(Status) - ENDED)):
        graph = stored(run.graph).graph
        if code := registry.bind(stored(run.graph)):
            state = history.load(tx, run.id).state
            incompatibility = code.incompatibility(tx, state) or divergence(tx, code, state)
            in_loops += any(map(_is_open_loop, state.steps.values()))
        elif (incompatibility := _renamed(run, graph, unused)) is None:
            foreign[run.pipeline] = foreign.get(run.pipeline, 0) + 1
            continue
        findings.runs += 1
        in_use[run.graph] = graph
        if incompatibility:
            findings.stranded.append(StrandedRun(run.id, run.pipeline, run.status, incompatibility))
    findings.contracts = _changed(in_use.values(), programs)
    findings.warnings = [
        f"This code has no pipeline '{name}', so another app must serve its {number:,} "
        f"unfinished {'run' if number == 1 else 'runs'}."
        for name, number in foreign.items()
    ]
    if in_loops:
        findings.warnings.append(
            f"No agent was replayed, since that may do I/O. For the {count(in_loops, 'run')} "
            "inside an agent loop, its hooks and validators must go the same way as before."
        )
    return findings


def _is_open_loop(step: Step) -> bool:
    is_over = step.result or step.frame.saga.outermost_halted()
    return step.node.role is Role.AGENT and step.construct is not None and not is_over


def _renamed(run: RunSummary, graph: Graph, unused: Sequence[Program]) -> Failure | None:
    """A failure if the run's pipeline seems to have been renamed.

    An unknown pipeline may belong to another app that shares the ledger. It counts as renamed only
    if today's code has a pipeline with the same stages that has never run.
    """
    stages = {node.function for node in graph.nodes.values() if node.function}
    for program in unused:
        if stages and stages == program.functions.keys():
            message = (
                f"Today's code has no pipeline '{run.pipeline}', which seems to be "
                f"'{program.graph.name}' now. Keep the old name until its runs have ended."
            )
            return Failure(run.pipeline, ErrorKind.INCOMPATIBLE, message)
    return None


def _changed(in_use: Collection[Graph], programs: Sequence[Program]) -> list[ChangedContract]:
    found: dict[Identity, dict[str, None]] = {}
    for program in programs:
        own = [graph for graph in in_use if graph.name == program.graph.name]
        specs = [spec for graph in own for spec in graph.contracts.values()]
        for identity, change in _changes(specs, program):
            found.setdefault(identity, {})[change] = None
    return [ChangedContract(one.name, one.version, list(changes)) for one, changes in found.items()]


def schemas_in(program: Program) -> dict[Identity, dict[type, Schema]]:
    schemas: dict[Identity, dict[type, Schema]] = {}  # two modules may each have a class `Item`
    for contract in program.contracts.values():
        for identity, cls in classes_in(contract.annotation):
            with suppress(DefinitionError):  # a nested type may have no schema by itself
                schemas.setdefault(identity, {})[cls] = Contract.of(cls).spec.schema
    return schemas


def _changes(specs: list[ContractSpec], program: Program) -> Iterator[tuple[Identity, str]]:
    schemas = schemas_in(program)
    titles = {cls.__name__: identity for identity in schemas for cls in schemas[identity]}
    for (identity, today), spec in product(schemas.items(), specs):
        apart = partial(is_checked_separately, titles, spec.versions)
        for earlier in _stored_as(spec, identity, [cls.__name__ for cls in today]):
            problems = (breaks(earlier, schema, apart) for schema in today.values())
            yield from ((identity, change) for change in min(problems, key=len, default=[]))


def _stored_as(spec: ContractSpec, identity: Identity, titles: list[str]) -> list[Schema]:
    """The schemas stored for exactly this version of a class, as the contract or nested in it."""
    if spec.label in (str(identity), f"{ENVELOPES}{identity}]"):
        return [spec.schema]
    if spec.versions.get(identity.name, 1) != identity.version:
        return []
    parts = spec.schema.get("$defs", {})
    return [part | {"$defs": parts} for part in parts.values() if part.get("title") in titles]


def is_checked_separately(
    titles: dict[str, Identity], versions: dict[str, int], old: str | None, new: str | None
) -> bool:
    """Whether to skip a nested class: it gets a comparison of its own, or has a new version."""
    identity = titles.get(new or "")
    if identity is None:
        return False
    return old == new or versions.get(identity.name, 1) != identity.version
