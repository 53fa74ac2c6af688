"""Maps the library's token counts to a provider's, and tracks the limit after an overflow."""

from functools import lru_cache
from typing import Annotated, NamedTuple, Self

from pydantic import Field

from langchain_continuity.providers.responses import parse_overflow_token_counts
from langchain_continuity.state.record_store import Record, RecordStore

type UsageSample = tuple[int, int]
"""The input tokens of one request: as counted by the library, and as reported by the provider."""

_MAX_SAMPLES = 3
_MAX_SCALE = 4
_MAX_PLAUSIBLE_SCALE = 2
# A short request is mostly the provider's fixed framing, which says little about its tokenizer.
_SHORT_REQUEST_TOKENS = 1_000
_MAX_SHORT_REQUEST_SCALE = 1.5
# The next request has a different mix of text, so a scale above 1 gets a margin.
_MAX_SCALE_MARGIN = 0.02
# A gateway may add a prompt of its own.
_MAX_OFFSET_TOKENS = 1_000

# The overflow limit, as a fraction of the rejected request and of a window stated in the error.
_REJECTED_SIZE_FRACTION = 0.7
_STATED_WINDOW_FRACTION = 0.9
_PACKET_RESERVE_TOKENS = 1_000
_DEFAULT_GROWTH_RATE = 0.08
_STATED_WINDOW_GROWTH_RATE = 0.005


class RejectedRequest(NamedTuple):
    """A request that the provider rejected as too large, in the library's tokens."""

    tokens: int
    required_tokens: int
    media_tokens: int
    has_unmeasured_media: bool


