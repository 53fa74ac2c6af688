"""Renders the messages of a request as a pure function of the transcript and the records.

A request holds, in order:

1. The preamble: the system and handoff messages that start the transcript.
2. The pins, and whatever is retained from before the cutoff.
3. The tail: each message from the cutoff on, preceded by its injections.

The result is valid for every provider: a tool call is followed by its results, no message is
empty, and the first and the last turn are the user's unless the last one is to be continued.

A provider ignores everything before a compaction block of its own. If the tail has one, the request
starts there, and what would precede the block follows it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from langchain_core.messages import SystemMessage

from langchain_continuity.messages.content import is_provider_block, remove_blocks, unwrap_block
from langchain_continuity.messages.parsed_message import parse_message
from langchain_continuity.messages.provider_blocks import is_compaction_block
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.providers.token_profile import has_unknown_fields
from langchain_continuity.request.message_renderer import (
    render_assistant_message,
    render_message,
    render_system_as_user,
    render_tool_results,
)
from langchain_continuity.request.message_sequence import MessageSequence
from langchain_continuity.request.pins import (
    build_pinned_lines,
    format_eviction_notice,
    render_pinned_block,
)
from langchain_continuity.request.provider_compaction import get_added_tool_name
from langchain_continuity.request.reasons import ChangeReason
from langchain_continuity.request.records import PACKET_SECTION, CutoffRecord
from langchain_continuity.request.render_inputs import RenderInputs
from langchain_continuity.request.request_message import (
    REQUIRED_SECTIONS,
    RequestMessage,
    create_user_message,
)
from langchain_continuity.request.server_turns import (
    find_linked_indexes,
    find_provider_call_index,
    is_continuation,
)
from langchain_continuity.text import markup

_CALL_REFERENCE_KEYS = frozenset({"approval_request_id", "call_id", "tool_use_id"})


class RenderedRequest(NamedTuple):
    """The output of `render_request`."""

    messages: list[RequestMessage]
    required_messages: list[RequestMessage]
    """Those of `messages` that no compaction may remove."""
    pinned_indexes: frozenset[int]
    has_reasoning: bool
    has_media: bool
    has_removed_calls: bool
    """Whether a server tool call was removed, so that `recall` is needed to read it."""
    tail_index: int
    """The index of the first message after the cutoff, or after the provider's if that is later."""


def render_request(inputs: RenderInputs) -> RenderedRequest:
    """Return the messages to send for `inputs`."""
    provider = inputs.token_profile.provider
    sequence = MessageSequence(places_system_before_user=provider.places_system_before_user)
    _add_preamble(sequence, inputs)
    _add_carried_settings(sequence, inputs)
    _add_pins(sequence, inputs)
    if inputs.cutoff:
        _add_compacted_history(sequence, inputs, inputs.cutoff)
    _add_tail(sequence, inputs)

    messages = sequence.messages
    return RenderedRequest(
        messages=messages,
        required_messages=[message for message in messages if message.section in REQUIRED_SECTIONS],
        pinned_indexes=inputs.pinned_indexes,
        has_reasoning=any(message.parsed.has_reasoning for message in messages),
        has_media=any(message.parsed.media_tokens for message in messages),
        has_removed_calls=bool(inputs.broken_call_ids),
        tail_index=inputs.compacted_indexes.stop,
    )


def iter_valid_cutoffs(transcript: Transcript, start: int) -> Iterator[int]:
    """Yield, last first, each index after `start` that splits no call from its result or turn."""
    linked_indexes = find_linked_indexes(transcript, start)
    earliest_call_index = len(transcript)
    for index in range(len(transcript) - 1, max(start, transcript.preamble_count), -1):
        parsed = transcript.parsed_messages[index]
        earliest_call_index = min(earliest_call_index, linked_indexes.get(index, index))
        if parsed.tool_call:
            earliest_call_index = min(earliest_call_index, parsed.tool_call_index)
        elif parsed.role == "tool" and find_provider_call_index(transcript, index) >= 0:
            continue
        elif index <= earliest_call_index and not is_continuation(transcript, index):
            yield index


def _add_preamble(sequence: MessageSequence, inputs: RenderInputs) -> None:
    transcript = inputs.transcript
    follows_handoff = False
    for index in range(transcript.preamble_count):
        if transcript.parsed_messages[index].role != "system":
            follows_handoff = True
            sequence.is_holding = inputs.provider_compaction is not None
            sequence.append_message(render_message(inputs, index))
        elif follows_handoff:
            _add_inline_system_message(sequence, inputs, index, "system")
        else:
            sequence.messages.append(render_message(inputs, index))
    sequence.is_holding = inputs.provider_compaction is not None


