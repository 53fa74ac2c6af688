"""The token accounting of a `Call`."""

import math
from collections.abc import Iterable, Sequence

from langchain_continuity.request.budget import Budget, compute_working_size, resolve_budget
from langchain_continuity.request.calibration import Calibration, get_calibration
from langchain_continuity.request.call_rendering import RenderingMixin
from langchain_continuity.request.records import PACKET_SECTION
from langchain_continuity.request.request_message import RequestMessage
from langchain_continuity.text.tokens import TokenCounter

_PRICE_STEP_FRACTION = 0.97
"""The fraction of a price step that a request may use. The provider's count can be higher."""
_MIN_FRACTION_BELOW_STEP = 0.25
"""With less of a price step left for the history, staying below it would lose too much."""


class TokenAccountingMixin(RenderingMixin):
    """Measures the rendered request against the budget. `Call` defines the fields."""

    budget: Budget | None

    @property
    def effective_budget(self) -> Budget:
        """`budget`, limited to the window of the model that receives this request."""
        inputs = (self.budget, self.request.model)
        return self._memoize("budget", inputs, lambda: resolve_budget(*inputs))

    @property
    def token_limit(self) -> int:
        """The input budget in the library's tokens, calibrated to the provider's counts."""
        calibration = get_calibration(self.ledger, self.model_name)
        return calibration.compute_token_limit(self.effective_budget.input_tokens)

    @property
    def message_token_counts(self) -> list[int]:
        """The token count of each of `request_messages`.

        If the request does not fit, only the last messages are counted, until they exceed the
        limit.
        """
        return self._count_message_tokens(self.token_limit - self.prefix.tokens)

    def _count_message_tokens(self, max_tokens: int) -> list[int]:
        messages = self.request_messages
        return self._memoize(
            ("token_counts", max_tokens),
            (messages,),
            lambda: _count_from_end(messages, self.counter, max_tokens),
        )

    @property
    def remaining_tokens(self) -> int:
        """`token_limit` minus the request's tokens. If negative, only the sign is meaningful."""
        max_tokens = self.token_limit - self.prefix.tokens
        return max_tokens - sum(self._count_message_tokens(max_tokens))

    @property
    def available_tokens(self) -> int:
        """`token_limit` minus the tool schemas, system prompt, pins and last user message."""
        max_tokens = self.token_limit - self.prefix.tokens
        return max_tokens - self.count_tokens(reversed(self.rendered.required_messages), max_tokens)

    @property
    def tokens_below_price_step(self) -> int | None:
        """`available_tokens` if the budget ended at the model's price step.

        It is `None` if there is no step within the budget, or if no compaction should or could
        keep the request below it.
        """
        step_tokens = self.cost_model.prices.step_tokens
        if step_tokens is None or self.fidelity == 1:
            return None
        calibration = get_calibration(self.ledger, self.model_name)
        step_limit = calibration.compute_token_limit(int(_PRICE_STEP_FRACTION * step_tokens))
        if step_limit >= self.token_limit:
            return None
        tokens = self.available_tokens - (self.token_limit - step_limit)
        return tokens if tokens >= _MIN_FRACTION_BELOW_STEP * step_limit else None

    @property
    def compactable_tokens(self) -> int:
        """The tokens that a compaction could remove. Valid only if the request fits."""
        last_user_index = self.transcript.last_user_index
        current_injections = (
            message
            for message in self.request_messages
            if message.injection
            and message.section != PACKET_SECTION
            and message.injection.message_index == last_user_index
        )
        return self.available_tokens - self.remaining_tokens - self.count_tokens(current_injections)

    def count_tokens(self, messages: Iterable[RequestMessage], max_tokens: float = math.inf) -> int:
        """Return the token count of `messages`. Counting stops once it exceeds `max_tokens`."""
        counter = self.counter
        total_tokens = 0
        for message in messages:
            total_tokens += message.count_tokens(counter, max_tokens)
            if total_tokens > max_tokens:
                break
        return total_tokens

    def get_share_tokens(self, share_name: str) -> int:
        """Return the tokens of the working size that the `Shares` field `share_name` allows."""
        fraction = getattr(self.effective_budget.shares, share_name)
        return int(fraction * compute_working_size(self.available_tokens))

    def set_calibration(self, calibration: Calibration) -> None:
        """Store `calibration`, which may change `token_limit`."""
        self.ledger.put(calibration)


def _count_from_end(
    messages: Sequence[RequestMessage], counter: TokenCounter, max_tokens: int
) -> list[int]:
    """Return the token counts of the last `messages`, until their sum exceeds `max_tokens`."""
    token_counts = []
    total_tokens = 0
    for message in reversed(messages):
        token_count = message.count_tokens(counter, max_tokens)
        token_counts.append(token_count)
        total_tokens += token_count
        if total_tokens > max_tokens:
            break
    return token_counts[::-1]
