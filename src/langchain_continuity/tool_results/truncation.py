"""Decides how many tokens each tool result gets, and stores the truncated text."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field

from langchain_continuity.excerpts.document import read_document
from langchain_continuity.excerpts.excerpt import Shrinker, truncate_result
from langchain_continuity.messages.parsed_message import TOKENS_PER_MESSAGE
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import enable_tools
from langchain_continuity.request.records import MessageOverride, Replacement
from langchain_continuity.request.trigger import MAX_RECENT_FRACTION
from langchain_continuity.state.record_store import CompactionEvent, compute_prefix_checksum
from langchain_continuity.tables.compact_json import minify_json
from langchain_continuity.text.markup import RECALL, wrap_in_code_fence, wrap_in_reserved_tag
from langchain_continuity.text.serialization import dump_compact_json
from langchain_continuity.text.token_budget import compute_fair_cap

# Multiples of the token count up to which a result is sent verbatim.
_TRUNCATED_RESULT_FACTOR = 0.7
_TRUNCATED_BATCH_FACTOR = 1.5
_STRUCTURED_BATCH_FACTOR = 2.0

_MIN_USEFUL_TOKENS = 120
_MAX_TOKENS_PER_CHAR = 4
_MAX_MINIFIABLE_CHARS_PER_TOKEN = 40
_QUERY_CHARS = 300
_LARGE_INPUT_CHARS = 20_000


class TruncationReason(StrEnum):
    """The reasons that code distinguishes. The values are stored, and shown in reports."""

    LOSSLESS_JSON = "JSON rewritten with every value"


class TruncationRecord(MessageOverride):
    """The truncated text of one message. `key` is that message's index."""

    family = "trim"

    message_index: Annotated[int, Field(alias="at")]
    text: str
    reason: Annotated[TruncationReason | str, Field(alias="why", union_mode="left_to_right")]
    """A `TruncationReason`, or a description of the excerpt that only the report uses."""
    keep_media: Annotated[bool, Field(alias="media")] = True
    semantic_matches: Annotated[list[int], Field(alias="near")] = Field(default_factory=list)
    """The indexes of its rows or passages that are semantically similar to the user's message."""

    @property
    def message_indexes(self) -> range:
        return range(self.message_index, self.message_index + 1)

    @property
    def omits_content(self) -> bool:
        return self.reason is not TruncationReason.LOSSLESS_JSON

    def get_replacement(self, transcript: Transcript, message_index: int) -> Replacement:
        return Replacement(self.text, self.reason, self.keep_media)

    def after_compaction(self, compaction: CompactionEvent) -> Self | None:
        is_in_tail = self.message_index >= compaction.cutoff_index
        is_retained_user_message = self.message_index == compaction.compacted_user_index
        return self if is_in_tail or is_retained_user_message else None


def has_large_input(call: Call) -> bool:
    """Return whether the messages that have not been sent yet are slow to count and parse."""
    message_count = len(call.transcript)
    start = min(call.sent_count, message_count)
    return call.transcript.count_chars(start, message_count) > _LARGE_INPUT_CHARS


def allocate_result_tokens(
    call: Call, tool_limits: Mapping[str, int], exempt_tools: Collection[str], masked_count: int
) -> dict[int, int]:
    """Return, by message index, the maximum tokens of each new result that must be truncated.

    Args:
        call: The model call.
        tool_limits: The application's maximum tokens per result, by tool name.
        exempt_tools: The names of the tools whose results are never truncated.
        masked_count: The number of leading messages whose results are masked.
    """
    transcript = call.transcript
    available_tokens = call.available_tokens
    verbatim_tokens = call.effective_budget.max_verbatim_result_tokens
    start = max(call.sent_count - 1, call.cutoff_index, masked_count)
    allocations: dict[int, int] = {}
    total_tokens = 0
    for tool_call_index in reversed(range(start, len(transcript))):
        if total_tokens > available_tokens:
            break  # A long history arrived at once, and the rest of it is about to be masked.
        if not transcript.parsed_messages[tool_call_index].tool_calls:
            continue
        result_indexes = list(transcript.iter_result_indexes(tool_call_index))
        if not result_indexes:
            continue
        char_count = transcript.count_chars(tool_call_index, result_indexes[-1] + 1)
        if not tool_limits and _MAX_TOKENS_PER_CHAR * char_count < verbatim_tokens:
            continue  # The batch is too short to need counting.

        token_counts = {}
        for index in result_indexes:
            result = transcript.parsed_messages[index]
            is_exempt = result.tool_name in exempt_tools or result.tool_name == RECALL
            if result.is_program_result:
                continue
            if not is_exempt and index not in call.rendered.pinned_indexes:
                max_tokens = max(available_tokens, tool_limits.get(result.tool_name, 0))
                token_counts[index] = call.counter(result.text, max_tokens)

        for index, tokens in _allocate_batch(call, token_counts, tool_limits).items():
            total_tokens += tokens
            if tokens < token_counts[index] and not call.ledger.get(TruncationRecord, str(index)):
                allocations[index] = tokens
    return allocations


