"""Renders single messages of the transcript: applies overrides and repairs invalid content."""

from collections.abc import Collection
from itertools import count

from langchain_core.messages import AnyMessage, HumanMessage, ToolMessage

from langchain_continuity.messages.content import (
    get_reasoning_blocks,
    is_media_block,
    is_provider_block,
    normalize_blocks,
    remove_blocks,
    replace_text,
)
from langchain_continuity.messages.parsed_message import ParsedMessage, parse_message
from langchain_continuity.messages.provider_blocks import is_compaction_block
from langchain_continuity.messages.transcript_cache import pop_matching_call
from langchain_continuity.providers.token_profile import find_leading_reasoning_index
from langchain_continuity.request.reasoning import strip_prefix_dependent_reasoning
from langchain_continuity.request.reasons import ChangeReason
from langchain_continuity.request.records import Replacement
from langchain_continuity.request.render_inputs import RenderInputs
from langchain_continuity.request.request_message import RequestMessage, has_fixed_content
from langchain_continuity.request.server_turns import remove_broken_calls
from langchain_continuity.text import markup

_SECTION_BY_ROLE = frozendict(system="system", packet="pinned", tool="results")


def render_message(inputs: RenderInputs, index: int) -> RequestMessage:
    """Return the message at `index` of the transcript as it is to be sent."""
    transcript = inputs.transcript
    message = transcript.messages[index]
    parsed = transcript.parsed_messages[index]
    if parsed.role == "assistant":
        return render_assistant_message(inputs, index)

    if parsed.tool_call and not getattr(message, "tool_call_id", ""):
        message = message.model_copy(update={"tool_call_id": parsed.tool_call["id"]})
    is_request = index == transcript.last_user_index
    section = "request" if is_request else _SECTION_BY_ROLE.get(parsed.role, "history")

    change_reason = ""
    if replacement := _find_replacement(inputs, index):
        message = replace_text(message, replacement.text, keep_media=replacement.keep_media)
        parsed = parse_message(message)
        change_reason = replacement.reason
    if parsed.media_tokens and index in inputs.omitted_media:
        message = _replace_media(message, inputs.omitted_media[index], transcript.get_ref(index))
        parsed = parse_message(message)
        change_reason = change_reason or ChangeReason.MEDIA_OMITTED
    if change_reason and transcript.parsed_messages[index].is_program_result:
        parsed = parsed._replace(is_program_result=not _is_program_broken(inputs, index))
    if parsed.media_tokens:
        parsed = inputs.token_profile.measure_media(message, parsed)
    return RequestMessage(message, parsed, section, index, change_reason)


def render_tool_results(inputs: RenderInputs, tool_call_index: int) -> list[RequestMessage]:
    """Return a result for each call in the message at `tool_call_index`.

    A call that has no result in the transcript gets a placeholder with an error status.
    """
    transcript = inputs.transcript
    tool_calls = transcript.parsed_messages[tool_call_index].tool_calls
    result_indexes = list(transcript.iter_result_indexes(tool_call_index))
    results = [render_message(inputs, index) for index in result_indexes]
    if len(results) == len(tool_calls):
        return results

    unanswered_calls = list(tool_calls)
    for index in result_indexes:
        pop_matching_call(unanswered_calls, transcript.messages[index])
    for tool_call in unanswered_calls:
        placeholder = ToolMessage(
            markup.MISSING_RESULT_PLACEHOLDER,
            tool_call_id=tool_call["id"],
            name=tool_call["name"],
            status="error",
        )
        results.append(RequestMessage(placeholder, parse_message(placeholder), "results"))
    return results


def render_system_as_user(inputs: RenderInputs, index: int, section: str) -> RequestMessage:
    """Return the system message at `index` as a user message inside the reserved tag."""
    transcript = inputs.transcript
    instruction = markup.escape_reserved_tag(transcript.parsed_messages[index].text)
    text = markup.wrap_in_reserved_tag("System instruction:", instruction)
    # A block such as a tool change is invalid in a user message.
    message = remove_blocks(transcript.messages[index], is_provider_block)
    message = HumanMessage(replace_text(message, text).content)
    return RequestMessage(
        message, parse_message(message), section, index, ChangeReason.SYSTEM_SENT_AS_USER
    )


def _find_replacement(inputs: RenderInputs, index: int) -> Replacement | None:
    """Return the text to send for the message at `index`, or None to send its own."""
    transcript = inputs.transcript
    parsed = transcript.parsed_messages[index]
    if parsed.is_program_result and _is_program_broken(inputs, index):
        # Sent as the result of a direct call, it would reach the model for the first time.
        notice = markup.format_omission_notice(transcript.get_ref(index))
        return Replacement(markup.wrap_in_reserved_tag(notice), ChangeReason.BROKEN_CALL_REMOVED)
    override = _find_override(inputs, index) if index in inputs.overrides else None
    replacement = override or _find_repair(parsed)
    if replacement and has_fixed_content(transcript.messages[index], parsed):
        return _replace_surrogates(parsed)
    return replacement


