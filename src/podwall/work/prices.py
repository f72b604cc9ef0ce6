"""What models cost: the Runtime's own prices, or else those that come with `genai-prices`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from podwall.base.errors import DefinitionError
from podwall.core import money
from podwall.core.budget import Quote
from podwall.define.policies import Dollars, dollars

GivenPrices = Mapping[str, tuple[Dollars, Dollars]]

_MILLION = 10**6


@dataclass(frozen=True)
class ModelName:
    name: str
    provider: str | None = None
    url: str | None = None
    variant: Mapping[str, str] = field(default_factory=dict)  # asked for, such as a service tier


@dataclass(frozen=True)
class Counts:
    """What a reply says that it used. `details` are parts of it, as genai-prices names them."""

    input: int
    output: int
    details: Mapping[str, float] = field(default_factory=dict)
    variant: Mapping[str, str] = field(default_factory=dict)  # as it was served
    model: str | None = None  # as the reply names it
    billed: Decimal | None = None  # dollars, where a gateway states them


class _GivenPrice(NamedTuple):
    input: int  # picodollars a token
    output: int

    def rates(self, prompt: int) -> tuple[int, int, int]:
        return self.input, self.output, 0

    def of(self, counts: Counts) -> int:
        return self.input * counts.input + self.output * counts.output


class _ListedPrice(NamedTuple):
    provider: Any
    model: Any
    day: datetime
    variant: Mapping[str, str]

    def rates(self, prompt: int) -> tuple[int, int, int]:
        """The dearest input token, the dearest output token, and the fee for a request.

        Which tokens a provider will write to its cache, and at what surcharge, is not known yet.
        """
        most = {"input": Decimal(0), "output": Decimal(0), "requests": Decimal(0)}
        for variant in (None, self.variant):
            for unit, price in vars(self.model.get_prices(self.day, variant)).items():
                if price is None or not (unit.endswith("_mtok") or unit == "requests_kcount"):
                    continue
                tiers = [tier.price for tier in getattr(price, "tiers", ()) if prompt > tier.start]
                kind = unit.partition("_")[0].replace("cache", "input")
                most[kind] = max(most[kind], getattr(price, "base", price), *tiers)
        fee = money.amount(Fraction(most["requests"]) / 1000)
        return _per_token(most["input"]), _per_token(most["output"]), fee

    def of(self, counts: Counts) -> int:
        if counts.billed is not None:
            return money.amount(counts.billed)
        totals = {"input_tokens": counts.input, "output_tokens": counts.output}
        try:
            bill = self.model.calc_price(
                SimpleNamespace(**{**counts.details, **totals}),
                self.provider,
                genai_request_timestamp=self.day,
                price_context={**self.variant, **counts.variant},
            )
        except ValueError:  # the details do not add up, so none of them earns a discount
            each_in, each_out, fee = self.rates(counts.input)
            return each_in * counts.input + each_out * counts.output + fee
        return money.amount(bill.total_price)


Price = _GivenPrice | _ListedPrice


def quote(price: Price, prompt: int | None, most: int) -> Quote:
    """Without a bound on the `prompt`, any of the `most` tokens may be input or output."""
    each_in, each_out, fee = price.rates(most if prompt is None else prompt)
    if prompt is None:
        return Quote(0, fee, max(each_in, each_out))
    # A prompt that is shorter than its bound leaves no more room for output.
    return Quote(prompt, each_in * prompt + fee, each_out)


class Prices:
    def __init__(self, given: GivenPrices | None = None) -> None:
        if not isinstance(given, Mapping | None):
            raise DefinitionError(f"prices= takes {{'MODEL': (input, output)}}, not {given!r:.60}.")
        self._given = {name: _given_price(name, pair) for name, pair in (given or {}).items()}

    def named(self, text: str) -> ModelName:
        """Read "provider:model" or a bare name, which may have a colon too, as "llama3:8b" has."""
        provider, _, name = text.partition(":")
        if name and (name in self._given or _is_provider(provider)):
            return ModelName(name, provider)
        return ModelName(text)

    def of(self, model: ModelName, at: float) -> Price | None:
        for key in (f"{model.provider}:{model.name}", model.name):
            if key in self._given:
                return self._given[key]
        found = _find(model.name, model.provider, model.url, _listed().timestamp)
        return found and _ListedPrice(*found, datetime.fromtimestamp(at, UTC), model.variant)


@lru_cache(maxsize=1024)
def _find(
    name: str, client: str | None, address: str | None, _edition: datetime
) -> tuple[Any, Any] | None:
    """A model's seller and its entry. genai-prices searches anew each time that it finds none.

    `_edition` changes if the program installs newer prices.
    """
    # The address says more than the client does: many providers speak OpenAI's protocol.
    places = [(None, address)] if address else []
    for provider, url in [*places, (client, None)]:
        with suppress(LookupError):
            seller, listed = _listed().find_provider_model(name, None, provider, url)
            return seller, listed
    return None


def _listed() -> Any:
    """The data in the package. It is slow to load, and is never updated over the network by us."""
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


def _is_provider(name: str) -> bool:
    with suppress(LookupError):
        return bool(_listed().find_provider(None, name, None))
    return False


def _given_price(name: object, pair: object) -> _GivenPrice:
    if not (isinstance(name, str) and isinstance(pair, tuple | list) and len(pair) == 2):
        raise DefinitionError(
            "prices= takes a model's name and (input, output), in dollars per million tokens, "
            f"not {name!r:.60}: {pair!r:.60}."
        )
    option = f"The price of {name!r:.60}"
    return _GivenPrice(*(_per_token(dollars(each, option, zero=True)) for each in pair))


def _per_token(per_million: Decimal | str) -> int:
    return money.amount(Fraction(per_million) / _MILLION)
