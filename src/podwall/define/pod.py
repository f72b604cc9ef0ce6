"""`Pod`: members who may argue, and the terms on which a verdict leaves them."""

import os
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Generic, Literal, TypeVar

from podwall.base.errors import DefinitionError
from podwall.core.graph import Node, NodeKind, Terms
from podwall.define.builder import Builder
from podwall.define.functions import Input
from podwall.define.pod_code import AgreeOn, Member, PodCode
from podwall.define.policies import Dollars, Duration, check_name, count, dollars, seconds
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
    """The most that one debate may use. At a limit, the pod gives its default verdict.

    A restart resets none of them.

    Args:
        tokens: For all members together. Only calls that reserve their tokens are counted, as those
            of `agent_member` do. A call reserves its worst case, so leave room.
        dollars: The same in money. A model with no price is then not called. At least one of
            `tokens` and `dollars` is required. Either, when it runs out, gives `budget_tokens`.
        seconds: A number or a `timedelta`. The time during which no worker ran counts too.
        rounds: How many times each member may give a position.
    """

    _: KW_ONLY
    tokens: int | None = None
    seconds: Duration
    rounds: int
    dollars: Dollars | None = None

    def __post_init__(self) -> None:
        if self.dollars is not None:
            dollars(self.dollars, "Budget(dollars=)")
        elif self.tokens is None:
            raise DefinitionError("A Budget needs tokens= or dollars=.")
        if self.tokens is not None:
            count(self.tokens, "Budget(tokens=)")
        seconds(self.seconds, "Budget(seconds=)")
        count(self.rounds, "Budget(rounds=)")


class Pod(Wireable[Outcome[V], C], Generic[V, C]):
    """Members who debate a case in rounds, and the checks that their verdict must pass.

    Call it with the Ref of a case inside a pipeline, to get the Ref of an `Outcome`. A rejection
    does not fail the run, which goes on with `default`. Each position must have claims that cite
    `Artifact`s in the case, and real dissent, or the whole debate is rejected.

    Args:
        name: What errors, the ledger and workers know it by.
        owner: Who is paged at a rejection.
        members: Functions of `(case, talk)`, sync or async, that return a `Position`, or what
            `agent_member` makes. `talk` is a `Transcript`. Their names must differ.
        verdict: The verdict's type: an enum, bool or a `Literal`, or else a model with `agree_on`.
        budget: The `Budget` of each debate. A pod has no other timeout.
        checkpoint: A sync function of `(proposal, case)`, called once the members agree. It returns
            None to accept, or a reason as text to reject. It must depend on its arguments alone, so
            that it can be replayed.
        default: The verdict at a rejection. Make it one that is safe to act on.
        agree_on: The part of a verdict on which members must agree: a field's name, several, or a
            function of the verdict. Default: all of it. The other fields come from the first member
            who agrees, so have the checkpoint test them.
        agreement: "unanimous", the default, or "majority" for more than half of the members.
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
            dollars=None if budget.dollars is None else dollars(budget.dollars, "Budget(dollars=)"),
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
        """Make a pod whose name, owner, budget and checkpoint come from an exit contract in YAML.

        Args:
            path: The file. Its `validator` is imported, so trust it as you trust code.
            members: As for `Pod`.
            verdict: As for `Pod`. Its contract must be the file's `output_schema`.
            default: The verdict at a rejection.
            checkpoint: Used in place of importing `validator`, whose last part must be its name.
            agree_on: As for `Pod`. Default: the whole verdict.
            agreement: "unanimous", the default, or "majority".
        """
        from podwall.define.exit_contract import read_exit_contract

        written = read_exit_contract(path, verdict, checkpoint)
        pod = Pod(
            written.name,
            owner=written.owner,
            members=members,
            verdict=verdict,
            budget=Budget(
                tokens=written.tokens,
                dollars=written.dollars,
                seconds=written.seconds,
                rounds=written.rounds,
            ),
            checkpoint=written.checkpoint,
            default=default,
            agree_on=agree_on,
            agreement=agreement,
        )
        pod._terms = replace(pod._terms, rules=written.rules)
        return pod

    def __repr__(self) -> str:
        return f"<pod '{self.name}'>"

    def _parameters(self) -> tuple[Input, ...]:
        return self._code.function.inputs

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
