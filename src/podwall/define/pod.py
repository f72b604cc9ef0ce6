"""`Pod`: members who may argue, and the terms on which a verdict leaves them."""

import os
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Generic, Literal, TypeVar

from podwall.base.errors import DefinitionError
from podwall.core.graph import Node, NodeKind, Terms
from podwall.define.builder import Builder
from podwall.define.pod_code import AgreeOn, Member, PodCode
from podwall.define.policies import Duration, check_name, count, seconds
from podwall.define.positions import Outcome, Position, Proposal, Transcript
from podwall.define.refs import Ref
from podwall.define.wiring import Wireable

V = TypeVar("V")
C = TypeVar("C")

MemberFunction = Callable[[C, Transcript[V]], Position[V] | Coroutine[Any, Any, Position[V]]]
Checkpoint = Callable[[Proposal[V], C], str | None]
Agreement = Literal["unanimous", "majority"]


@dataclass(frozen=True)
class Budget:
    """The most that one debate may use. The runtime counts, and a restart resets nothing."""

    _: KW_ONLY
    tokens: int
    seconds: Duration
    rounds: int

    def __post_init__(self) -> None:
        count(self.tokens, "Budget(tokens=)")
        seconds(self.seconds, "Budget(seconds=)")
        count(self.rounds, "Budget(rounds=)")


class Pod(Wireable[Outcome[V], C], Generic[V, C]):
    """Call it with the Ref of a case inside a pipeline. It gives an Outcome, whatever is said.

    `verdict` is an enum, or a model with `agree_on`: the name of a field, several, or a function
    that gives the part of a verdict on which members must agree.
    """

    def __init__(
        self,
        name: str,
        *,
        owner: str,
        members: "Sequence[MemberFunction[C, V] | Member]",
        verdict: type[V],
        budget: Budget,
        checkpoint: "Checkpoint[V, C]",
        default: V,
        agree_on: AgreeOn | None = None,
        agreement: Agreement = "unanimous",
    ) -> None:
        self.name = check_name(name, "A pod")
        self.owner = check_name(owner, "An owner")
        if not isinstance(budget, Budget):
            raise DefinitionError(f"Pod '{name}': budget= takes a Budget, not {budget!r:.60}.")
        if agreement not in ("unanimous", "majority"):
            raise DefinitionError(
                f"Pod '{name}': agreement= is 'unanimous' or 'majority', not {agreement!r:.60}."
            )
        self._code = PodCode(name, members, verdict, checkpoint, default, agree_on)
        self._terms = Terms(
            tuple(self._code.members),
            self._code.checkpoint_name,
            budget.tokens,
            seconds(budget.seconds, "Budget(seconds=)"),
            budget.rounds,
            majority=agreement == "majority",
        )

    @staticmethod
    def from_yaml(
        path: str | os.PathLike[str],
        *,
        members: "Sequence[MemberFunction[C, V] | Member]",
        verdict: type[V],
        default: V,
        checkpoint: "Checkpoint[V, C] | None" = None,
        agree_on: AgreeOn | None = None,
        agreement: Agreement = "unanimous",
    ) -> "Pod[V, C]":
        """The pod of an exit contract. Its `validator` is imported, unless it is `checkpoint`."""
        from podwall.define.exit_contract import read_exit_contract

        written = read_exit_contract(path, verdict, checkpoint)
        pod = Pod(
            written.name,
            owner=written.owner,
            members=members,
            verdict=verdict,
            budget=Budget(tokens=written.tokens, seconds=written.seconds, rounds=written.rounds),
            checkpoint=written.checkpoint,
            default=default,
            agree_on=agree_on,
            agreement=agreement,
        )
        pod._terms = replace(pod._terms, rules=written.rules)
        return pod

    def __repr__(self) -> str:
        return f"<pod '{self.name}'>"

    def _wire(self, refs: tuple[Ref[Any], ...]) -> Ref[Any]:
        who = f"pod '{self.name}'"
        builder = Builder.current(who)
        function = self._code.function
        for part in self._code.parts:
            builder.register(part)
        node = Node(
            builder.new_id(self.name),
            self.name,
            NodeKind.POD,
            function=builder.register(function),
            inputs=builder.wire(function.inputs, refs, who),
            after=builder.order(self._after, who),
            contract=builder.contract_key(function.output),
            timeout=None,
            owner=self.owner,
            pod=self._terms,
        )
        return builder.add(node, function.output.annotation)
