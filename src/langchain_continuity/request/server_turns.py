"""Finds the messages that a provider's server-side features bind together, and repairs them."""

from collections.abc import Set
from typing import Any

from langchain_core.messages import AnyMessage

from langchain_continuity.messages.content import unwrap_block
from langchain_continuity.messages.provider_blocks import (
    get_program_id,
    get_server_call_id,
    get_server_result_id,
    is_claude_call_id,
)
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.providers.responses import is_model_response, is_paused_response

_USER_ROLES = ("user", "task")


def find_provider_block_indexes(transcript: Transcript, start: int) -> list[int]:
    """Return the indexes, from `start` on, of the messages that have `provider_blocks`."""
    messages = transcript.parsed_messages[start:]
    return [index for index, parsed in enumerate(messages, start) if parsed.provider_blocks]


def find_linked_indexes(transcript: Transcript, start: int) -> dict[int, int]:
    """Map the index of each message that refers to an earlier block to the first such block's.

    Only the messages from `start` on are considered.
    """
    index_by_block_id: dict[str, int] = {}
    linked_indexes = {}
    for index in find_provider_block_indexes(transcript, start):
        blocks = transcript.parsed_messages[index].provider_blocks
        assert blocks is not None
        if known_ids := blocks.referenced_ids & index_by_block_id.keys():
            linked_indexes[index] = min(index_by_block_id[block_id] for block_id in known_ids)
        index_by_block_id |= dict.fromkeys(blocks.defined_ids, index)
    return linked_indexes


def find_provider_call_index(transcript: Transcript, index: int) -> int:
    """Return the index of the block that the tool message at `index` answers, or -1.

    A call such as OpenAI's `computer_call` is a provider-specific block, not one of `tool_calls`.
    """
    tool_call_id = vars(transcript.messages[index]).get("tool_call_id")
    call_index = transcript.find_last_index("assistant", before=index)
    blocks = transcript.parsed_messages[call_index].provider_blocks if call_index >= 0 else None
    return call_index if blocks and tool_call_id in blocks.defined_ids else -1


def is_continuation(transcript: Transcript, index: int) -> bool:
    """Return whether the turn before `index` is unfinished, so that nothing may be inserted there.

    It is unfinished while a server tool call has no result, after a pause, and after a prefill.
    `index` may be `len(transcript)`, the position of the next response.
    """
    if index == 0:
        return False
    previous = transcript.parsed_messages[index - 1]
    role = transcript.parsed_messages[index].role if index < len(transcript) else "assistant"
    if previous.provider_state.pending_call_ids:
        return role not in _USER_ROLES
    if previous.role != "assistant" or role != "assistant":
        return False
    if previous.tool_calls or previous.is_blank:
        return False
    if index < len(transcript) and (
        transcript.get_ref_number(index) > transcript.get_ref_number(index - 1) + 1
    ):
        return False  # The message between them was removed.
    if is_paused_response(transcript.messages[index - 1]):
        return True
    is_response = index == len(transcript) or is_model_response(transcript.messages[index])
    return is_response and not is_model_response(transcript.messages[index - 1])


def find_unfinished_start(transcript: Transcript) -> int:
    """Return the index at which the unfinished last turn starts, or else `len(transcript)`."""
    index = len(transcript)
    while is_continuation(transcript, index):
        index -= 1
    return index


def find_broken_call_ids(transcript: Transcript, block_indexes: list[int]) -> frozenset[str]:
    """Return the server tool calls that lack their result or their call, which a provider rejects.

    A user message abandons a pending call, and an application may have removed a message.

    Args:
        transcript: The thread's messages.
        block_indexes: The indexes of the rendered messages that have `provider_blocks`.
    """
    call_ids: set[str] = set()
    result_ids: set[str] = set()
    program_ids: set[str] = set()
    for index in block_indexes:
        parsed = transcript.parsed_messages[index]
        if parsed.provider_blocks and parsed.role == "assistant":
            call_ids |= parsed.provider_blocks.server_call_ids
            result_ids |= parsed.provider_blocks.server_result_ids
            program_ids.update(
                filter(is_claude_call_id, parsed.provider_blocks.program_ids.values())
            )
    if not (call_ids or result_ids or program_ids):
        return frozenset()
    pending_ids = transcript.parsed_messages[-1].provider_state.pending_call_ids
    return frozenset(((call_ids ^ result_ids) - pending_ids) | (program_ids - call_ids))


def remove_broken_calls(message: AnyMessage, broken_call_ids: Set[str]) -> AnyMessage:
    """Return `message` without the blocks of `broken_call_ids`, or itself if it has none.

    A tool call that such code made becomes a direct call, since it did run.
    """
    content: list[Any] = []
    for item in message.content:
        block = unwrap_block(item) if isinstance(item, dict) else {}
        if (get_server_call_id(block) or get_server_result_id(block)) in broken_call_ids:
            continue
        content.append(_remove_caller(block) if get_program_id(block) in broken_call_ids else item)
    if isinstance(message.content, str) or content == message.content:
        return message
    return message.model_copy(update={"content": content or ""})


def _remove_caller(block: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _remove_caller(value) if key == "extras" else value
        for key, value in block.items()
        if key != "caller"
    }
