"""The code of a pod, checked: its members, its checkpoint and the contracts between them."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, NoReturn, get_origin

from pydantic_core import to_jsonable_python

from podwall.base.errors import ContractError, DefinitionError, Fatal
from podwall.core.graph import Backoff
from podwall.core.limits import NAME_LENGTH
from podwall.define import canonical
from podwall.define.annotations import fields_of, fits, is_open
from podwall.define.contracts import Contract
from podwall.define.functions import Function, Input, hints_of, is_async, name_of, positional_count
from podwall.define.naming import describe
from podwall.define.policies import Rate, Retry, backoff_of
from podwall.define.positions import Outcome, Position, Proposal, Transcript
from podwall.define.usercode import is_from_signal, shown
from podwall.define.wall import Reason, Rejection
from podwall.define.wiring import Wireable

AgreeOn = str | Sequence[str] | Callable[[Any], object]

_ONCE = Backoff()


@dataclass(frozen=True)
class Member:
    """A member with a policy, as `agent_member` makes one. A plain function gets one attempt."""

    name: str
    fn: Callable[..., Any]
    case: Any = Any  # the annotations that it takes and gives
    position: Any = Any
    retry: Backoff = _ONCE
    has_tools: Callable[[], bool] = lambda: False
    rate: Rate | None = None


def member_of(
    name: str,
    fn: Callable[..., Any],
    case_fn: Callable[..., Any],
    position: Any,
    retry: Retry | None,
    has_tools: Callable[[], bool],
    rate: Rate | None,
) -> Member:
    """A member made by an integration. The first parameter of `case_fn` gives the case's type."""
    who = f"Member '{name}'"
    if not isinstance(retry, Retry | None):
        raise DefinitionError(f"{who}: retry= takes a Retry, not {retry!r:.60}.")
    if not isinstance(rate, Rate | None):
        raise DefinitionError(f"{who}: rate= takes a Rate, not {rate!r:.60}.")
    first = next(iter(inspect.signature(case_fn).parameters), "")
    case = hints_of(case_fn, who).get(first, Any)
    return Member(name, fn, case, position, backoff_of(retry) if retry else _ONCE, has_tools, rate)


