"""Updates the calibration from a provider's usage data and errors, and estimates cache reads."""

from copy import replace

from langchain_core.messages import AIMessage

from langchain_continuity import providers
from langchain_continuity.providers.media import has_unknown_size
from langchain_continuity.providers.responses import (
    get_cache_read_tokens,
    has_cleared_input,
    has_hosted_tool_output,
)
from langchain_continuity.request.calibration import (
    Calibration,
    RejectedRequest,
    get_calibration,
    is_plausible_usage,
)
from langchain_continuity.request.call import Call
from langchain_continuity.request.pin_eviction import count_evictable_tokens

_MIN_AVAILABLE_TOKENS = 400
"""What a request needs beyond its required content: an omission notice and the `recall` tool."""


def calibrate_from_response(call: Call, counted_tokens: int, response: AIMessage | None) -> None:
    """Update the calibration after the provider accepted a request of `counted_tokens`."""
    previous = get_calibration(call.ledger, call.model_name)
    calibration = previous
    if calibration.overflow_limit is not None:
        input_budget = call.effective_budget.input_tokens
        calibration = calibration.after_success(input_budget, _count_media_tokens(call))
    reported_tokens = _get_reported_tokens(response) if response else 0
    if response and reported_tokens and not has_cleared_input(response):
        calibration = _apply_usage(call, calibration, response, counted_tokens, reported_tokens)
    if calibration != previous:
        call.set_calibration(calibration)


def _apply_usage(
    call: Call,
    calibration: Calibration,
    response: AIMessage,
    counted_tokens: int,
    reported_tokens: int,
) -> Calibration:
    """Return `calibration` updated with the `reported_tokens` of one request."""
    messages = call.request_messages
    last_user_index = call.transcript.last_user_index
    reasoning_tokens = sum(message.reasoning_tokens for message in messages)
    prior_reasoning_tokens = sum(
        message.reasoning_tokens for message in messages if message.message_index < last_user_index
    )
    if prior_reasoning_tokens:
        # Some models discard the reasoning of earlier turns, which only the usage reveals.
        if calibration.counts_prior_reasoning:
            counted_tokens -= prior_reasoning_tokens
        threshold = calibration.predict_reported_tokens(counted_tokens) + prior_reasoning_tokens / 2
        calibration = replace(calibration, counts_prior_reasoning=reported_tokens > threshold)
        if calibration.counts_prior_reasoning:
            counted_tokens += prior_reasoning_tokens
        else:
            reasoning_tokens -= prior_reasoning_tokens

    if not _is_usage_comparable(call, response, counted_tokens, reported_tokens):
        return calibration
    # Reasoning is already counted in the provider's tokens, so it must not affect the scale.
    return calibration.with_usage_sample(
        max(counted_tokens - reasoning_tokens, 1), reported_tokens - reasoning_tokens
    )


def _is_usage_comparable(
    call: Call, response: AIMessage, counted_tokens: int, reported_tokens: int
) -> bool:
    """Return whether `reported_tokens` measures the same input as `counted_tokens`.

    Hosted tools read input that the request did not hold, and the provider reports it as usage.
    Not all of them are visible in `response`.
    """
    if has_hosted_tool_output(response):
        return False
    if is_plausible_usage(counted_tokens, reported_tokens):
        return True
    has_hosted_tools = any(isinstance(tool, dict) for tool in call.request.tools)
    return not (has_hosted_tools or _count_media_tokens(call))


def calibrate_from_overflow(call: Call, error: Exception) -> int:
    """Lower `call.token_limit` after the overflow `error`. Return the rejected token count."""
    rejected = RejectedRequest(
        tokens=call.token_limit - call.remaining_tokens,
        required_tokens=call.token_limit - call.available_tokens - count_evictable_tokens(call),
        media_tokens=_count_media_tokens(call),
        has_unmeasured_media=any(
            has_unknown_size(rendered.message.content) for rendered in call.request_messages
        ),
    )
    calibration = get_calibration(call.ledger, call.model_name)
    call.set_calibration(calibration.after_overflow(rejected, str(error)))
    return rejected.tokens


def relax_blocking_calibration(call: Call) -> None:
    """Discard calibration data that would reject a request which fits the uncalibrated budget.

    A request that is never sent yields no usage sample, so a wrong calibration would block the
    thread permanently. `overflow_limit` therefore never blocks a request. `scale` does only if two
    samples support it and a shorter user message would fit.
    """
    input_budget = call.effective_budget.input_tokens
    if call.available_tokens >= _MIN_AVAILABLE_TOKENS or call.token_limit == input_budget:
        return
    required_messages = call.rendered.required_messages
    required_tokens = call.prefix.tokens + call.count_tokens(required_messages, input_budget)
    if required_tokens > input_budget:
        return

    calibration = get_calibration(call.ledger, call.model_name).without_overflow_limit()
    scaled_limit = calibration.compute_token_limit(input_budget)
    min_tokens = required_tokens + _MIN_AVAILABLE_TOKENS
    if len(calibration.usage_samples) > 1:
        min_tokens -= call.count_tokens(
            message for message in required_messages if message.section == "request"
        )
    if scaled_limit < min(min_tokens, input_budget):
        calibration = Calibration(
            key=calibration.key, counts_prior_reasoning=calibration.counts_prior_reasoning
        )
        call.log.events.append(
            f"the provider's earlier counts leave only {scaled_limit:,} tokens; they were set aside"
        )
    call.set_calibration(calibration)


def estimate_cached_tokens(
    call: Call, repeated_tokens: int, response: AIMessage | None, *, is_prefix_broken: bool
) -> int:
    """Return how many of `repeated_tokens` the provider reads from its prompt cache.

    Args:
        call: The model call.
        repeated_tokens: The leading tokens that the request shares with the previous one.
        response: The model's response. Its usage data is used if it reports cache reads.
        is_prefix_broken: Whether any part of the previous request changed.
    """
    if response and (reported_tokens := _get_reported_tokens(response)):
        cache_read_tokens = get_cache_read_tokens(response)
        if cache_read_tokens is not None:
            counted_tokens = call.prefix.tokens + call.count_tokens(call.merged_messages)
            ratio = min(counted_tokens / reported_tokens, 1)
            return min(repeated_tokens, round(cache_read_tokens * ratio))

    prices = call.known_prices
    if not (repeated_tokens and prices):
        return repeated_tokens
    model = call.request.model
    if is_prefix_broken and providers.get_provider(model).has_breakpoint_support(model):
        repeated_tokens = min(repeated_tokens, call.prefix.tokens)
    calibration = get_calibration(call.ledger, call.model_name)
    is_cacheable = calibration.predict_reported_tokens(repeated_tokens) >= prices.minimum
    return repeated_tokens if is_cacheable and prices.read < 1 else 0


def _get_reported_tokens(response: AIMessage) -> int:
    return response.usage_metadata["input_tokens"] if response.usage_metadata else 0


def _count_media_tokens(call: Call) -> int:
    return sum(message.parsed.media_tokens for message in call.request_messages)