def _add_carried_settings(sequence: MessageSequence, inputs: RenderInputs) -> None:
    """Add the tool changes and configuration updates of the compacted messages.

    They are not text, so a packet cannot replace them.
    """
    transcript = inputs.transcript
    compacted_indexes = inputs.compacted_indexes
    if not compacted_indexes:
        return
    last_compacted = transcript.parsed_messages[compacted_indexes[-1]]
    if configuration := last_compacted.provider_state.configuration:
        sequence.append_message(create_user_message([dict(configuration)], "history"))
    if not inputs.token_profile.has_inline_system_support:
        return
    for index in transcript.find_indexes("system", stop=compacted_indexes.stop):
        if index in compacted_indexes and transcript.parsed_messages[index].provider_blocks:
            blocks = list(filter(is_provider_block, transcript.messages[index].content))
            _queue_system_blocks(sequence, inputs, blocks, "tools", message_index=index)


def _add_pins(sequence: MessageSequence, inputs: RenderInputs) -> None:
    """Add one message with the pinned texts and the pinned messages that were compacted."""
    indexes = {index for index in inputs.pinned_indexes if index in inputs.compacted_indexes}
    if inputs.cutoff:
        indexes.discard(inputs.cutoff.last_user_index)
    lines = build_pinned_lines(inputs.pins, inputs.transcript, indexes)
    evicted = (index for index in inputs.evicted_indexes if index in inputs.compacted_indexes)
    notice = format_eviction_notice(inputs.transcript, evicted)
    if lines or notice:
        sequence.append_message(create_user_message(render_pinned_block(lines, notice), "pinned"))


def _add_compacted_history(
    sequence: MessageSequence, inputs: RenderInputs, cutoff: CutoffRecord
) -> None:
    """Add what is retained from before `cutoff`. The packet is an injection."""
    transcript = inputs.transcript
    for index in range(transcript.preamble_count, cutoff.retained_prefix_count):
        is_answer = transcript.parsed_messages[index].role == "assistant"
        if is_answer and not (inputs.provider_compaction or is_continuation(transcript, index)):
            sequence.end_user_turn()  # The user message before it may have been removed.
        sequence.append_message(_render_retained_message(inputs, index))

    if cutoff.last_user_index >= 0:
        # Placed before the packet, it stays cached through every compaction of a long tool loop.
        sequence.restore_assistant_turn(transcript, cutoff.last_user_index)
        _add_injections(sequence, inputs, cutoff.last_user_index)
        sequence.add_to_user_turn(_render_retained_message(inputs, cutoff.last_user_index))

    if cutoff.text:
        sequence.append_message(create_user_message(cutoff.text, PACKET_SECTION))


def _render_retained_message(inputs: RenderInputs, index: int) -> RequestMessage:
    """Return a message before the cutoff that is still sent."""
    rendered = render_message(inputs, index)
    if inputs.provider_compaction:
        # After the provider's summary, a message in its own role would read as a new one.
        ref = inputs.transcript.get_ref(index)
        line = markup.format_with_source(ref, rendered.parsed.role, rendered.parsed.text)
        text = markup.wrap_in_reserved_tag("From before the summary:", line)
        return create_user_message(text, rendered.section)
    blocks = rendered.parsed.provider_blocks
    if blocks is None or not blocks.referenced_ids:
        return rendered
    # A block such as an approval is invalid without the compacted request that it answers.
    message = remove_blocks(rendered.message, _is_answer_block)
    message = message.model_copy(update={"content": message.content or markup.USER_PLACEHOLDER})
    return rendered._replace(
        message=message,
        parsed=inputs.token_profile.measure_media(message, parse_message(message)),
        change_reason=ChangeReason.BROKEN_CALL_REMOVED,
    )


def _is_answer_block(block: Any) -> bool:
    return is_provider_block(block) and not _CALL_REFERENCE_KEYS.isdisjoint(unwrap_block(block))


def _add_tail(sequence: MessageSequence, inputs: RenderInputs) -> None:
    """Add the messages from the cutoff on, and the injections among and after them."""
    transcript = inputs.transcript
    start = inputs.compacted_indexes.stop
    if inputs.provider_compaction and start > (inputs.cutoff.cutoff_index if inputs.cutoff else 0):
        # No compaction has yet decided which of the injections before the block to keep.
        for index in sorted(inputs.injections):
            if index < start and not (inputs.cutoff and index == inputs.cutoff.last_user_index):
                _add_injections(sequence, inputs, index)

    for index, parsed in enumerate(transcript.parsed_messages[start:], start):
        role = parsed.role
        if role not in ("assistant", "tool"):
            sequence.restore_assistant_turn(transcript, index)
        if index in inputs.injections:
            _add_injections(sequence, inputs, index)

        if role == "assistant":
            _add_assistant_turn(sequence, inputs, index)
        elif role == "system":
            _add_inline_system_message(sequence, inputs, index, "history")
        elif parsed.tool_call:
            continue  # This result was added with its call.
        elif "tool_call_id" not in vars(transcript.messages[index]):
            sequence.add_to_user_turn(render_message(inputs, index))
        elif find_provider_call_index(transcript, index) >= 0:
            sequence.messages.append(render_message(inputs, index))
        else:
            ref = transcript.get_ref(index)
            notice = markup.format_omission_notice(ref, "(a result with no call)")
            text = markup.wrap_in_reserved_tag(notice)
            sequence.append_message(create_user_message(text, "history"))
    _add_injections(sequence, inputs, len(transcript))
    if not sequence.is_holding:
        sequence.end_user_turn()


