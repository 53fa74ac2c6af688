"""Parses Codex rollouts: one line for each Responses API item, event or setting."""

import re
from collections import Counter
from typing import Any

from langchain_continuity.devtools.logs.fragments import RunFragment
from langchain_continuity.devtools.logs.messages import parse_content_blocks
from langchain_continuity.devtools.logs.request_logs import parse_run
from langchain_continuity.devtools.logs.validation import (
    LocatedValue,
    ReadError,
    get_fields,
    get_first_string,
    require_object,
)

# These lines hold no message. `compacted` holds a replacement for messages that the run retains.
_METADATA_LINE_TYPES = {
    "session_meta",
    "turn_context",
    "event_msg",
    "compacted",
    "world_state",
    "token_usage_record",
}
_INJECTED_CONTEXT = re.compile(r"<(\w+)>.*</\1>|# AGENTS\.md instructions.*", re.DOTALL)
"""Matches the text that Codex itself sends in the user's role, which starts no turn."""


def is_rollout_line(value: Any) -> bool:
    """Return whether `value` is the header or an item of a rollout."""
    fields = get_fields(value)
    return "payload" in fields and fields.get("type") in ("session_meta", "response_item")


def parse_rollout(lines: list[LocatedValue], default_name: str) -> list[RunFragment]:
    """Return the conversation in a rollout, without the turns that the user rolled back.

    Args:
        lines: The lines of the rollout.
        default_name: The name of the run if the rollout has no `session_meta` line.

    Raises:
        ReadError: A line is invalid.
    """
    session: dict[str, Any] = {}
    items: list[LocatedValue] = []
    turn_starts: list[int] = []
    skipped_lines: Counter[str] = Counter()
    for location, value in lines:
        line = require_object(value, location, "a rollout's line")
        line_type = get_first_string(line, "type")
        if not line_type:
            raise ReadError(f"{location}: a rollout's line needs a type")
        if line_type == "response_item":
            item = require_object(line.get("payload"), location, "an item as payload")
            if _is_user_prompt(item, location):
                turn_starts.append(len(items))
            if item.get("type") == "agent_message":
                item = {"role": "user", "content": item.get("content", "")}
            items.append((location, item))
        elif line_type == "session_meta" and not session:
            # A fork repeats its parent's header after its own.
            session = require_object(line.get("payload"), location, "a session as payload")
        elif line_type not in _METADATA_LINE_TYPES:
            skipped_lines[line_type] += 1
        elif turn_starts and (turn_count := _get_rollback_count(line)):
            del items[turn_starts[-turn_count:][0] :]
            del turn_starts[-turn_count:]

    thread_id = get_first_string(session, "id") or default_name
    parent_id = _get_parent_id(session)
    instructions = {
        "role": "system",
        "content": get_first_string(get_fields(session.get("base_instructions")), "text"),
    }
    run = parse_run([("line 1", instructions), *items], thread_id)
    run = run._replace(
        name=f"{parent_id}/{thread_id}" if parent_id else thread_id,
        subagent=bool(parent_id),
        skipped_items=skipped_lines + Counter(run.skipped_items),
    )
    return [RunFragment(run, thread_id, start_time=get_first_string(session, "timestamp"))]


def _is_user_prompt(item: dict[str, Any], location: str) -> bool:
    if item.get("role") != "user":
        return False
    blocks = parse_content_blocks(item.get("content", ""), location)
    texts = (get_first_string(block, "text").strip() for block in blocks)
    return not all(map(_INJECTED_CONTEXT.fullmatch, texts))


def _get_rollback_count(line: dict[str, Any]) -> int:
    """Return the number of turns that `line` removes from the conversation."""
    event = get_fields(line.get("payload"))
    turn_count = event.get("num_turns")
    if event.get("type") == "thread_rolled_back" and isinstance(turn_count, int):
        return max(turn_count, 0)
    return 0


def _get_parent_id(session: dict[str, Any]) -> str:
    """Return the ID of the thread that spawned a subagent's session, or `""`."""
    subagent = get_fields(get_fields(session.get("source")).get("subagent"))
    spawn = get_fields(subagent.get("thread_spawn"))
    return get_first_string(session | spawn, "parent_thread_id")
