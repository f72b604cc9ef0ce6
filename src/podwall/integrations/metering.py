"""The budget and the breaker around one request to a model, whichever library sends it."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import urlsplit

from pydantic_core import to_json

from podwall.base.errors import DefinitionError
from podwall.base.text import safe
from podwall.core.budget import Usage
from podwall.core.limits import NAME_LENGTH
from podwall.define.context import CURRENT
from podwall.define.policies import Breaker
from podwall.define.stage import StageOptions
from podwall.work.budgets import Reservation, TokenBudget
from podwall.work.calls.breakers import BreakerCall

_PER_REQUEST = 128  # a chat template's default system prompt and date
_PER_PIECE = 16  # a role and its markers
_FOR_TOOLS = 600  # a provider's instructions on how to call tools
PER_FILE = 4096  # an estimate, since only the provider knows what an image or a document costs
DEFAULT_OUTPUT = 4096  # reserved for a model that has no limit of its own


def prompt_bound(pieces: Iterable[object], *, tools: bool, files: int = 0) -> int:
    """The most tokens that a prompt can come to, without the provider's tokenizer.

    A token stands for at least one byte, so the bytes of the text bound it. The rest is room for
    what a chat template puts around that.
    """
    return _PER_REQUEST + _FOR_TOOLS * tools + PER_FILE * files + sum(map(piece_bound, pieces))


def piece_bound(piece: object) -> int:
    """What one message, instruction or tool adds to `prompt_bound`."""
    return len(to_json(piece, bytes_mode="base64", fallback=str)) + _PER_PIECE


def is_free(status: int) -> bool:
    """Whether an HTTP status says that the request never reached a model."""
    return 300 <= status < 500 and status != 408


def refuse_irreversible(who: str, options: StageOptions) -> None:
    """A refused request would leave such a stage in doubt, since a tool may have acted already."""
    if options.get("irreversible"):
        raise DefinitionError(
            f"{who} cannot be irreversible, since it can be stopped between two model calls. "
            "Let it decide, and act in a plain stage after it."
        )


def token_budget() -> TokenBudget | None:
    """The budget of the running stage or member, or None outside a Runtime."""
    current = CURRENT.get(None)
    budget = current and current.budget
    return budget if isinstance(budget, TokenBudget) else None


def record_usage(
    reservation: object, model: str, provider: str | None, input: int, output: int
) -> None:
    """Attach a call's model and token counts to its reservation, for traces."""
    if (
        isinstance(reservation, Reservation)
        and 0 <= min(input, output) <= max(input, output) < 2**53
    ):
        reservation.usage = Usage(safe(model)[:NAME_LENGTH], provider, input, output)


def breaker_of(model: str, url: str | None) -> Breaker:
    """A URL's credentials and query stay out of the name, which is stored and shown."""
    parts = urlsplit(url or "")
    place = f"{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")
    return breaker_named(f"model:{model}@{place}".removesuffix("@"))


def breaker_named(name: str) -> Breaker:
    """An endpoint's name may be longer, and have other characters, than a breaker's."""
    return Breaker(re.sub(r"[^\w.:/@+-]", "_", name)[:NAME_LENGTH])


def call_of(breaker: Breaker | None, after: Reservation | None = None) -> BreakerCall | None:
    """None outside a Runtime. The commit that grants the reservation also reads the breaker."""
    budget = token_budget()
    if breaker is None or budget is None:
        return None
    breaker_call = BreakerCall(budget.attempt, breaker)
    if after is not None:
        after.with_grant = breaker_call.read
    return breaker_call


@asynccontextmanager
async def through_breaker(
    breaker_call: BreakerCall | None, is_outage: Callable[[Exception], bool]
) -> AsyncIterator[None]:
    """Raise a `Fault` if the breaker is open. Otherwise run the block, and count its outcome."""
    budget = token_budget()
    if breaker_call is None or budget is None:
        yield
        return
    attempt = budget.attempt
    succeeded: bool | None = None
    async with breaker_call.admitted():
        try:
            yield
            succeeded = True
        except asyncio.CancelledError:  # by a timeout, unless the whole attempt is being stopped
            succeeded = None if attempt.interrupted else False
            raise
        except Exception as error:
            succeeded = False if is_outage(error) else None
            raise
        finally:
            count = partial(breaker_call.count, succeeded=succeeded)
            if succeeded and budget.ends_with_reply:
                attempt.worker.ledger.writer.defer(count)
            else:  # not awaited, so that a cancelled call counts too. Later writes queue behind it
                attempt.worker.ledger.write(count, retry_forever=True).cancel()
