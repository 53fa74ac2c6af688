"""Detects changes to messages that were already parsed, including in-place edits."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, pairwise, repeat
from operator import getitem
from typing import Any

from langchain_core.messages import AnyMessage

from langchain_continuity.messages.parsed_message import CONTINUITY_KEY


class MessageSnapshot:
    """An immutable copy of the mutable fields of consecutive `messages`.

    The copies are in flat, parallel lists, so that comparing them runs no Python code.
    """

    def __init__(self, messages: Iterable[AnyMessage]) -> None:
        message_fields = list(map(vars, messages))
        names_by_message = list(map(_get_tracked_field_names, message_fields))
        field_counts = list(map(len, names_by_message))
        self._field_dicts = list(
            chain.from_iterable(map(repeat, message_fields, field_counts, strict=True))
        )
        self._field_names = list(chain.from_iterable(names_by_message))
        self._offsets = list(accumulate(field_counts, initial=0))
        """Element `i` is the index in the other lists of the first field of message `i`."""
        self._copied_values: list[object] = _copy_containers(self._read_values())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def is_unmodified(self) -> bool:
        """Return whether the original message objects still equal their copies."""
        return _are_equal(self._read_values(), self._copied_values)

    def iter_copies(self) -> Iterator[list[object]]:
        """Yield the copied values of each message, for `matches_copy`."""
        for start, stop in pairwise(self._offsets):
            yield self._copied_values[start:stop]

    def _read_values(self) -> list[object]:
        return list(map(getitem, self._field_dicts, self._field_names, strict=True))


def matches_copy(message: AnyMessage, copied_values: list[object]) -> bool:
    """Return whether `message` has the `copied_values` of a message in a snapshot."""
    fields = vars(message)
    return _are_equal([fields[name] for name in _get_tracked_field_names(fields)], copied_values)


def _get_tracked_field_names(fields: dict[str, Any]) -> tuple[str, ...]:
    """Return the names of the `fields` of one message from which text can reach a request."""
    if "tool_calls" in fields:
        return ("content", "tool_calls") if fields["tool_calls"] else ("content",)
    if "artifact" in fields:
        artifact = fields["artifact"]
        has_attached_data = isinstance(artifact, dict) and CONTINUITY_KEY in artifact
        return ("content", "artifact") if has_attached_data else ("content",)
    if fields["name"] or fields["additional_kwargs"]:
        return "content", "name", "additional_kwargs"
    return ("content",)


def _copy_containers(value: Any) -> Any:
    """Return a deep copy of the lists and dicts in `value`. Other objects are shared."""
    if isinstance(value, list):
        return [item if type(item) is str else _copy_containers(item) for item in value]
    if isinstance(value, dict):
        return {
            key: item if type(item) is str else _copy_containers(item)
            for key, item in value.items()
        }
    return value


def _are_equal(left: list[object], right: list[object]) -> bool:
    try:
        return left == right
    except ValueError, RuntimeError:  # An artifact holds an array, which has no truth value.
        return False
