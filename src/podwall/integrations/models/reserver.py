"""Works out what each request of one run of an agent must reserve."""

from collections.abc import Callable
from typing import NamedTuple

from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from podwall.integrations import metering
from podwall.integrations.models import bounds
from podwall.ledger.sql import Tx
from podwall.work.budgets import TokenBudget
from podwall.work.calls.breakers import BreakerCall
from podwall.work.prices import ModelName


class Terms(NamedTuple):
    """All that a request's reservation depends on, but its messages. Most requests share them."""

    model: Model
    name: ModelName
    asked: tuple[ModelSettings, ModelRequestParameters]
    settings: ModelSettings  # these two are as the model has prepared them
    parameters: ModelRequestParameters
    limit: metering.OutputLimit


class Guards(NamedTuple):
    """What must let a request through."""

    meter: metering.Meter
    breaker_call: BreakerCall | None


class Reserver:
    def __init__(self, by_endpoint: bool, cuts: Callable[[], tuple[int, int]]) -> None:
        """`cuts` gives a `Meter` its `cut_at` and `highest_cut`."""
        self._by_endpoint, self._cuts = by_endpoint, cuts
        self._prompt = bounds.PromptBound()
        self._terms: Terms | None = None  # of the latest request
        self._early: tuple[Terms, Guards] | None = None  # until its request has used it

    def terms_of(
        self,
        budget: TokenBudget | None,
        model: Model,
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> Terms:
        terms, asked = self._terms, ((settings or ModelSettings()).copy(), parameters)
        # A hook may have edited them in place, which `==` misses. So no cap may rest on this.
        may_reuse = budget and budget.attempt.early and not budget.is_capped
        is_its_model = terms and terms.model is model and terms.name.name == model.model_name
        if terms and may_reuse and is_its_model and terms.asked == asked:
            return terms
        in_effect, prepared = model.prepare_request(settings, parameters)
        in_effect = in_effect or {}
        variant = metering.variant_of(in_effect)
        name = ModelName(model.model_name, model.system, model.base_url, variant)
        limit = bounds.output_limit(model, in_effect, prepared)
        self._terms = Terms(model, name, asked, in_effect, prepared, limit)
        return self._terms

    def early(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> Callable[[Tx, TokenBudget], None] | None:
        """A write that reserves for a request as its step starts, which saves a commit.

        It guesses that the request goes to the last one's model, and that no wrapper changes it.
        `guards` tests that. After a guess that went unused, it makes no other.
        """
        terms = self._terms
        if self._early or not terms or terms.asked != (settings or {}, parameters):
            return None
        prompt = self._prompt.roughly(messages, terms.parameters)

        def reserve(tx: Tx, budget: TokenBudget) -> None:
            guards = self._new_guards(budget, terms, prompt)
            guards.meter.reservation.ask_early(tx)
            self._early = terms, guards

        return reserve

    def guards(self, budget: TokenBudget, terms: Terms, messages: list[ModelMessage]) -> Guards:
        """Those that were made early, if they fit the request as it has reached its model."""
        granted, (guessed, early) = budget.attempt.early, self._early or (None, None)
        if not (granted and guessed and early and granted.reservation is early.meter.reservation):
            return self._new_guards(budget, terms, self._prompt.of(messages, terms.parameters))
        if guessed is not terms:
            prompt = self._prompt.of(messages, terms.parameters)
            if (guessed.name, guessed.limit, granted.reservation.prompt) != (
                terms.name,
                terms.limit,
                prompt,
            ):
                return self._new_guards(budget, terms, prompt)
        self._early = None
        return early

    def _new_guards(self, budget: TokenBudget, terms: Terms, prompt: int) -> Guards:
        name = terms.name
        meter = metering.Meter(budget, name, prompt, terms.limit, *self._cuts())
        breaker = metering.breaker_of(name.name, name.url) if self._by_endpoint else None
        return Guards(meter, metering.call_of(breaker, after=meter.reservation))
