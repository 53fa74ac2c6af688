"""Parses Claude Code transcripts: one line per content block, in a tree of `parentUuid` links."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage

from langchain_continuity.devtools.logs.fragments import RunFragment
from langchain_continuity.devtools.logs.messages import parse_content_blocks, parse_messages
from langchain_continuity.devtools.logs.request_logs import build_run
from langchain_continuity.devtools.logs.validation import (
    LocatedValue,
    get_first_string,
    has_any_field,
    require_object,
)
from langchain_continuity.text.serialization import compute_digest


@dataclass
class _Conversation:
    """The main conversation of a session, or that of a subagent."""

    name: str
    is_subagent: bool
    start_time: str
    lines: list[LocatedValue] = field(default_factory=list)
    prompt_indexes: dict[str, int] = field(default_factory=dict)
    """The index in `lines` of each user prompt, by the UUID of the message before it."""

    def register_prompt(self, previous_uuid: str) -> None:
        """Record that the next line is a user prompt that follows the message `previous_uuid`.

        A second prompt after the same message means that the user rewound to that message, so the
        lines from the first prompt on are deleted.
        """
        rewind_index = self.prompt_indexes.get(previous_uuid)
        if rewind_index is not None:
            del self.lines[rewind_index:]
            while previous_uuid in self.prompt_indexes:
                self.prompt_indexes.popitem()
        self.prompt_indexes[previous_uuid] = len(self.lines)

    def to_fragment(self) -> RunFragment:
        messages = _reorder_tool_results(parse_messages(_merge_response_lines(self.lines)))
        run = build_run(messages, self.name)._replace(subagent=self.is_subagent)
        return RunFragment(run, start_time=self.start_time)


class _Node(NamedTuple):
    """The position of a line in the tree."""

    conversation: _Conversation
    message_uuid: str
    """The UUID of the line itself or of its nearest ancestor that has a message."""


def is_transcript_line(value: Any) -> bool:
    """Return whether `value` is a line of a Claude Code transcript."""
    return (
        has_any_field(value, "type")
        and not has_any_field(value, "role", "messages")
        and has_any_field(value, "uuid", "leafuuid", "sessionid")
    )


def parse_transcript(values: list[LocatedValue], default_name: str) -> list[RunFragment]:
    """Return one fragment for each conversation in a transcript.

    Lines are processed in file order and not by following a branch, because parallel tool calls
    and hooks also fork the tree.

    Args:
        values: The lines of the transcript.
        default_name: The session name for lines that have no session ID.
    """
    conversations: list[_Conversation] = []
    latest_conversations: dict[Hashable, _Conversation] = {}
    nodes_by_uuid: dict[str, _Node] = {}
    nodes_by_content_hash: dict[str, _Node] = {}
    for location, value in values:
        line = require_object(value, location, "a transcript's line")
        uuid = get_first_string(line, "uuid")
        message = _extract_message(line, location)
        if uuid in nodes_by_uuid or not (uuid or message):
            continue

        session_id = get_first_string(line, "sessionid", "session_id") or default_name
        agent_id = _get_subagent_id(line)
        name = f"{session_id}/{agent_id}" if agent_id else session_id
        parent_uuid = get_first_string(line, "parentuuid")
        conversation = latest_conversations.get((session_id, agent_id))
        previous_uuid = ""
        if parent_uuid in nodes_by_uuid:
            conversation, previous_uuid = nodes_by_uuid[parent_uuid]
        is_root = not parent_uuid and "sessionid" in line and line.get("type") == "user"
        if conversation is None or is_root or conversation.is_subagent != bool(agent_id):
            conversation = _Conversation(name, bool(agent_id), get_first_string(line, "timestamp"))
            conversations.append(conversation)
        latest_conversations[session_id, agent_id] = conversation

        node = _Node(conversation, uuid if message else previous_uuid)
        # A compaction may write earlier lines again, with new UUIDs.
        content_hash = (
            compute_digest([line["timestamp"], name, message]) if "timestamp" in line else None
        )
        is_redundant_summary = line.get("iscompactsummary") is True and bool(conversation.lines)
        if message and content_hash in nodes_by_content_hash:
            node = nodes_by_content_hash[content_hash]
        elif message and not is_redundant_summary:
            if previous_uuid and _is_user_prompt(line, message):
                conversation.register_prompt(previous_uuid)
            conversation.lines.append((location, message))
            if content_hash:
                nodes_by_content_hash[content_hash] = node
        if uuid:
            nodes_by_uuid[uuid] = node
    return [conversation.to_fragment() for conversation in conversations]


def _get_subagent_id(line: dict[str, Any]) -> str:
    """Return the ID of the subagent that wrote `line`, or `""` for the main agent."""
    if line.get("issidechain") is True:
        return get_first_string(line, "agentid") or "subagent"
    return get_first_string(line, "parent_tool_use_id")


def _extract_message(line: dict[str, Any], location: str) -> dict[str, Any] | None:
    """Return the model input or output on `line`, or `None` if it has neither."""
    line_type = line.get("type")
    if line_type == "attachment":
        attachment = require_object(line.get("attachment", {}), location, "an attachment")
        # This is what the user typed while the agent was running.
        if attachment.get("type") == "queued_command":
            content = parse_content_blocks(attachment.get("prompt", ""), location)
            return {"role": "user", "content": content}
    if line_type not in ("user", "assistant"):
        return None
    message = require_object(line.get("message"), location, "a message")
    if message.get("model") == "<synthetic>":
        # An error notice that Claude Code generated.
        return None
    content = parse_content_blocks(message.get("content"), location)
    return {"role": line_type, "id": get_first_string(message, "id"), "content": content}


def _is_user_prompt(line: dict[str, Any], message: dict[str, Any]) -> bool:
    has_tool_result = any(block.get("type") == "tool_result" for block in message["content"])
    return line["type"] == "user" and not has_tool_result and line.get("ismeta") is not True


def _merge_response_lines(lines: list[LocatedValue]) -> list[LocatedValue]:
    """Merge the blocks of assistant lines with the same message ID into the first such line."""
    blocks_by_id: dict[str, list[Any]] = {}
    merged_lines = []
    for location, message in lines:
        if message["role"] == "assistant" and message["id"]:
            if message["id"] in blocks_by_id:
                blocks = blocks_by_id[message["id"]]
                blocks += [block for block in message["content"] if block not in blocks]
                continue
            blocks_by_id[message["id"]] = message["content"]
        merged_lines.append((location, message))
    return merged_lines


def _reorder_tool_results(messages: list[AnyMessage]) -> list[AnyMessage]:
    """Move each tool result directly after the assistant message that has its tool call."""
    groups: list[list[AnyMessage]] = []
    groups_by_pending_call: dict[str | None, list[AnyMessage]] = {}
    for message in messages:
        if isinstance(message, ToolMessage) and message.tool_call_id in groups_by_pending_call:
            groups_by_pending_call.pop(message.tool_call_id).append(message)
            continue
        groups.append([message])
        if isinstance(message, AIMessage):
            groups_by_pending_call |= {call["id"]: groups[-1] for call in message.tool_calls}
    return [*group for group in groups]
