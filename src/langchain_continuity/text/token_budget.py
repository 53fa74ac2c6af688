"""Tracks the remaining tokens while text is selected for a request."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from langchain_continuity.text.tokens import TokenCounter

_MAX_REJECTIONS = 8
_MAX_CHARS_PER_TOKEN = 8


class TokenBudget:
    """A number of tokens that decreases as texts are accepted.

    Args:
        tokens: The initial value of `total_tokens` and `remaining_tokens`.
        counter: Counts the tokens of a text.
    """

    def __init__(self, tokens: int, counter: TokenCounter) -> None:
        self.total_tokens = tokens
        self.remaining_tokens = tokens
        self.counter = counter

    def try_consume(self, text: str, overhead_tokens: int = 1) -> bool:
        """Subtract the tokens of `text` plus `overhead_tokens` if they fit. Return whether so."""
        cost = self.counter(text, self.remaining_tokens) + overhead_tokens
        if cost > self.remaining_tokens:
            return False
        self.remaining_tokens -= cost
        return True

    @contextmanager
    def allocate_child(self, max_tokens: float) -> Iterator[TokenBudget]:
        """Yield a child budget of `min(max_tokens, remaining_tokens)`.

        On exit, subtract what the child consumed.
        """
        child = TokenBudget(max(int(min(max_tokens, self.remaining_tokens)), 0), self.counter)
        yield child
        self.remaining_tokens -= child.total_tokens - child.remaining_tokens

    def select_fitting[T](
        self, candidates: Iterable[tuple[T, str]], fraction: float = 1.0, overhead_tokens: int = 1
    ) -> Iterator[tuple[T, str]]:
        """Consume and yield the candidates that fit, in order. Stop after several that do not.

        Args:
            candidates: Pairs of an item and the text whose tokens it costs.
            fraction: Stop once this fraction of `total_tokens` has been consumed.
            overhead_tokens: The tokens that each candidate costs in addition to its text.
        """
        reserved_tokens = max(self.remaining_tokens - fraction * self.total_tokens, 0)
        rejection_count = 0
        for item, text in candidates:
            if self.remaining_tokens <= reserved_tokens or rejection_count >= _MAX_REJECTIONS:
                return
            if self.try_consume(text, overhead_tokens):
                yield item, text
            else:
                rejection_count += 1


def truncate_to_tokens(text: str, max_tokens: int, counter: TokenCounter) -> str:
    """Return a prefix of `text` with at most `max_tokens` tokens, approximately the longest."""
    max_tokens = max(max_tokens, 0)
    prefix = text[: max_tokens * _MAX_CHARS_PER_TOKEN]
    while prefix and (token_count := counter(prefix)) > max_tokens:
        estimated_length = len(prefix) * max_tokens // token_count
        prefix = prefix[: min(estimated_length, len(prefix) - 1)]
    return prefix


def compute_fair_cap(sizes: Iterable[int], total: int) -> int:
    """Return the highest cap at which the capped `sizes` sum to at most `total`."""
    ascending_sizes = sorted(sizes)
    for index, size in enumerate(ascending_sizes):
        cap = total // (len(ascending_sizes) - index)
        if size > cap:
            return max(cap, 0)
        total -= size
    return ascending_sizes[-1] if ascending_sizes else 0
