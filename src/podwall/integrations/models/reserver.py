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

    def seem_to_fit(
        self, model: Model, settings: ModelSettings | None, parameters: ModelRequestParameters
    ) -> bool:
        """A hook may have edited these in place, which `==` misses. So no cap may rest on this."""
        is_its_model = self.model is model and self.name.name == model.model_name
        return is_its_model and self.asked == (settings or {}, parameters)


class Guards(NamedTuple):
    """What must let a request through."""

    terms: Terms
    meter: metering.Meter
    breaker_call: BreakerCall | None


class Reserver:
    def __init__(self, by_endpoint: bool, cuts: Callable[[], tuple[int, int]]) -> None:
        """`cuts` gives a `Meter` its `cut_at` and `highest_cut`."""
        self._by_endpoint, self._cuts = by_endpoint, cuts
        self._prompt = bounds.PromptBound()
        self._terms: Terms | None = None  # of the latest request
        self._early: Guards | None = None  # the latest that were made as a step started

    def terms_of(
        self,
        budget: TokenBudget | None,
        model: Model,
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> Terms:
        may_reuse = budget and budget.attempt.early and not budget.is_capped
        if may_reuse and self._terms and self._terms.seem_to_fit(model, settings, parameters):
            return self._terms
        asked = (settings or ModelSettings()).copy(), parameters
        in_effect, prepared = model.prepare_request(settings, parameters)
        in_effect = in_effect or {}
        variant = metering.variant_of(in_effect)
        name = ModelName(model.model_name, model.system, model.base_url, variant)
        limit = bounds.output_limit(model, in_effect, prepared)
        self._terms = Terms(model, name, asked, in_effect, prepared, limit)
        return self._terms

    def early(
        self,
        model: Model,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> Callable[[Tx, TokenBudget], None] | None:
        """A write that reserves for a request as its step starts, which saves a commit.

        It rests on the terms of the last request, and `guards` tests that they still hold.
        """
        terms = self._terms
        if terms is None or not terms.seem_to_fit(model, settings, parameters):
            return None
        prompt = self._prompt.roughly(messages, terms.parameters)

        def reserve(tx: Tx, budget: TokenBudget) -> None:
            self._early = self._new_guards(budget, terms, prompt)
            self._early.meter.reservation.ask_early(tx)

        return reserve

    def guards(self, budget: TokenBudget, terms: Terms, messages: list[ModelMessage]) -> Guards:
        """Those that were made early, if they were granted and fit the request."""
        early, granted = self._early, budget.attempt.early
        if not (early and granted and granted.reservation is early.meter.reservation):
            return self._new_guards(budget, terms, self._prompt.of(messages, terms.parameters))
        if early.terms is terms:  # `terms_of` has reused them, which it does only without a cap
            return early
        prompt = self._prompt.of(messages, terms.parameters)
        guessed = (early.terms.name, early.terms.limit, granted.reservation.prompt)
        fits = guessed == (terms.name, terms.limit, prompt)
        return early if fits else self._new_guards(budget, terms, prompt)

    def _new_guards(self, budget: TokenBudget, terms: Terms, prompt: int) -> Guards:
        name = terms.name
        meter = metering.Meter(budget, name, prompt, terms.limit, *self._cuts())
        breaker = metering.breaker_of(name.name, name.url) if self._by_endpoint else None
        return Guards(terms, meter, metering.call_of(breaker, after=meter.reservation))