def _allocate_batch(
    call: Call, token_counts: Mapping[int, int], tool_limits: Mapping[str, int]
) -> dict[int, int]:
    """Return the tokens for each result of one assistant message, given their `token_counts`."""
    results = call.transcript.parsed_messages
    budget = call.effective_budget
    available_tokens = call.available_tokens
    verbatim_tokens = budget.max_verbatim_result_tokens
    retention_factor = min(call.cost_model.retention_factor, 1)
    text_limit = max(int(budget.max_verbatim_text_tokens * retention_factor), verbatim_tokens)
    # Any value in structured data may be the required one, so a small excess is not truncated.
    structured_batch_limit = min(_STRUCTURED_BATCH_FACTOR * verbatim_tokens, available_tokens / 3)
    structured_limit = structured_batch_limit / max(len(token_counts), 1)

    allocations = dict(token_counts)
    large_indexes = []
    oversized_indexes = []
    for index, token_count in token_counts.items():
        result = results[index]
        if result.tool_name in tool_limits:
            allocations[index] = min(token_count, tool_limits[result.tool_name])
        elif token_count > verbatim_tokens:
            large_indexes.append(index)
            # A delimited table of moderate size is treated as text.
            is_text = token_count <= text_limit and not _starts_with_markup(result.text)
            limit = text_limit if is_text or not _is_structured(result.text) else structured_limit
            if token_count > limit:
                oversized_indexes.append(index)

    for index in oversized_indexes:
        batch_size = len(oversized_indexes)
        tokens = min(
            _TRUNCATED_RESULT_FACTOR * verbatim_tokens,
            _TRUNCATED_BATCH_FACTOR * verbatim_tokens / batch_size,
        )
        tokens = max(tokens, min(_MIN_USEFUL_TOKENS, verbatim_tokens))
        if not _is_structured(results[index].text):
            tokens = max(tokens, _TRUNCATED_RESULT_FACTOR * text_limit / batch_size)
        allocations[index] = int(tokens)

    for index in large_indexes:
        if minified_text := _minify_losslessly(call, index, int(structured_limit)):
            allocations[index] = call.counter(minified_text)

    max_batch_tokens = int(max(verbatim_tokens, MAX_RECENT_FRACTION * available_tokens))
    cap = compute_fair_cap(allocations.values(), max_batch_tokens)
    return {index: min(cap, tokens) for index, tokens in allocations.items()}


def _starts_with_markup(text: str) -> bool:
    return text.lstrip().startswith(("{", "[", "<"))


def _is_structured(text: str) -> bool:
    return not read_document(text).is_plain_text


def build_excerpt_queries(transcript: Transcript, message_index: int) -> list[str]:
    """Return the queries that select an excerpt of a message, the most relevant first."""
    parsed = transcript.parsed_messages[message_index]
    if not parsed.tool_call:
        # An oversized user message usually has its question at the start or the end.
        return [parsed.text[:_QUERY_CHARS], parsed.text[-_QUERY_CHARS:]]
    queries = []
    user_index = transcript.find_last_index("user", "task", before=message_index)
    if user_index >= 0:
        queries.append(transcript.parsed_messages[user_index].text)
    queries.append(dump_compact_json(list(parsed.tool_call["args"].values())))
    queries.append(transcript.parsed_messages[parsed.tool_call_index].text)
    return queries


