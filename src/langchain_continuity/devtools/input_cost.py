"""Computes the input cost of requests under a provider's prefix cache, in uncached input tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple, Self

from langchain_core.messages import AnyMessage

from langchain_continuity.devtools.required_values import RequiredValue, SearchableText
from langchain_continuity.messages.parsed_message import TOKENS_PER_MESSAGE, parse_message
from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.request.prefix import Tool, serialize_tool_schema
from langchain_continuity.text.tokens import TokenCounter

OUTPUT_PRICE = 5
"""The price of one output token, in uncached input tokens."""

_RECALL_CALL_TOKENS = 40
_RECALL_RESULT_TOKENS = 600
_MESSAGES_PER_CHUNK = 100


def compute_request_cost(prices: CachePrices, tokens: int, repeated_tokens: int) -> float:
    """Return the cost of a request of `tokens` whose first `repeated_tokens` were sent before."""
    if tokens < prices.minimum:
        return tokens
    cached_tokens = repeated_tokens if repeated_tokens >= prices.minimum else 0
    return prices.read * cached_tokens + prices.write * (tokens - cached_tokens)


def compute_recall_cost(prices: CachePrices, tokens: int) -> float:
    """Return the cost of one `recall` call and its result, after a request of `tokens`."""
    input_cost = compute_request_cost(prices, tokens + _RECALL_RESULT_TOKENS, tokens)
    return OUTPUT_PRICE * _RECALL_CALL_TOKENS + input_cost


def count_tool_tokens(tools: Sequence[Tool], counter: TokenCounter) -> int:
    """Return the tokens of the schemas of `tools`, plus the fixed overhead of a request."""
    return sum(counter(serialize_tool_schema(tool)) for tool in tools) + TOKENS_PER_MESSAGE


class ContextMiss(NamedTuple):
    """A call whose request lacked a value that its recorded response used: a "short call"."""

    thread: str
    call_number: int
    """Counted from 1 within the thread, including refused calls."""
    missing_values: list[RequiredValue]


class CallMeasurement(NamedTuple):
    """The costs, the missing values and the size of one call that was sent."""

    cost: float
    unmanaged_cost: float
    missing_values: list[RequiredValue]
    tokens: int
    unmanaged_tokens: int


@dataclass
class ReplayTotals:
    """Totals over the calls that were sent. The first six fields are keys of the JSON output."""

    calls: int = 0
    tokens: int = 0
    cost: float = 0
    """Includes `recall` calls and summaries."""
    peak: int = 0
    """The tokens of the largest request."""
    over_budget: int = 0
    """The number of calls whose request exceeded the budget."""
    refused: int = 0
    """The number of calls whose required content did not fit. No other field includes them."""
    unmanaged_tokens: int = 0
    unmanaged_cost: float = 0
    """The cost of the same calls with no middleware."""
    context_misses: list[ContextMiss] = field(default_factory=list)

    def __iadd__(self, other: ReplayTotals) -> Self:
        self.calls += other.calls
        self.tokens += other.tokens
        self.cost += other.cost
        self.peak = max(self.peak, other.peak)
        self.over_budget += other.over_budget
        self.refused += other.refused
        self.unmanaged_tokens += other.unmanaged_tokens
        self.unmanaged_cost += other.unmanaged_cost
        self.context_misses += other.context_misses
        return self

    def add_call(self, tokens: int, cost: float, budget: int) -> None:
        """Add one call with a request of `tokens`."""
        self.calls += 1
        self.tokens += tokens
        self.cost += cost
        self.peak = max(self.peak, tokens)
        if tokens > budget:
            self.over_budget += 1

    @property
    def relative_cost(self) -> float:
        """`cost` divided by `unmanaged_cost`, or 0 if there are no calls."""
        return self.cost / self.unmanaged_cost if self.calls else 0.0

    @property
    def context_miss_rate(self) -> float:
        """The fraction of `calls` that are context misses."""
        return len(self.context_misses) / max(self.calls, 1)

    def to_json(self) -> dict[str, Any]:
        """Return the totals as the commands print them with `--json`."""
        miss_counts_by_kind: Counter[str] = Counter()
        for miss in self.context_misses:
            miss_counts_by_kind.update({value.kind for value in miss.missing_values})
        return {
            "calls": self.calls,
            "tokens": self.tokens,
            "cost": round(self.cost),
            "peak": self.peak,
            "over_budget": self.over_budget,
            "refused": self.refused,
            "bill": round(self.relative_cost, 4),
            "short": len(self.context_misses),
            "short_share": round(self.context_miss_rate, 4),
            "short_by_kind": dict(sorted(miss_counts_by_kind.items())),
        }


class _SentMessage(NamedTuple):
    message: AnyMessage
    text: SearchableText
    digest: int
    tokens: int


class _Prefix(NamedTuple):
    digest: int
    tokens: int


class PrefixCacheSimulator:
    """An ideal prompt cache: it never expires, and serves any previously sent message prefix.

    It retains the last request and processes only the messages that differ from it, so that a
    replay is not quadratic in the number of calls.
    """

    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._last_messages: list[AnyMessage] = []
        self._sent_messages: list[_SentMessage] = []
        self._chunks: list[SearchableText] = []
        """The text of each complete chunk of messages, since a request may have thousands."""
        self._prefixes: list[_Prefix] = []
        """Element `n` covers the tools and the first `n` messages of the last request."""
        self._cached_digests: set[int] = set()

    def send_request(self, tools: Sequence[Tool], messages: list[AnyMessage]) -> tuple[int, int]:
        """Return the tokens of the request, and of its longest previously sent prefix."""
        tools_digest = hash(tuple(map(serialize_tool_schema, tools)))
        if not self._prefixes or self._prefixes[0].digest != tools_digest:
            self._prefixes = [_Prefix(tools_digest, count_tool_tokens(tools, self._counter))]
            self._last_messages = []
        unchanged_count = _count_identical_prefix(messages, self._last_messages)
        reusable = {id(sent.message): sent for sent in self._sent_messages[unchanged_count:]}
        del self._prefixes[unchanged_count + 1 :]
        del self._sent_messages[unchanged_count:]
        del self._chunks[unchanged_count // _MESSAGES_PER_CHUNK :]
        self._last_messages = messages

        digest, tokens = self._prefixes[-1]
        repeated_tokens = tokens if digest in self._cached_digests else 0
        self._cached_digests.add(digest)
        for message in messages[unchanged_count:]:
            sent = reusable.get(id(message)) or self._measure_message(message)
            self._sent_messages.append(sent)
            digest = hash((digest, sent.digest))
            tokens += sent.tokens
            if digest in self._cached_digests:
                repeated_tokens = tokens
            self._cached_digests.add(digest)
            self._prefixes.append(_Prefix(digest, tokens))
        return tokens, repeated_tokens

    def find_missing_values(self, required_values: Sequence[RequiredValue]) -> list[RequiredValue]:
        """Return the `required_values` that the last request does not contain."""
        start = _MESSAGES_PER_CHUNK * len(self._chunks)
        while start + _MESSAGES_PER_CHUNK <= len(self._sent_messages):
            end = start + _MESSAGES_PER_CHUNK
            self._chunks.append(SearchableText(*self._last_messages[start:end]))
            start = end
        texts = [*self._chunks, *(sent.text for sent in self._sent_messages[start:])]
        # A required value is most often in a recent message.
        texts.reverse()
        return [
            value for value in required_values if not any(text.has_value(value) for text in texts)
        ]

    def _measure_message(self, message: AnyMessage) -> _SentMessage:
        parsed = parse_message(message)
        tokens = parsed.count_tokens(self._counter)
        return _SentMessage(message, SearchableText(message), parsed.digest, tokens)


def _count_identical_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of leading elements that are the same object in both sequences."""
    mismatch_indexes = compress(count(), map(is_not, first, second, strict=False))
    return next(mismatch_indexes, min(len(first), len(second)))
