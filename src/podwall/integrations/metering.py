"""The budget, the rate and the breaker around one model request, whichever library sends it."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from typing import NamedTuple
from urllib.parse import urlsplit

from pydantic_core import to_json

from podwall.base.errors import DefinitionError
from podwall.core.budget import BROKE_OFF
from podwall.core.limits import NAME_LENGTH
from podwall.define.context import CURRENT
from podwall.define.policies import Breaker
from podwall.define.stage import StageOptions
from podwall.integrations.replies import Verdict
from podwall.work.budgets import MOST_TOKENS, Reservation, TokenBudget
from podwall.work.calls.breakers import BreakerCall
from podwall.work.prices import Counts, ModelName

_PER_REQUEST = 128  # a chat template's default system prompt and date
_PER_PIECE = 16  # a role and its markers
_FOR_TOOLS = 600  # a provider's instructions on how to call tools
PER_FILE = 4096  # an estimate, since only the provider knows what an image or a document costs
_DEFAULT_OUTPUT = 4096  # for an answer, where no limit is known
_LEAST_OUTPUT = 16  # providers refuse or ignore a smaller limit
_LARGEST_COMMON_LIMIT = 128_000  # models' own limits are powers of two up to this one
_NEARLY = 0.9  # a provider may stop a little short of the limit


class OutputLimit(NamedTuple):
    """What is known of the length of a reply before it is asked for."""

    own: int | None = None  # the user's limit
    known: int | None = None  # the model's
    thinking_needs: int = 0  # the budget for thinking that the request states
    thinking_likely: int = 0  # that, or a guess from the effort that it asks for
    is_fixed: bool = False  # the request cannot be given a lower limit


class Meter:
    """One request. Enter its `reservation`, send it with at most `room`, and say how it ended.

    `cut_at` is the limit of ours at which the previous reply was cut off, and `highest_cut` the
    highest such limit so far.
    """

    def __init__(
        self,
        budget: TokenBudget,
        model: ModelName,
        prompt: int,
        limit: OutputLimit,
        cut_at: int = 0,
        highest_cut: int = 0,
    ) -> None:
        most = limit.own or _unlimited_output(budget, limit, max(cut_at, highest_cut))
        least = max(limit.thinking_needs, cut_at) + _LEAST_OUTPUT
        least = most if limit.is_fixed else min(least, most)
        self.reservation = Reservation(budget, prompt + least, prompt + most, model, prompt)
        self._is_capped, self._limit, self._cut_at = budget.is_capped, limit, cut_at
        self._counts: Counts | None = None
        if cut_at:
            self.reservation.advice = f"The reply was cut off at the {cut_at:,} tokens that it had."
        elif limit.thinking_needs:
            self.reservation.advice = (
                f"Its thinking alone may take {limit.thinking_needs:,} tokens."
            )
        elif limit.is_fixed and not limit.own:
            self.reservation.advice = "A model with max_tokens= would need less."

    @property
    def room(self) -> int:
        return self.reservation.tokens - self.reservation.prompt

    def replied(self, counts: Counts | None) -> None:
        """Without a count that can be believed, the whole reservation is charged."""
        if counts and 0 < counts.input <= counts.input + counts.output < MOST_TOKENS:
            self._counts = counts
            self.reservation.report(counts)

    def replied_in_all(self, tokens: int) -> None:
        """For a server that gives only the sum of input and output."""
        if 0 < tokens < MOST_TOKENS:
            self._counts = Counts(0, tokens)
            self.reservation.used(tokens)

    def failed(self, verdict: Verdict | None) -> None:
        if verdict and verdict.is_free:
            self.reservation.used(0)
        else:
            self.reservation.fault = verdict.cause if verdict else BROKE_OFF

    def has_cut_the_reply(self) -> bool:
        """Of a reply that ended at a limit: whether that was ours, and not anybody else's."""
        theirs = self._limit.own or self._limit.known
        if not self._is_capped or (theirs is not None and self.room >= theirs):
            return False
        return self._counts is None or self._counts.output >= _NEARLY * self.room

    def why_raised(self) -> str:
        return (
            f"Its output limit was {self.room:,}, since a reply had been cut off at "
            f"{self._cut_at:,}. If the model allows less, give it max_tokens."
        )


def _unlimited_output(budget: TokenBudget, limit: OutputLimit, cut_at: int) -> int:
    """The output to reserve where the user has set no limit."""
    # Under a rate, the whole of a model's limit would leave room for few requests at a time.
    if limit.known and budget.is_capped and (limit.is_fixed or not budget.rate):
        return limit.known
    higher = 1 << cut_at.bit_length()
    if cut_at < _LARGEST_COMMON_LIMIT:
        higher = min(higher, _LARGEST_COMMON_LIMIT)
    wanted = max(_DEFAULT_OUTPUT + limit.thinking_likely, higher)
    return min(wanted, limit.known or wanted)


def variant_of(settings: Mapping[str, object]) -> dict[str, str]:
    """The settings that change a price, under the names that genai-prices has for them."""
    return {
        name: value
        for key, value in settings.items()
        for name in ("service_tier", "speed")
        if key.endswith(name) and isinstance(value, str)
    }


def prompt_bound(pieces: Iterable[object], *, tools: bool, files: int = 0) -> int:
    """The most tokens that a prompt can come to, without the provider's tokenizer.

    A token stands for at least one byte, so the bytes of the text bound it. The rest is room for
    what a chat template puts around that.
    """
    return _PER_REQUEST + _FOR_TOOLS * tools + PER_FILE * files + sum(map(piece_bound, pieces))


def piece_bound(piece: object) -> int:
    """What one message, instruction or tool adds to `prompt_bound`."""
    return len(to_json(piece, bytes_mode="base64", fallback=str)) + _PER_PIECE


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


@lru_cache(maxsize=1024)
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
    budget = after.token_budget if after else token_budget()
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