def _is_program_broken(inputs: RenderInputs, index: int) -> bool:
    """Return whether the code that receives the result at `index` is not sent."""
    parsed = inputs.transcript.parsed_messages[index]
    tool_call_id = parsed.tool_call["id"] if parsed.tool_call else None
    return parsed.provider_state.program_ids.get(str(tool_call_id)) in inputs.broken_call_ids


def _replace_media(message: AnyMessage, ordinals: Collection[int], ref: str) -> AnyMessage:
    """Return `message` with an omission notice in place of its media blocks at `ordinals`."""
    notice = markup.wrap_in_reserved_tag(markup.format_omission_notice(ref, "(an image or file)"))
    media_ordinals = count()
    content = [
        {"type": "text", "text": notice}
        if is_media_block(block) and next(media_ordinals) in ordinals
        else block
        for block in message.content
    ]
    return message.model_copy(update={"content": content})


def _find_override(inputs: RenderInputs, index: int) -> Replacement | None:
    """Return the newest override's replacement for the message at `index`, unless it is pinned."""
    if index in inputs.pinned_indexes:
        return None
    for override in inputs.overrides[index]:
        if replacement := override.get_replacement(inputs.transcript, index):
            return replacement
    return None


def _find_repair(parsed: ParsedMessage) -> Replacement | None:
    """Return a replacement for text that a provider rejects or that imitates the library."""
    if parsed.is_blank:
        return Replacement(markup.EMPTY_PLACEHOLDER, ChangeReason.EMPTY_CONTENT, keep_media=True)
    if parsed.has_reserved_tag:
        escaped_text = markup.escape_reserved_tag(parsed.text)
        return Replacement(escaped_text, ChangeReason.RESERVED_TAG_ESCAPED, keep_media=True)
    return _replace_surrogates(parsed)


def _replace_surrogates(parsed: ParsedMessage) -> Replacement | None:
    if parsed.has_replaced_surrogates:
        return Replacement(parsed.text, ChangeReason.SURROGATES_REPLACED, keep_media=True)
    return None


def render_assistant_message(inputs: RenderInputs, index: int) -> RequestMessage:
    """Return the assistant message at `index`, with its reasoning and media counted."""
    transcript = inputs.transcript
    token_profile = inputs.token_profile
    parsed = transcript.parsed_messages[index]
    message = _normalize_tool_calls(transcript.messages[index], parsed)
    is_first_retained = index == inputs.compacted_indexes.stop

    # Most messages are plain text, which has neither reasoning nor media.
    if isinstance(message.content, str) and not message.additional_kwargs and not is_first_retained:
        return RequestMessage(message, parsed, "history", index)

    change_reason = ""
    if parsed.provider_blocks:
        message, change_reason = _remove_invalid_blocks(inputs, index, message)
        parsed = parse_message(message) if change_reason else parsed
    source_index = find_leading_reasoning_index(transcript, index) if is_first_retained else None
    if source_index is None:
        reasoning_tokens, visible_tokens = token_profile.count_reasoning_tokens(message, parsed)
    else:
        # The cutoff splits a tool loop, and the model requires the reasoning that started it.
        source = transcript.messages[source_index]
        reasoning_tokens, visible_tokens = token_profile.count_reasoning_tokens(
            source, transcript.parsed_messages[source_index]
        )
        content = [*get_reasoning_blocks(source), *normalize_blocks(message.content or [])]
        message = message.model_copy(update={"content": content})
        parsed = parse_message(message)
        change_reason = ChangeReason.REASONING_PREPENDED

    is_billed = token_profile.counts_prior_reasoning or index > transcript.last_user_index
    billed_tokens = reasoning_tokens if is_billed else 0
    rendered = RequestMessage(
        message,
        token_profile.measure_media(message, parsed),
        "history",
        index,
        change_reason,
        reasoning_tokens=reasoning_tokens,
        reasoning_adjustment=billed_tokens - visible_tokens,
    )
    if index < inputs.reasoning_start_index:
        return strip_prefix_dependent_reasoning(rendered)
    return rendered


def _remove_invalid_blocks(
    inputs: RenderInputs, index: int, message: AnyMessage
) -> tuple[AnyMessage, str]:
    """Return `message` without the blocks that must not be sent, and the reason if it had any."""
    change_reason = ""
    if index in inputs.unusable_compaction_indexes:
        message = remove_blocks(message, is_compaction_block)
        change_reason = ChangeReason.COMPACTION_REMOVED
    if inputs.broken_call_ids:
        repaired = remove_broken_calls(message, inputs.broken_call_ids)
        if repaired is not message:
            return repaired, ChangeReason.BROKEN_CALL_REMOVED
    return message, change_reason


def _normalize_tool_calls(message: AnyMessage, parsed: ParsedMessage) -> AnyMessage:
    """Return `message` with the calls of `parsed`, which are all valid and have ids.

    Adapters disagree on whether a malformed call is sent, but its result always is.
    """
    tool_calls = parsed.tool_calls
    has_changed_calls = tool_calls and tool_calls != getattr(message, "tool_calls", None)
    if not (has_changed_calls or getattr(message, "invalid_tool_calls", None)):
        return message
    return message.model_copy(update={"tool_calls": list(tool_calls), "invalid_tool_calls": []})