def _add_assistant_turn(sequence: MessageSequence, inputs: RenderInputs, index: int) -> None:
    """Add the assistant message at `index` and its tool results."""
    rendered = render_assistant_message(inputs, index)
    if not rendered.parsed.is_blank or has_unknown_fields(rendered.message):
        if not sequence.is_holding:
            sequence.end_user_turn()
        elif _needs_opening_turn(sequence, inputs):
            sequence.messages.append(create_user_message(markup.USER_PLACEHOLDER, "history"))
        sequence.messages.append(rendered)
        if inputs.transcript.parsed_messages[index].tool_calls:
            sequence.messages += render_tool_results(inputs, index)

    if _is_unfinished(inputs, index):
        sequence.is_holding = True
    elif sequence.is_holding:
        sequence.release_held_messages()


def _needs_opening_turn(sequence: MessageSequence, inputs: RenderInputs) -> bool:
    """Return whether the next assistant message would start the request, and must not."""
    compaction = inputs.provider_compaction
    if compaction is None or compaction.is_signed:
        return False
    first_content = inputs.transcript.messages[inputs.transcript.preamble_count].content
    if not inputs.compacted_indexes and any(map(is_compaction_block, first_content[:1])):
        return False  # The application's own history starts with the block.
    return all(message.parsed.role == "system" for message in sequence.messages)


def _is_unfinished(inputs: RenderInputs, index: int) -> bool:
    """Return whether only tool results and a response may follow the assistant message `index`."""
    transcript = inputs.transcript
    if inputs.provider_compaction and index < inputs.provider_compaction.message_index:
        return True
    parsed = transcript.parsed_messages[index]
    if pending_call_ids := parsed.provider_state.pending_call_ids:
        return not pending_call_ids <= inputs.broken_call_ids
    return not parsed.tool_calls and is_continuation(transcript, index + 1)


def _add_injections(sequence: MessageSequence, inputs: RenderInputs, index: int) -> None:
    """Add the injections that precede the message at `index`."""
    for injection in inputs.injections.get(index, ()):
        if injection.blocks:
            _queue_system_blocks(
                sequence, inputs, injection.blocks, injection.section, injection=injection
            )
            continue
        message = create_user_message(injection.text, injection.section, injection)
        if sequence.is_holding and _can_extend_last_result(sequence, inputs, index):
            sequence.messages.append(message)
        else:
            sequence.add_to_user_turn(message)


def _can_extend_last_result(sequence: MessageSequence, inputs: RenderInputs, index: int) -> bool:
    """Return whether text can reach the model, while a server call is pending, inside a result."""
    compaction = inputs.provider_compaction
    if inputs.token_profile.is_clearing_results:
        return False
    if compaction and index <= compaction.message_index:
        return False
    last = next((item for item in reversed(sequence.messages) if not item.injection), None)
    return last is not None and last.is_extensible_result


def _queue_system_blocks(
    sequence: MessageSequence, inputs: RenderInputs, blocks: list[Any], section: str, **origin: Any
) -> None:
    """Queue a system message of `blocks`, except the tool additions that the provider carries."""
    if compaction := inputs.provider_compaction:
        carried_names = compaction.added_tool_names
        blocks = [block for block in blocks if get_added_tool_name(block) not in carried_names]
    if blocks:
        message = SystemMessage(list(blocks))
        sequence.queue_system_message(
            RequestMessage(message, parse_message(message), section, **origin)
        )


def _add_inline_system_message(
    sequence: MessageSequence, inputs: RenderInputs, index: int, section: str
) -> None:
    """Add a system message that follows other messages, in a role that the model accepts."""
    parsed = inputs.transcript.parsed_messages[index]
    if parsed.is_blank:
        return
    if inputs.token_profile.has_inline_system_support:
        message = inputs.transcript.messages[index]
        sequence.queue_system_message(RequestMessage(message, parsed, section, index))
    else:
        sequence.add_to_user_turn(render_system_as_user(inputs, index, section))
