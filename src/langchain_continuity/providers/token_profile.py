"""Per-model token counting for media and for reasoning that is sent back to the model."""

from typing import NamedTuple

from langchain_core.messages import AnyMessage
from xxhash import xxh3_64_intdigest

from langchain_continuity.messages.content import (
    get_media_blocks,
    get_reasoning_blocks,
    parse_content,
)
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY, ParsedMessage
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.providers.anthropic import is_leading_reasoning_required
from langchain_continuity.providers.base import Provider
from langchain_continuity.providers.media import MediaRates, count_media_tokens
from langchain_continuity.text.tokens import TokenCounter

# The keys of `additional_kwargs` under which adapters store reasoning outside the content.
_REASONING_TEXT_KEY = "reasoning_content"  # Ollama and DeepSeek
_REASONING_KEYS = (
    _REASONING_TEXT_KEY,
    "reasoning",  # OpenAI's Responses API
    "__gemini_function_call_thought_signatures__",
)
_NON_CONTENT_KEYS = frozenset({*_REASONING_KEYS, CONTINUITY_KEY, "refusal", "tool_calls"})


class ModelTokenProfile(NamedTuple):
    """The settings that determine how one model's requests are rendered and counted."""

    counter: TokenCounter
    media_rates: MediaRates = MediaRates()
    has_inline_system_support: bool = False
    """Whether the model accepts system messages after the first turn."""
    counts_prior_reasoning: bool = True
    """Whether the reasoning of earlier turns counts as input tokens."""
    provider: Provider = Provider()
    is_clearing_results: bool = False
    """Whether the provider clears old tool results, with any text that was merged into them."""

    def measure_media(self, message: AnyMessage, parsed: ParsedMessage) -> ParsedMessage:
        """Return `parsed` with the measured tokens of the media in `message`, not the estimate."""
        if not parsed.media_tokens:
            return parsed
        estimated_tokens = parse_content(get_media_blocks(message.content)).media_tokens
        measured_tokens = count_media_tokens(message.content, self.media_rates)
        media_tokens = parsed.media_tokens - estimated_tokens + measured_tokens
        return replace_media_tokens(parsed, media_tokens)

    def count_reasoning_tokens(
        self, response: AnyMessage, parsed: ParsedMessage
    ) -> tuple[int, int]:
        """Count the reasoning that is sent back with `response`, whose parsed form is `parsed`.

        A summary, a signature or an encrypted item is billed as the full reasoning it represents.

        Returns:
            The billed reasoning tokens, and the number of them that `parsed` already counts.
        """
        additional_kwargs = response.additional_kwargs
        has_external_reasoning = any(map(additional_kwargs.get, _REASONING_KEYS))
        if not (parsed.has_reasoning or has_external_reasoning or _has_thought_signature(response)):
            return 0, 0
        block_tokens = self.counter(parse_content(get_reasoning_blocks(response)).hidden_content)
        external_tokens = self.counter(str(additional_kwargs.get(_REASONING_TEXT_KEY) or ""))
        usage = getattr(response, "usage_metadata", None) or {}
        output_details = usage.get("output_token_details") or {}
        # OpenAI prefixes the key with the service tier.
        reported_tokens = sum(
            tokens or 0 for key, tokens in output_details.items() if key.endswith("reasoning")
        )
        if not reported_tokens:
            reported_tokens = usage.get("output_tokens", 0) - self.counter(parsed.visible_text)
        return max(reported_tokens, block_tokens, external_tokens), block_tokens


def find_leading_reasoning_index(transcript: Transcript, cutoff_index: int) -> int | None:
    """Return the index of the response whose reasoning must precede `cutoff_index`, or None.

    If the cutoff splits a tool loop, some models require that loop's reasoning block at the start
    of the retained part.
    """
    parsed = transcript.parsed_messages[cutoff_index]
    if parsed.has_reasoning or (parsed.provider_blocks and parsed.provider_blocks.compaction):
        return None
    if not is_leading_reasoning_required(transcript.messages[cutoff_index]):
        return None
    for message_index in reversed(range(cutoff_index)):
        message = transcript.parsed_messages[message_index]
        if message.role not in ("assistant", "tool"):
            break
        if message.has_reasoning:
            return message_index
    return None


def replace_media_tokens(parsed: ParsedMessage, media_tokens: int) -> ParsedMessage:
    """Return `parsed` with `media_tokens` and a new digest, since counts are cached by digest."""
    if media_tokens == parsed.media_tokens:
        return parsed
    digest = xxh3_64_intdigest(parsed.digest.to_bytes(8), media_tokens)
    return parsed._replace(media_tokens=media_tokens, digest=digest)


def has_unknown_fields(message: AnyMessage) -> bool:
    """Return whether `additional_kwargs` has a value that the adapter may send as content."""
    return any(
        value and key not in _NON_CONTENT_KEYS and not key.startswith(("_", "lc_"))
        for key, value in message.additional_kwargs.items()
    )


def _has_thought_signature(response: AnyMessage) -> bool:
    """Return whether `response` has a signature, which Gemini puts on the text after reasoning."""
    return isinstance(response.content, list) and any(
        isinstance(block, dict) and "signature" in (block.get("extras") or ())
        for block in response.content
    )