def truncate_messages(
    call: Call,
    max_tokens_by_index: Mapping[int, int],
    shrinkers: Mapping[str, Shrinker],
    *,
    semantic_matches: Mapping[int, list[int]] | None = None,
    keep_media: bool = True,
) -> None:
    """Store a `TruncationRecord` for each message in `max_tokens_by_index`.

    Args:
        call: The model call.
        max_tokens_by_index: The maximum tokens of each message, by message index.
        shrinkers: The application's truncation functions, by tool name.
        semantic_matches: By message index, the rows or passages to prefer. A message that was
            truncated before reuses its stored matches.
        keep_media: Whether the messages keep their images and files.
    """
    transcript = call.transcript
    for index, max_tokens in max_tokens_by_index.items():
        parsed = transcript.parsed_messages[index]
        if previous_record := call.ledger.get(TruncationRecord, str(index)):
            matches = previous_record.semantic_matches
        else:
            matches = (semantic_matches or {}).get(index, [])

        reason: str = TruncationReason.LOSSLESS_JSON
        has_shrinker = parsed.tool_name in shrinkers
        text = None if has_shrinker else _minify_losslessly(call, index, max_tokens)
        if text is None:
            text, reason = truncate_result(
                parsed.text,
                ref=transcript.get_ref(index),
                queries=build_excerpt_queries(transcript, index),
                max_tokens=max_tokens,
                counter=call.counter,
                custom_shrinker=shrinkers.get(parsed.tool_name),
                semantic_ranking=matches,
            )
        record = TruncationRecord(
            key=str(index),
            prefix_checksum=compute_prefix_checksum(transcript, index + 1),
            message_index=index,
            text=text,
            reason=reason,
            keep_media=keep_media,
            semantic_matches=matches,
        )
        call.ledger.put(record)
        if record.omits_content:
            enable_tools(call, RECALL)
        if index < call.sent_count and not call.log.prefix_break_cause:
            call.log.prefix_break_cause = "a result shrunk to fit"


def _minify_losslessly(call: Call, message_index: int, max_tokens: int) -> str | None:
    """Return the message's JSON without repeated field names, or `None` if over `max_tokens`."""
    text = call.transcript.parsed_messages[message_index].text
    if len(text) > _MAX_MINIFIABLE_CHARS_PER_TOKEN * max_tokens:
        return None
    minified_json = minify_json(text)
    if not minified_json:
        return None
    heading = f"{call.transcript.get_ref(message_index)}, the same JSON in short:"
    minified_text = wrap_in_reserved_tag(heading, wrap_in_code_fence(minified_json))
    return minified_text if call.counter(minified_text, max_tokens) <= max_tokens else None


def truncate_results_to_fit(call: Call, shrinkers: Mapping[str, Shrinker]) -> None:
    """Truncate the request's largest unpinned results to the tokens that the rest of it leaves."""
    enable_tools(call, RECALL)
    pinned_indexes = call.rendered.pinned_indexes
    results = {}
    other_messages = []
    for message in call.request_messages:
        index = message.message_index
        is_protected = index in pinned_indexes or message.parsed.is_program_result
        if message.section == "results" and index >= 0 and not is_protected:
            results[index] = message.parsed
        else:
            other_messages.append(message)

    token_limit = call.token_limit
    free_tokens = token_limit - call.prefix.tokens - call.count_tokens(other_messages, token_limit)
    media_tokens = sum(result.media_tokens for result in results.values())
    keep_media = media_tokens + _MIN_USEFUL_TOKENS * len(results) <= free_tokens
    if keep_media:
        free_tokens -= media_tokens
    free_tokens -= TOKENS_PER_MESSAGE * len(results)

    counter = call.counter
    token_counts = {index: counter(result.text, token_limit) for index, result in results.items()}
    cap = compute_fair_cap(token_counts.values(), free_tokens)
    max_tokens_by_index = {
        index: cap
        for index, result in results.items()
        if token_counts[index] > cap or (result.media_tokens and not keep_media)
    }
    truncate_messages(call, max_tokens_by_index, shrinkers, keep_media=keep_media)
