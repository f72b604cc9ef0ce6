"""Waiting for a person or for a signal."""

from collections.abc import Sequence
from typing import Any, TypeVar

from podwall.base.errors import ContractError, DefinitionError
from podwall.core.graph import Node, NodeKind
from podwall.define.annotations import NoneType, union
from podwall.define.builder import Builder
from podwall.define.contracts import Contract
from podwall.define.functions import users_line
from podwall.define.policies import Duration, check_name, seconds
from podwall.define.refs import Ref

T = TypeVar("T")

_NO_DEFAULT: Any = object()


def ask(
    owner: str,
    question: str,
    *refs: Ref[Any],
    answer: type[T],
    timeout: Duration | None = None,
    default: T = _NO_DEFAULT,
) -> Ref[T]:
    """Put a question in a person's inbox, and wait for the answer.

    Something must depend on the Ref that this returns, since later lines do not wait by themselves.
    A run that waits holds no thread.

    Args:
        owner: Whose inbox gets the question.
        question: Its text, which is fixed. To show values, pass them as `refs`.
        refs: The values to show with it. It is asked once they all exist.
        answer: The answer's type. An invalid answer is refused, and the question stays open.
        timeout: Seconds or a `timedelta`. Default: wait for ever. It fires only while a worker
            serves the pipeline.
        default: The answer at the timeout. Without one, the step fails then.
    """
    builder = Builder.current("ask")
    contract = Contract.of(answer)
    if not isinstance(question, str):
        raise DefinitionError(f"{users_line()}: ask takes its question as text, then the Refs.")
    if default is not _NO_DEFAULT and timeout is None:
        raise DefinitionError(f"{users_line()}: ask has a default, but no timeout to give it at.")
    try:
        stored = None if default is _NO_DEFAULT else contract.seal(default).raw.decode()
    except ContractError as error:
        raise DefinitionError(f"{users_line()}: ask's default is no answer: {error}.") from None
    node = Node(
        builder.new_id("ask"),
        "ask",
        NodeKind.ASK,
        inputs=tuple(builder.source(ref, "ask") for ref in refs),
        contract=builder.contract_key(contract),
        timeout=None if timeout is None else seconds(timeout, "ask(timeout=)"),
        owner=check_name(owner, "An owner"),
        text=question,
        default=stored,
    )
    return builder.add(node, answer)


def wait_for(
    name: str,
    type: type[T],
    *,
    timeout: Duration | None = None,
    after: Sequence[Ref[Any]] | Ref[Any] = (),
) -> Ref[T | None]:
    """Wait for a signal, as `Runtime.signal` sends, and give its value.

    An early signal is kept, and the first wins. Inside `repeat`, each iteration takes a new one.

    Args:
        name: The signal's name.
        type: The type of its value.
        timeout: Seconds or a `timedelta`, after which it gives None, so it is also a timer.
            Default: wait for ever. It fires only while a worker serves the pipeline.
        after: A Ref, or several, whose steps must end first. By default the wait and its timeout
            begin as soon as the pipeline, arm or body around it does.
    """
    builder = Builder.current("wait_for")
    node = Node(
        builder.new_id(check_name(name, "A signal")),
        name,
        NodeKind.WAIT,
        after=builder.order([after] if isinstance(after, Ref) else after, "wait_for"),
        contract=builder.contract_key(Contract.of(type)),
        timeout=None if timeout is None else seconds(timeout, "wait_for(timeout=)", zero=True),
        text=name,
        default="null",
    )
    return builder.add(node, type if timeout is None else union([type, NoneType]))
