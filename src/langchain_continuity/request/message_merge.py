"""Merges the library's generated user messages into the adjacent messages.

Many open models accept only alternating turns, and some reject a user message that follows a
tool result.
"""

import re
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import Any

from langchain_core.messages import AnyMessage

from langchain_continuity.messages.configuration_updates import (
    CONFIGURATION_UPDATE,
    merge_configuration_updates,
)
from langchain_continuity.messages.content import get_block_type, normalize_blocks, unwrap_block
from langchain_continuity.messages.parsed_message import parse_message
from langchain_continuity.providers.token_profile import replace_media_tokens
from langchain_continuity.request.reasons import ChangeReason
from langchain_continuity.request.request_message import RequestMessage
from langchain_continuity.text.markup import CLOSE_TAG, OPEN_TAG

_SEPARATOR = "\n\n"
_TAGGED_BLOCK = re.compile(f"{OPEN_TAG}.*?{CLOSE_TAG}", re.DOTALL | re.IGNORECASE)
_REMOVED_BLOCK = OPEN_TAG + CLOSE_TAG


def merge_adjacent_messages(
    messages: list[RequestMessage], *, can_extend_results: bool
) -> list[RequestMessage]:
    """Return `messages` with each run of generated user messages merged into one neighbor.

    The target is the user message after the run, else the message before it. If neither accepts
    text, the run becomes a single message. A tool result is a target only if `can_extend_results`.
    """
    merged: list[RequestMessage] = []
    next_index = 0
    for start, message in enumerate(messages):
        if start < next_index or not _is_generated_user_message(message):
            continue
        merged += messages[next_index:start]
        run = list(takewhile(_is_generated_user_message, islice(messages, start, None)))
        next_index = start + len(run)
        following = messages[next_index] if next_index < len(messages) else None
        if following and following.parsed.role in ("user", "task", "aside"):
            merged.append(_merge_into(following, before=run))
            next_index += 1
        elif merged and _can_append_text(merged[-1], can_extend_results):
            merged[-1] = _merge_into(merged[-1], after=run)
        else:
            merged.append(_merge_into(run[-1], before=run[:-1]))
    return merged + messages[next_index:]


def remove_merged_injections(original: RequestMessage, edited: AnyMessage) -> AnyMessage:
    """Return `edited` without the texts that were merged into `original`.

    Another middleware produced `edited` from `original` and may have changed those texts too, so
    they are identified by their ordinal among the tagged blocks.
    """
    if not original.merged_injections:
        return edited
    merged_texts = {injected.parsed.text for injected in original.merged_injections}
    original_blocks = _TAGGED_BLOCK.findall(original.parsed.text)
    merged_flags = iter([block in merged_texts for block in original_blocks])

    def replace_if_merged(match: re.Match[str]) -> str:
        return _REMOVED_BLOCK if next(merged_flags, False) else match[0]

    def remove_from_text(text: str) -> str:
        text = _TAGGED_BLOCK.sub(replace_if_merged, text)
        text = text.replace(_REMOVED_BLOCK + _SEPARATOR, "")
        text = text.replace(_SEPARATOR + _REMOVED_BLOCK, "")
        return text.replace(_REMOVED_BLOCK, "")

    if isinstance(edited.content, str):
        return edited.model_copy(update={"content": remove_from_text(edited.content)})
    blocks = []
    for block in normalize_blocks(edited.content):
        if "text" not in block:
            blocks.append(block)
        elif text := remove_from_text(block["text"]):
            blocks.append(block | {"text": text})
    return edited.model_copy(update={"content": blocks})


def _is_generated_user_message(message: RequestMessage) -> bool:
    return message.parsed.role == "user" and (
        message.message_index < 0 or message.change_reason is ChangeReason.SYSTEM_SENT_AS_USER
    )


def _can_append_text(target: RequestMessage, can_extend_results: bool) -> bool:
    if target.parsed.role == "tool":
        return can_extend_results and target.is_extensible_result
    return target.parsed.role not in ("assistant", "system")


def _join_blocks(blocks: list[Any]) -> list[Any]:
    """Return `blocks` with at most one configuration update. OpenAI rejects adjacent ones."""
    updates = [block for block in blocks if get_block_type(block) == CONFIGURATION_UPDATE]
    if len(updates) < 2:
        return blocks
    other_blocks = [block for block in blocks if block not in updates]
    return [merge_configuration_updates(map(unwrap_block, updates)), *other_blocks]


def _merge_into(
    target: RequestMessage,
    before: Sequence[RequestMessage] = (),
    after: Sequence[RequestMessage] = (),
) -> RequestMessage:
    """Return `target` with the content of `before` prepended and that of `after` appended."""
    if not (before or after):
        return target
    contents = [rendered.message.content for rendered in (*before, target, *after)]
    texts = [content for content in contents if isinstance(content, str)]
    merged_content: str | list[Any]
    if len(texts) == len(contents):
        merged_content = _SEPARATOR.join(texts)
    else:
        merged_content = _join_blocks([*normalize_blocks(content) for content in contents])
    message = target.message.model_copy(update={"content": merged_content})
    return target._replace(
        message=message,
        parsed=replace_media_tokens(parse_message(message), target.parsed.media_tokens),
        merged_injections=(*target.merged_injections, *before, *after),
        unmerged=target.unmerged or target,
    )
