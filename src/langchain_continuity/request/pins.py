"""Pins: content that the application requires verbatim in every request."""

from collections.abc import Iterable, Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from langchain_continuity.messages.parsed_message import ParsedMessage, memoize_by_message
from langchain_continuity.messages.speakers import format_speaker, get_speaker_name
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.state.record_store import ChecksummedRecord, Record, RecordStore
from langchain_continuity.text.markup import (
    RECALL,
    format_inline,
    quote_lines,
    wrap_in_reserved_tag,
)
from langchain_continuity.text.serialization import compute_digest, dump_compact_json
from langchain_continuity.text.terms import extract_terms
from langchain_continuity.text.versions import compare_versions, is_older_version

_MAX_UNSUPERSEDED_RESULTS = 2
"""How many earlier results of one pinned call stay pinned beside the latest result."""
_MAX_LISTED_EVICTIONS = 20


class Pin(BaseModel):
    """Content that is never truncated or summarized.

    Set exactly one of `text`, `message_id` and `tool`.

    Args:
        text: A text to include in every request.
        message_id: The id of a message of the thread.
        tool: A tool's name. Pins its latest successful result for each set of arguments, and
            earlier results that differ too much to be versions of that one. If they do not all
            fit the budget, the newest stay pinned and the request lists the refs of the others.
        name: A later pin with the same name replaces this one, unless its `version` is lower.
        version: Orders the pins that share a name. Two pins whose versions have no order, such as
            commit hashes, are both included.

    Example:
        ```python
        Pin(text="Never promise a refund.")
        Pin(name="access policy", version=2, text=policy)
        Pin(tool="get_policy")
        ```
    """

    model_config = ConfigDict(defer_build=True, frozen=True, extra="forbid")

    text: str | None = None
    message_id: str | None = None
    tool: str | None = None
    name: str | None = None
    version: int | float | str | None = None

    @model_validator(mode="after")
    def _validate_single_target(self) -> Self:
        targets = [target for target in (self.text, self.message_id, self.tool) if target]
        if len(targets) != 1:
            raise ValueError("A Pin takes exactly one of text, message_id and tool")
        return self

    @property
    def key(self) -> str:
        """The identity under which a later pin replaces this one."""
        return self.name or self.tool or self.message_id or self.text or ""


class AgentPins(Record):
    """The pins configured for every thread. Stored so that a thread is readable on its own."""

    family = "agent_pins"
    affects_request = True

    pins: list[Pin]


class ThreadPin(Record):
    """A pin that was added to one thread at `time`."""

    family = "pin"
    affects_request = True

    pin: Pin
    time: str


class Unpin(Record):
    """Removes the thread pins of one name up to `time`. `key` is the digest of that name."""

    family = "unpin"
    affects_request = True

    time: str


class EvictedResults(ChecksummedRecord):
    """The results that a `Pin(tool=...)` selects, but that the budget cannot hold verbatim."""

    family = "evicted_results"
    affects_request = True

    message_indexes: list[int]


def normalize_pins(pins: Iterable[Pin | str]) -> list[Pin]:
    """Return `pins` as a list of `Pin`. A string becomes `Pin(text=...)`."""
    if isinstance(pins, str | Pin):
        pins = [pins]
    return [Pin(text=pin) if isinstance(pin, str) else Pin.model_validate(pin) for pin in pins]


def get_active_pins(record_store: RecordStore) -> tuple[Pin, ...]:
    """Return the agent's pins and the thread's, with each name at its newest versions."""
    return tuple(map(_unwrap_pin, _resolve_pins(record_store)))


def get_evicted_indexes(record_store: RecordStore) -> frozenset[int]:
    """Return the indexes of the results that are exempt from their pin."""
    record = record_store.get(EvictedResults)
    return frozenset(record.message_indexes if record else ())


def drop_replaced_pins(record_store: RecordStore) -> None:
    """Delete the `ThreadPin` records that are replaced or unpinned, and all `Unpin` records."""
    resolved = _resolve_pins(record_store)
    active_keys = {source.key for source in resolved if isinstance(source, ThreadPin)}
    inactive = [record for record in record_store.all(ThreadPin) if record.key not in active_keys]
    record_store.drop(*inactive, *record_store.all(Unpin))


def _resolve_pins(record_store: RecordStore) -> list[Pin | ThreadPin]:
    """Return the active agent pins and thread records, grouped by `Pin.key`."""
    agent_pins = record_store.get(AgentPins)
    sources: list[Pin | ThreadPin] = list(agent_pins.pins) if agent_pins else []
    for record in sorted(record_store.all(ThreadPin), key=lambda record: (record.time, record.key)):
        unpin = record_store.get(Unpin, compute_digest(record.pin.key))
        if not unpin or unpin.time < record.time:
            sources.append(record)

    active_by_key: dict[str, list[Pin | ThreadPin]] = {}
    for source in sources:
        pin = _unwrap_pin(source)
        active = active_by_key.get(pin.key, [])
        if not any(is_older_version(pin.version, _unwrap_pin(other).version) for other in active):
            unordered = [other for other in active if _is_unordered(pin, _unwrap_pin(other))]
            active_by_key[pin.key] = [*unordered, source]
    return [*active for active in active_by_key.values()]


