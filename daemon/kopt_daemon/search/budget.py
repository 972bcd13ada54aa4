"""What is left of a run's time, tokens and cost."""

import math
import time

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.run import Usage
from kopt_daemon.core.settings import Settings

_CACHE_READ, _CACHE_WRITE = 0.1, 1.25
"""What OpenAI and Anthropic charge for their current models, as shares of the input price."""


class RemainingBudget:
    """Time counts from the latest start or resume; tokens and cost count over the whole run."""

    def __init__(self, settings: Settings) -> None:
        self._budget, self.llm = settings.budget, settings.llm
        self._deadline = time.monotonic() + (math.inf if self._budget.seconds is None else self._budget.seconds)
        self._has_prices = self.llm.input_price is not None or self.llm.output_price is not None
        if self._budget.cost is not None and not self._has_prices:
            raise InputError("A cost budget needs prices. Set KOPT_INPUT_PRICE and KOPT_OUTPUT_PRICE, or limit tokens.")

    def seconds(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def exhausted(self, usage: Usage) -> str | None:
        budget = self._budget
        if not self.seconds():
            return f"the budget of {round(budget.seconds or 0, 2):g} s is spent"
        if budget.tokens is not None and usage.tokens >= budget.tokens:
            return f"the budget of {budget.tokens:,} tokens is spent"
        if budget.cost is not None and (usage.cost or 0.0) >= budget.cost:
            return f"the cost budget of {budget.cost:g} is spent"
        return None

    def output_room(self, usage: Usage) -> tuple[float, str]:
        """The output tokens that fit on top of `usage`, and the name of the budget that leaves no more."""
        budget, rooms = self._budget, [(math.inf, "")]
        if budget.tokens is not None:
            rooms.append((budget.tokens - usage.tokens, f"the budget of {budget.tokens:,} tokens"))
        if budget.cost is not None:
            left, price = budget.cost - (usage.cost or 0.0), self.llm.output_price
            room = left * 1e6 / price if price else math.copysign(math.inf, left)
            rooms.append((room, f"the cost budget of {budget.cost:g}"))
        return min(rooms)

    def priced(self, usage: Usage) -> Usage:
        """Without prices, the cost is whatever the server reported."""
        if not self._has_prices:
            return usage
        llm, price = self.llm, self.llm.input_price or 0.0
        # Other servers' discounts vary, and a guess that is too low would overshoot the budget.
        usual = price * (_CACHE_READ if llm.is_vendors_own else 1.0)
        fresh = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
        cost = (
            (fresh + usage.cache_write_tokens * _CACHE_WRITE) * price
            + usage.cached_tokens * (usual if llm.cached_price is None else llm.cached_price)
            + usage.output_tokens * (llm.output_price or 0.0)
        )
        return usage.model_copy(update={"cost": cost / 1e6})