class PodCode:
    """A pod's functions and contracts. It is stored as the `fn` of the pod's `Function`.

    Its `parts` are the members and the checkpoint, which a worker finds by name, like stages.
    """

    def __init__(
        self,
        name: str,
        members: Sequence[Callable[..., Any] | Member],
        verdict: Any,
        checkpoint: Callable[..., Any],
        default: Any,
        agree_on: AgreeOn | None,
    ) -> None:
        self.name, self._who = name, f"Pod '{name}'"
        self._agree_on = self._key_of(verdict, agree_on)
        try:
            Contract.of(verdict).seal(default)
        except ContractError as error:
            raise DefinitionError(f"{self._who}: default= is no verdict: {error}.") from None
        self.default = default
        self.position, self.transcript, self.proposal, outcome = (
            Contract.of(generic.__class_getitem__(verdict))
            for generic in (Position, Transcript, Proposal, Outcome)
        )
        self.members = self._members_of(members)
        self.checkpoint_name = name_of(checkpoint, None, f"{self._who}: the checkpoint")
        cases = {f"member '{member.name}'": member.case for member in self.members.values()}
        self.case = self._case_of({"the checkpoint": self._check_checkpoint(checkpoint), **cases})
        case, talk = Input("case", self.case), Input("talk", self.transcript)
        self.function = Function(name, self, (case,), outcome, has_tools=self._has_tools)
        self.parts = [
            Function(self.part(m.name), m.fn, (case, talk), self.position, rate=m.rate)
            for m in self.members.values()
        ]
        judged = (Input("proposal", self.proposal), case)
        reason = Contract.of(str | None)
        self.parts.append(Function(self.part(self.checkpoint_name), checkpoint, judged, reason))

    def __call__(self, case: Any) -> NoReturn:
        raise Fatal(f"{self._who} runs only as a step of a pipeline.")

    def _has_tools(self) -> bool:
        return any(member.has_tools() for member in self.members.values())

    def part(self, name: str) -> str:
        """The name of a member or of the checkpoint among a program's functions."""
        return f"{self.name}.{name}"

    def stance(self, verdict: Any) -> str:
        """A short text that is the same for verdicts that agree."""
        try:
            key = self._agree_on(verdict)
            data = to_jsonable_python(key)
            canonical.sort_sets(key, data)
            text = data if isinstance(data, str) else canonical.dumps(data).decode()
        except BaseException as error:
            if is_from_signal(error):
                raise
            raise ContractError(f"agree_on raised {shown(error)}") from None
        if len(text) <= NAME_LENGTH:
            return text
        return f"{text[:NAME_LENGTH]}... {hashlib.sha256(text.encode()).hexdigest()}"

    def _key_of(self, verdict: Any, agree_on: AgreeOn | None) -> Callable[[Any], object]:
        if callable(agree_on):
            return agree_on
        if agree_on is None:
            is_enum = isinstance(verdict, type) and issubclass(verdict, Enum | bool)
            if is_enum or get_origin(verdict) is Literal:
                return lambda whole: whole
            raise DefinitionError(
                f"{self._who}: the verdict {describe(verdict)} is no enum, so members would "
                "hardly ever give equal ones. Name the field that they must share: agree_on=."
            )
        names, known = [agree_on] if isinstance(agree_on, str) else agree_on, fields_of(verdict)
        if not names or any(name not in known for name in names):
            raise DefinitionError(
                f"{self._who}: agree_on={agree_on!r:.80} must name fields of {describe(verdict)}, "
                f"which has {', '.join(known) or 'none'}."
            )

        def key(whole: Any) -> object:
            values = [(canonical.parts_of(whole) or {}).get(name) for name in names]
            return values if len(values) > 1 else values[0]

        return key

    def _members_of(self, given: Sequence[Callable[..., Any] | Member]) -> dict[str, Member]:
        if not isinstance(given, Sequence) or not given:
            raise DefinitionError(f"{self._who}: members= takes a list of one or more functions.")
        members: dict[str, Member] = {}
        for member in map(self._member_of, given):
            if member.name in members:
                raise DefinitionError(
                    f"{self._who} has two members named '{member.name}'. The ledger knows a turn "
                    "by its author's name: rename one."
                )
            self._check_generic(f"member '{member.name}' gives", member.position, self.position)
            members[member.name] = member
        return members

    def _member_of(self, given: Callable[..., Any] | Member) -> Member:
        if isinstance(given, Member):
            return given
        name = name_of(given, None, f"{self._who}: a member")
        case, talk, position = self._hints(given, f"member '{name}'", "(case, talk)")
        self._check_generic(f"member '{name}' takes", talk, self.transcript)
        return Member(name, given, case, position)

    def _check_checkpoint(self, checkpoint: Callable[..., Any]) -> Any:
        """Check the checkpoint's signature, and return the annotation of its case."""
        who = f"the checkpoint '{self.checkpoint_name}'"
        proposal, case, reason = self._hints(checkpoint, who, "(proposal, case)")
        if is_async(checkpoint):
            raise DefinitionError(
                f"{self._who}: {who} is async. It must be a plain function of stored values, so "
                "that it can be replayed: let a stage before the pod fetch what it needs."
            )
        if self.checkpoint_name in self.members:
            raise DefinitionError(f"{self._who}: {who} has the name of a member. Rename one.")
        if not fits(reason, str | None):
            raise DefinitionError(
                f"{self._who}: {who} gives {describe(reason)}, but must give None to accept, "
                "or a reason as text to reject."
            )
        self._check_generic(f"{who} takes", proposal, self.proposal)
        return case

    def _hints(self, fn: Callable[..., Any], who: str, takes: str) -> list[Any]:
        """The annotations of two parameters and the result, with Any for those left out."""
        if isinstance(fn, Wireable):
            raise DefinitionError(f"{self._who} takes plain functions, not {fn!r}.")
        least, most = positional_count(fn)
        if not least <= 2 <= most:
            raise DefinitionError(f"{self._who}: {who} must take {takes}.")
        hints = hints_of(fn, f"{self._who}: {who}")
        first, second, *_ = [*inspect.signature(fn).parameters, ""]
        return [hints.get(name, Any) for name in (first, second, "return")]

    def _check_generic(self, what: str, written: Any, wanted: Contract) -> None:
        if not fits(written, wanted.annotation) and not fits(wanted.annotation, written):
            raise DefinitionError(
                f"{self._who}: {what} {describe(written)}, but the pod's is {wanted.name}."
            )

    def _case_of(self, written: dict[str, Any]) -> Contract:
        """The pod's input type: the annotation of a case that fits all the others."""
        named = {who: hint for who, hint in written.items() if not is_open(hint)}
        for hint in named.values():
            if all(fits(hint, other) for other in named.values()):
                return Contract.of(hint)
        if not named:
            raise DefinitionError(
                f"{self._who} needs an annotation on the checkpoint's case: it is the contract."
            )
        takes = ", ".join(f"{who} takes {describe(hint)}" for who, hint in named.items())
        raise DefinitionError(f"{self._who} has one case for all, but {takes}.")


def call_checkpoint(
    checkpoint: Callable[..., Any],
    proposal: Any,
    case: Any,
    on_error: Callable[[BaseException], None] = lambda _: None,
) -> Rejection | None:
    """None if the checkpoint accepts, which it does only by returning None.

    The first line of its text is the rejection's reason, and the other lines are the detail.
    """
    try:
        reason = checkpoint(proposal, case)
    except BaseException as error:
        if is_from_signal(error):
            raise
        on_error(error)
        return Rejection(Reason.CHECKPOINT_ERROR, f"The checkpoint raised {shown(error):.500}.")
    if reason is None:
        return None
    if isinstance(reason, str) and reason.strip():
        name, _, detail = reason.strip()[:2000].partition("\n")
        return Rejection(name, detail)
    detail = f"The checkpoint gave {shown(reason):.80}, which is neither None nor a reason."
    return Rejection(Reason.CHECKPOINT_ERROR, detail)
