"""A thread's tool calls with their results, and what each call names and may change."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from langchain_core.messages import ToolCall
from pydantic import Field

from langchain_continuity.messages.parsed_message import ParsedMessage
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.state.record_store import Record, RecordStore
from langchain_continuity.text.languages import get_phrases
from langchain_continuity.text.markup import BUILTIN_TOOL_NAMES
from langchain_continuity.text.terms import normalize_words

_MAX_RESOURCE_CHARS = 200
_CODE = re.compile(r"(?![0-9]{4}-[0-9]{2}-[0-9]{2})\S*[0-9@]\S*")
_FILE_PATH = re.compile(r"(?!https?:)[\w~.:\\-]*/[^\s*|&;]*|[\w/ .\\-]+\.[A-Za-z]\w{0,7}")
_COMMAND_ARGUMENTS = ("command", "cmd", "action", "operation", "tool_name", "sql")
_READ_PREFIXES = tuple(
    f"{' '.join(normalize_words(name).split())} " for name in get_phrases("read_operations")
)
_QUOTED_TEXT = re.compile(r"""'[^']*'|"[^"]*"|2>&1|2?> ?/dev/null""")
_COMMAND_SEPARATOR = re.compile(r"[;&|\n]+|\b(?:and|or)\b")
_SIDE_EFFECT = re.compile(r"[>`]|\$\(|\s-(?:delete|exec)")


class ToolRules(Record):
    """What the application has declared of its tools. It is stored for `recall` and handoffs."""

    family = "tool_rules"

    exempt: tuple[str, ...] = ()
    reads: dict[str, str] = Field(default_factory=dict)
    changes: dict[str, str] = Field(default_factory=dict)


def get_tool_rules(records: RecordStore) -> ToolRules:
    return records.get(ToolRules) or ToolRules()


class ToolInvocation(NamedTuple):
    """One tool call and its result."""

    message_index: int
    """The index of the result, or of the call if it has no result."""
    call: ToolCall
    result: ParsedMessage | None
    resource_id: str
    """The file or record that the call names, or `""`."""
    is_read: bool
    """Whether it is declared or named as a read. Any other call may have changed something."""

    @property
    def tool_name(self) -> str:
        return self.call["name"]

    @property
    def has_succeeded(self) -> bool:
        """Whether it has a result that is not an error."""
        return self.result is not None and not self.result.is_error

    @property
    def is_file_operation(self) -> bool:
        return _FILE_PATH.fullmatch(self.resource_id) is not None


def list_invocations(
    transcript: Transcript, rules: ToolRules, call_indexes: Iterable[int]
) -> list[ToolInvocation]:
    """Return the calls made by the messages at `call_indexes`, less the library's own."""
    invocations = []
    for call_index in call_indexes:
        if not transcript.parsed_messages[call_index].tool_calls:
            continue
        for index, call, result in _iter_calls(transcript, call_index):
            name = call["name"]
            if name in BUILTIN_TOOL_NAMES:
                continue
            template = rules.reads.get(name) or rules.changes.get(name)
            resource_id = _fill_template(template, call) if template else _find_resource_id(call)
            is_read = name not in rules.changes and (name in rules.reads or _is_named_as_read(call))
            invocations.append(ToolInvocation(index, call, result, resource_id, is_read))
    return invocations


def get_command(call: ToolCall) -> str:
    """Return what a shell or a dispatching tool is told to do, or `""`."""
    values = (call["args"].get(name) for name in _COMMAND_ARGUMENTS)
    return next((value for value in values if isinstance(value, str)), "")


def get_operation(call: ToolCall) -> tuple[str, ...]:
    """Return the tool's name, and the first word of each part of its command."""
    parts = _COMMAND_SEPARATOR.split(_QUOTED_TEXT.sub(" ", get_command(call)))
    return (call["name"], *(part.split(maxsplit=1)[0] for part in parts if part.strip()))


def _iter_calls(
    transcript: Transcript, call_index: int
) -> Iterator[tuple[int, ToolCall, ParsedMessage | None]]:
    answered_ids = set()
    for index in transcript.iter_result_indexes(call_index):
        result = transcript.parsed_messages[index]
        if result.tool_call:
            answered_ids.add(result.tool_call["id"])
            yield index, result.tool_call, result
    for call in transcript.parsed_messages[call_index].tool_calls:
        if call["id"] not in answered_ids:
            yield call_index, call, None


def _fill_template(template: str, call: ToolCall) -> str:
    return re.sub(r"\{(\w+)\}", lambda name: str(call["args"].get(name[1], "")), template)


def _find_resource_id(call: ToolCall) -> str:
    """Return the first argument that is a file path, or else the first that is a code."""
    texts = [
        value
        for name, value in call["args"].items()
        if _is_short_text(value) and name not in _COMMAND_ARGUMENTS
    ]
    paths = filter(_FILE_PATH.fullmatch, texts)
    return next(paths, "") or next(filter(_CODE.fullmatch, texts), "")


def _is_short_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= _MAX_RESOURCE_CHARS


def _is_named_as_read(call: ToolCall) -> bool:
    """Return whether each part of the call's command, or else of its name, starts as a read."""
    if command := get_command(call):
        return _is_read_command(_QUOTED_TEXT.sub(" ", command))
    return _is_read_name(call["name"])


@lru_cache(maxsize=1_024)
def _is_read_name(tool_name: str) -> bool:
    return _is_read_command(normalize_words(re.split(r"__|\.", tool_name)[-1]))


def _is_read_command(command: str) -> bool:
    if _SIDE_EFFECT.search(command):
        return False
    parts = (normalize_words(part).split() for part in _COMMAND_SEPARATOR.split(command))
    return all(f"{' '.join(words)} ".startswith(_READ_PREFIXES) for words in parts if words)
