"""Migrates data that earlier releases persisted. It operates on JSON and imports no record type."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_continuity.messages.trust_flag import REJECTED_WRITE_KEY, TRUST_FLAG

type Fields = dict[str, Any]

RESERVED_KEYS = ("format", TRUST_FLAG, REJECTED_WRITE_KEY)
"""The top-level keys of the stored records that are not record families."""

_FAMILY_BY_FORMAT_1_PREFIX = frozendict(
    count="calibration",
    thinking="thinking_dropped",
    extracted="facts_extracted",
    tools="tools_chosen",
    compact="compaction_asked",
    credit="recall_credit",
)
_FAMILY_BY_FORMAT_1_NOTE_TYPE = frozendict(
    facts="fact_note",
    tools="tool_note",
    memories="memory_note",
    documents="document_note",
)
_FORMAT_1_ORIGINS = ("application", "tool", "user", "assistant")
_FORMAT_1_USER_SECTIONS = ("objective", "rules", "words")


def is_format_1(value: Any) -> bool:
    """Return whether `value`, a state write or the stored records, is empty or in format 1."""
    return isinstance(value, dict) and (not value or value.get("format") == 1)


def migrate_records(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `stored` in the current format. Data that needs no migration is not copied."""
    if stored and stored.get("format", 1) == 1:
        stored = _migrate_format_1(stored)
    if stored.get("format") == 2:
        stored = _migrate_format_2(stored)
    return stored


def _migrate_format_2(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `stored` in format 3, whose `refs` record detects a change to the sent messages."""
    migrated = {**stored, "format": 3}
    if sent := stored.get("sent", {}).get(""):
        migrated["refs"] = {"": {"seal": sent["seal"]}}
    return migrated


def _migrate_format_1(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `stored` in format 2."""
    migrated: dict[str, Any] = {"format": 2}
    for name, fields in stored.items():
        if name in RESERVED_KEYS or fields is None:
            continue
        for family, key, migrated_fields in _migrate_format_1_entry(name, fields, stored):
            migrated.setdefault(family, {})[key] = migrated_fields
    return migrated


def _migrate_format_1_entry(
    name: str, fields: Fields, stored: Mapping[str, Any]
) -> Iterator[tuple[str, str, Fields]]:
    """Yield `(family, key, fields)` for each record that replaces the entry `name` of `stored`.

    Format 1 was a flat dict, with names such as `trim:4` and `note:7:memories:a1`.
    """
    prefix, _, key = name.partition(":")
    match prefix:
        case "note":
            message_index, note_type, note_key = key.split(":", 2)
            if note_type not in _FAMILY_BY_FORMAT_1_NOTE_TYPE:
                # Other notes contain heuristic labels, and are rebuilt from the transcript.
                return
            note_fields = dict(fields)
            dependency = stored.get(f"relied:{note_type}") or {}
            if name in dependency.get("notes", ()):
                note_fields["needed_by"] = dependency["seal"][0] - 1
            family = _FAMILY_BY_FORMAT_1_NOTE_TYPE[note_type]
            yield family, f"{message_index}:{note_key}", note_fields
        case "relied":
            pass  # Migrated above, as the `needed_by` field of the notes that it lists.
        case "last":
            yield "last_request", "", fields
            yield "thread", "", {"scope": fields["scope"], "opening": fields["opening"]}
            yield "page_size", "", {"tokens": fields["page"], "model": fields["model"]}
        case "sent":
            yield "sent", "", fields
            yield "before_marks", "", {"sent": fields["seal"]}
        case "found":
            for tool_call_id, tool_names in fields.items():
                yield "tools_found", tool_call_id, {"names": tool_names}
        case "facts":
            yield "facts_told", "", {**fields, "lines": fields["shown"]}
        case "mask":
            yield "mask", "", {"seal": fields["seal"], "at": fields["at"]}
        case "near":
            yield "near_searches", key, fields
        case "pins":
            yield "agent_pins", "", {"pins": fields["standing"]}
        case _:
            yield _FAMILY_BY_FORMAT_1_PREFIX.get(prefix, prefix), key, fields


def upgrade_memory_injection(fields: Fields) -> Fields:
    """Return `fields` with format 1's single `memory` key as a `memories` list.

    It runs on every read, because `migrate_records` copies these fields into format 2 unchanged.
    """
    if "memory" in fields:
        return {**fields, "memories": [fields["memory"]]}
    return fields


def migrate_format_1_packet(packet: Fields) -> Fields:
    """Return `packet` in format 2.

    Format 1 grouped lines under heuristic headings. The migration removes those headings and
    restores chronological order.
    """
    timeline: list[Fields] = []
    other_lines: list[Fields] = []
    for line in packet.get("lines", ()):
        section = line["section"]
        label = line.get("label", "")
        is_declared_fact = label.startswith(_FORMAT_1_ORIGINS) and not label.endswith("said")
        if section in ("done", "pending") and is_declared_fact:
            other_lines.append({**line, "section": "facts", "text": f"{line['text']} [{section}]"})
        elif section in ("pinned", "facts", "gaps"):
            other_lines.append(line)
        elif section == "values":
            other_lines.append({**line, "label": label.partition("(")[0].strip()})
        elif section == "summary":
            other_lines.append({**line, "label": re.sub(r"\(\w+, ", "(", label)})
        else:
            timeline.append({**line, "section": "record", "label": _parse_speaker(section, label)})
    timeline.sort(key=lambda line: _get_ref_sort_key(line.get("ref", "")))
    lines = [*timeline, *other_lines]
    if timeline:
        lines.append({"section": "gaps", "text": "most of what was said between these lines"})
    return {**packet, "format": 2, "lines": lines}


def _parse_speaker(section: str, label: str) -> str:
    """Return the speaker of a format 1 line, from its `label` or else from its `section`."""
    if match := re.match(r"system|user|assistant|tool [^,]*", label):
        return match[0]
    return "user" if section in _FORMAT_1_USER_SECTIONS else ""


def _get_ref_sort_key(ref: str) -> tuple[int, int]:
    """Return a chronological sort key for `ref`: `pp3` precedes `p1`, which precedes `m1`."""
    return -ref.count("p"), int(re.sub(r"\D", "", ref) or 0)