class Calibration(Record):
    """What is known about one model's token counting. `key` is the model's name."""

    family = "calibration"

    scale: float = 1.0
    offset: int = 0
    usage_samples: Annotated[tuple[UsageSample, ...], Field(alias="figures")] = ()
    """The latest samples, from which `scale` and `offset` are fitted."""
    counts_prior_reasoning: Annotated[bool, Field(alias="rereads")] = True
    """Whether the provider counts the reasoning of earlier turns. Some discard it."""
    overflow_limit: Annotated[int | None, Field(alias="ceiling")] = None
    """An additional token limit, set after the provider rejected a request as too large."""
    growth_rate: Annotated[float, Field(alias="rise")] = _DEFAULT_GROWTH_RATE
    """The fraction by which `overflow_limit` grows with each accepted request."""
    rejected_media_tokens: Annotated[int, Field(alias="media")] = 0
    """The tokens counted for the rejected request's media, which may have been too few."""

    def compute_token_limit(self, input_budget: int) -> int:
        """Return `input_budget` in the library's tokens, capped by `overflow_limit`."""
        limit = int((input_budget - self.offset) / self.scale)
        return limit if self.overflow_limit is None else min(limit, self.overflow_limit)

    def predict_reported_tokens(self, counted_tokens: int) -> float:
        """Return the count that the provider is expected to report for `counted_tokens`."""
        return counted_tokens * self.scale + self.offset

    def with_usage_sample(self, counted_tokens: int, reported_tokens: int) -> Self:
        """Return a copy fitted to the median of the latest samples, which ignores an outlier.

        Of two samples the lower is used. A single implausible sample does not change the fit.
        """
        comparable = [sample for sample in self.usage_samples if 2 * sample[0] >= counted_tokens]
        samples = (*comparable, (counted_tokens, reported_tokens))[-_MAX_SAMPLES:]
        if len(samples) == 1 and not is_plausible_usage(counted_tokens, reported_tokens):
            return self.model_copy(update={"usage_samples": samples})
        fits = sorted(map(_fit_sample, samples), key=lambda fit: fit[0] * counted_tokens + fit[1])
        scale, offset = fits[(len(fits) - 1) // 2]
        return self.model_copy(update={"scale": scale, "offset": offset, "usage_samples": samples})

    def after_overflow(self, rejected: RejectedRequest, error_message: str) -> Self:
        """Return a copy whose `overflow_limit` is between `rejected`'s required and total size."""
        required_tokens = rejected.required_tokens
        optional_tokens = rejected.tokens - required_tokens
        min_limit = required_tokens + min(optional_tokens / 2, _PACKET_RESERVE_TOKENS)
        limit = _REJECTED_SIZE_FRACTION * rejected.tokens
        growth_rate = _DEFAULT_GROWTH_RATE

        stated_counts = parse_overflow_token_counts(error_message)
        if stated_counts:
            may_be_undercounted = not is_plausible_usage(rejected.tokens, max(stated_counts))
        else:
            may_be_undercounted = rejected.has_unmeasured_media

        if rejected.media_tokens and may_be_undercounted:
            # No fraction of the count is safe while that media is in the request.
            limit = min_limit
        elif stated_counts:
            window_tokens = rejected.tokens * min(stated_counts) / max(stated_counts)
            limit = min(limit, _STATED_WINDOW_FRACTION * window_tokens)
            growth_rate = _STATED_WINDOW_GROWTH_RATE
            if window_tokens > required_tokens:
                min_limit = min(min_limit, (required_tokens + window_tokens) / 2)
        elif self.usage_samples:
            # The window is at least as large as the last accepted request.
            last_accepted_tokens = self.usage_samples[-1][0]
            limit = min(limit, max(last_accepted_tokens, rejected.tokens / 4))

        if self.overflow_limit is not None:  # A repeated overflow confirms the limit.
            growth_rate = min(growth_rate, self.growth_rate / 4)
        return self.model_copy(
            update={
                "overflow_limit": int(min(max(limit, min_limit), rejected.tokens - 1)),
                "growth_rate": growth_rate,
                "rejected_media_tokens": rejected.media_tokens,
            }
        )

    def after_success(self, input_budget: int, media_tokens: int) -> Self:
        """Return a copy with `overflow_limit` raised after an accepted request.

        The limit is removed when it reaches `input_budget`, or when `media_tokens` shows that
        media which may have caused the overflow has left the request.
        """
        if self.overflow_limit is None:
            return self
        limit = int(self.overflow_limit * (1 + self.growth_rate)) + 1
        if media_tokens < self.rejected_media_tokens or limit >= input_budget:
            return self.without_overflow_limit()
        return self.model_copy(update={"overflow_limit": limit})

    def without_overflow_limit(self) -> Self:
        """Return a copy with the fields that an overflow sets reset to their defaults."""
        return self.model_copy(
            update={
                "overflow_limit": None,
                "growth_rate": _DEFAULT_GROWTH_RATE,
                "rejected_media_tokens": 0,
            }
        )


def get_calibration(record_store: RecordStore, model_name: str) -> Calibration:
    """Return the stored calibration for `model_name`, or the identity calibration."""
    return record_store.get(Calibration, model_name) or _get_identity_calibration(model_name)


@lru_cache(maxsize=64)
def _get_identity_calibration(model_name: str) -> Calibration:
    return Calibration(key=model_name)


def is_plausible_usage(counted_tokens: int, reported_tokens: int) -> bool:
    """Return whether another tokenizer and message framing can explain `reported_tokens`."""
    return reported_tokens <= _MAX_PLAUSIBLE_SCALE * counted_tokens + _MAX_OFFSET_TOKENS


def _fit_sample(sample: UsageSample) -> tuple[float, int]:
    """Return the `(scale, offset)` that explains `sample`, within the allowed bounds."""
    counted_tokens, reported_tokens = sample
    max_scale = _MAX_SHORT_REQUEST_SCALE if counted_tokens < _SHORT_REQUEST_TOKENS else _MAX_SCALE
    scale = min(max(reported_tokens / counted_tokens, 1), max_scale)
    margin = min(scale - 1, _MAX_SCALE_MARGIN)
    offset = min(max(reported_tokens - int(counted_tokens * scale), 0), _MAX_OFFSET_TOKENS)
    return round(scale + margin, 3), offset