def _unwrap_pin(source: Pin | ThreadPin) -> Pin:
    return source.pin if isinstance(source, ThreadPin) else source


def _is_unordered(pin: Pin, other: Pin) -> bool:
    """Return whether the pins have one key, different content, and versions with no order."""
    if pin.key != other.key or pin.version is None or other.version is None:
        return False
    if (pin.text, pin.message_id, pin.tool) == (other.text, other.message_id, other.tool):
        return False
    return compare_versions(pin.version, other.version) is None


def find_pinned_indexes(pins: Iterable[Pin], transcript: Transcript) -> set[int]:
    """Return the indexes of the messages that `pins` select by `message_id` or `tool`."""
    indexes = set()
    for pin in pins:
        if pin.message_id and pin.message_id in transcript.index_by_id:
            indexes.add(transcript.index_by_id[pin.message_id])
        elif pin.tool:
            indexes |= _find_pinned_results(transcript, pin.tool)
    return indexes


def _find_pinned_results(transcript: Transcript, tool_name: str) -> set[int]:
    """Return the indexes of the successful results of `tool_name` that are not superseded."""
    indexes_by_arguments: dict[str, list[int]] = {}
    for index in transcript.find_indexes("tool"):
        result = transcript.parsed_messages[index]
        if result.tool_call and result.tool_name == tool_name and not result.is_error:
            arguments = dump_compact_json(result.tool_call["args"])
            earlier_indexes = indexes_by_arguments.get(arguments, [])
            retained_indexes = _filter_unsuperseded(transcript, earlier_indexes, result)
            indexes_by_arguments[arguments] = [*retained_indexes, index]
    return set().union(*indexes_by_arguments.values())


def _filter_unsuperseded(
    transcript: Transcript, earlier_indexes: list[int], new_result: ParsedMessage
) -> list[int]:
    """Return the `earlier_indexes` of the results that `new_result` does not supersede.

    A result is superseded if `new_result` has more than half of its terms. A text such as
    `HTTP 503` therefore does not supersede a policy.
    """
    parsed_messages = transcript.parsed_messages
    new_terms = _extract_term_set(new_result)
    indexes = []
    for index in earlier_indexes:
        terms = _extract_term_set(parsed_messages[index])
        if len(terms & new_terms) <= len(terms) / 2:
            indexes.append(index)
    if len(indexes) > _MAX_UNSUPERSEDED_RESULTS:
        # Drop the oldest, except the longest, which is the least likely to be an error page.
        longest = max(reversed(indexes), key=lambda index: len(parsed_messages[index].text))
        del indexes[1 if indexes[0] == longest else 0]
    return indexes


@memoize_by_message
def _extract_term_set(parsed: ParsedMessage) -> frozenset[str]:
    """Return the non-numeric terms of `parsed`. Texts that have none share the empty term."""
    terms = frozenset(term for term in extract_terms(parsed.text) if not term.isdigit())
    return terms or frozenset([""])


def build_pinned_lines(
    pins: Sequence[Pin], transcript: Transcript, message_indexes: Iterable[int]
) -> list[tuple[str, str, str]]:
    """Return `(ref, label, text)` for each text in `pins` and each of `message_indexes`."""
    lines = [("", _format_pin_label(pin, pins), pin.text) for pin in pins if pin.text]
    for index in sorted(message_indexes):
        parsed = transcript.parsed_messages[index]
        label = format_inline(parsed.tool_name, 80) or parsed.role
        label = format_speaker(label, get_speaker_name(transcript, index))
        lines.append((transcript.get_ref(index), label, parsed.text))
    return lines


def render_pinned_block(lines: list[tuple[str, str, str]], eviction_notice: str = "") -> str:
    """Return the text that the model reads for the `lines` of `build_pinned_lines`."""
    return wrap_in_reserved_tag(
        "Pinned by the application, word for word:" if lines else "",
        *(f"{ref} {label}: {quote_lines(text)}".lstrip() for ref, label, text in lines),
        eviction_notice,
    )


def format_eviction_notice(transcript: Transcript, evicted_indexes: Iterable[int]) -> str:
    """Return the line that lists `evicted_indexes` for the model, or "" if there are none."""
    refs = format_latest_refs(transcript, evicted_indexes)
    return refs and f"Pinned results that do not fit; use {RECALL}: {refs}."


def format_latest_refs(transcript: Transcript, message_indexes: Iterable[int]) -> str:
    """Return the refs of the last `_MAX_LISTED_EVICTIONS` indexes, and the count of the rest."""
    indexes = sorted(message_indexes)
    refs = ", ".join(map(transcript.get_ref, indexes[-_MAX_LISTED_EVICTIONS:]))
    unlisted_count = len(indexes) - _MAX_LISTED_EVICTIONS
    return f"{refs} and {unlisted_count} earlier" if unlisted_count > 0 else refs


def _format_pin_label(pin: Pin, active_pins: Sequence[Pin]) -> str:
    label = pin.name or "rule"
    if any(_is_unordered(pin, other) for other in active_pins):
        label += f" (version {pin.version}; which version is newest is unknown)"
    elif pin.version is not None:
        label += f" (version {pin.version})"
    return format_inline(label, 200)
