"""The passages of tool calls: each call with its key arguments, its outcome and its result."""

import re
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from langchain_continuity.compaction.file_copies import get_content_argument, get_edits, is_accepted
from langchain_continuity.compaction.json_units import split_json
from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.paths import PathAbbreviator
from langchain_continuity.compaction.text_units import (
    split_code,
    split_document,
    split_fragments,
    truncate_long_text,
)
from langchain_continuity.compaction.units import (
    GAP,
    Passage,
    Unit,
    UnitKey,
    create_unit,
    extract_unit_terms,
)
from langchain_continuity.messages.parsed_message import (
    EDITED_CALL_ARGUMENT,
    ParsedMessage,
    memoize_by_message,
)
from langchain_continuity.tables.compact_json import format_value
from langchain_continuity.tables.errors import TooDeepError
from langchain_continuity.tables.json_parser import try_parse_json, unwrap_text
from langchain_continuity.text.cue_words import is_question
from langchain_continuity.text.exception_clauses import has_exception_clause, is_source_code
from langchain_continuity.text.identifiers import strip_line_numbers
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.serialization import dump_compact_json
from langchain_continuity.tool_results.invocations import ToolInvocation

type Arguments = dict[str, str | Passage]
"""The text of each short argument, and a passage for each long one."""

_TRAILING_DATA = re.compile(r"(?<!^)[\[{].*", re.DOTALL)


class SplitText(NamedTuple):
    units: tuple[Unit, ...]
    is_code: bool = False
    is_json: bool = False


def split_text(text: str) -> SplitText:
    """Return the units of a result or a long argument, which may be JSON, code or prose."""
    text = text.strip("\n").rstrip()
    with suppress(TooDeepError, RecursionError):
        parsed = try_parse_json(text) if len(text) <= PARAMETERS.max_message_chars else None
        if parsed and not parsed[1]:
            inner_text = unwrap_text(parsed[0])
            if inner_text and len(inner_text) > PARAMETERS.max_unit_chars:
                return split_text(inner_text)
            return SplitText(tuple(split_json(parsed[0])), is_json=True)
    if text.count("\n") > 1 and is_source_code(text):
        return SplitText(split_code(strip_line_numbers(truncate_long_text(text))), is_code=True)
    return SplitText(tuple(split_document(text)))


def _split_result(result: ParsedMessage) -> SplitText:
    if len(result.text) > PARAMETERS.short_chars:
        return _split_long_result(result)
    text = result.text.strip()
    unit = Unit(text, extract_unit_terms(text), is_exception=has_exception_clause(text))
    return SplitText((unit,))


@memoize_by_message
def _split_long_result(result: ParsedMessage) -> SplitText:
    return split_text(result.text)


@dataclass(eq=False)
class Action:
    """One line of the action log, which may stand for several calls."""

    invocation: ToolInvocation
    earlier_indexes: list[int]
    """The results of the earlier calls that this line also stands for."""
    call: Passage
    """One unit: the tool's name and its short arguments."""
    arguments: Arguments
    result: Passage
    is_code: bool
    is_json: bool
    is_abridged: bool
    """Whether `result` lacks parts of the result even when all its units are selected."""

    @property
    def passages(self) -> list[Passage]:
        long_arguments = [value for value in self.arguments.values() if isinstance(value, Passage)]
        return [self.call, *long_arguments, self.result]

    @property
    def keys(self) -> list[UnitKey]:
        return [*passage.keys for passage in self.passages]

    def add_earlier_texts(self, invocations: Iterable[ToolInvocation]) -> None:
        """Make the new text of edits selectable, for edits that precede the file's copy."""
        texts = [*(edit.new_text for edit in get_edits(call)) for call in invocations]
        unshown_texts = [text for text in texts if text not in self.arguments.values()]
        if units := split_fragments(unshown_texts):
            self.arguments["earlier_new_text"] = Passage(
                self.call.message_index,
                units,
                overhead_tokens=PARAMETERS.line_tokens,
                prerequisites=[(self.call, 0)],
                weight=PARAMETERS.result_weight,
            )

    def exclude_call(self) -> None:
        """Make the call and its arguments free, for a request that shows them anyway."""
        self.call.units = [self.call.units[0]._replace(text="")]
        self.call.overhead_tokens = 0
        self.call.prerequisites = [key for key in self.call.prerequisites if key[0] is self.result]
        self.arguments = {}


def format_call(tool_name: str, arguments: Arguments) -> str:
    """Return `tool(name=value, ...)`, with the selected units of each long argument."""
    pairs = []
    for name, value in arguments.items():
        text = value if isinstance(value, str) else value.render()
        pairs.append(f"{format_inline(name, PARAMETERS.short_chars)}={text}")
    return f"{format_inline(tool_name, PARAMETERS.short_chars)}({', '.join(pairs)})"


def build_action(
    invocation: ToolInvocation,
    earlier_indexes: list[int],
    paths: PathAbbreviator,
    *,
    is_applied: bool,
    is_superseded: bool,
    known_fields: Container[str],
) -> Action:
    """Return the passages of one call. Selecting any of them selects the call and its outcome.

    Args:
        invocation: The call.
        earlier_indexes: The earlier calls that its line also stands for.
        paths: Shortens repeated paths.
        is_applied: Whether a file's copy holds the text that the call sent.
        is_superseded: Whether a later call or a copy replaces what this one sent or read.
        known_fields: The fields that earlier results gave for the same resource.
    """
    index = invocation.message_index
    arguments = _split_arguments(invocation, is_applied, is_superseded)
    call_text = format_call(invocation.tool_name, arguments)
    ref_tokens = PARAMETERS.line_tokens // 2 * min(len(earlier_indexes), PARAMETERS.max_list_length)
    call_unit = Unit(paths.abbreviate(call_text), extract_unit_terms(call_text))
    call = Passage(index, [call_unit], PARAMETERS.line_tokens + ref_tokens)
    split, is_abridged = _split_outcome(invocation, is_applied, is_superseded)
    result = Passage(
        index, split.units, PARAMETERS.line_tokens if split.is_code else 0, [(call, 0)]
    )
    for name, argument in arguments.items():
        if isinstance(argument, Passage):
            argument.prerequisites.append((call, 0))
            # The start of a long text, such as a message or a script, tells what a change was.
            if (
                argument.units
                and not invocation.is_read
                and isinstance(invocation.call["args"][name], str)
            ):
                call.prerequisites.append((argument, 0))
    outcome_indexes = _choose_outcome(invocation, split, call_text, known_fields)
    call.prerequisites += [(result, unit_index) for unit_index in outcome_indexes]
    return Action(
        invocation,
        earlier_indexes,
        call,
        arguments,
        result,
        split.is_code,
        split.is_json,
        is_abridged,
    )


def _split_arguments(
    invocation: ToolInvocation, is_applied: bool, is_superseded: bool
) -> Arguments:
    values = invocation.call["args"]
    texts = {
        name: value if isinstance(value, str) else format_value(value)
        for name, value in values.items()
    }
    if sum(map(len, texts.values())) <= PARAMETERS.short_chars and not is_applied:
        return dict(texts)
    edit_texts = {text for edit in get_edits(invocation) for text in (edit.old_text, edit.new_text)}
    has_long_edit = sum(map(len, edit_texts)) > PARAMETERS.short_chars
    content_name = get_content_argument(invocation) if is_applied else None
    max_chars = PARAMETERS.max_unit_chars * (1 if invocation.is_read else 2)
    arguments: Arguments = {}
    for name, text in texts.items():
        value = values[name]
        is_nested = isinstance(value, list | dict)
        if has_long_edit and (text in edit_texts or is_nested):
            continue  # An edit's old text must not stand without its new text.
        if name == content_name:
            arguments[name] = GAP
        elif not is_nested and len(text) <= max_chars:
            arguments[name] = text
        elif is_superseded:
            arguments[name] = GAP
        elif not is_nested:
            arguments[name] = Passage(invocation.message_index, split_text(text).units)
        else:
            is_short = len(text) <= PARAMETERS.max_unit_chars
            units = [create_unit(text)] if is_short else split_json(value)
            arguments[name] = Passage(invocation.message_index, units)
    return arguments


def _split_outcome(
    invocation: ToolInvocation, is_applied: bool, is_superseded: bool
) -> tuple[SplitText, bool]:
    """Return the units of the result, and whether they lack parts of it."""
    result = invocation.result
    if result is None:
        return SplitText(()), False
    if is_superseded and not is_applied and (invocation.is_read or invocation.is_file_operation):
        return SplitText((Unit(GAP, ()),)), True
    if not is_applied:
        split = _split_result(result)
        if not _is_echo(invocation, split):
            return split, len(result.text) > PARAMETERS.max_message_chars
    # Past its first sentence, such a result repeats what the call sent.
    opening = result.text[: 2 * PARAMETERS.max_unit_chars].replace(
        invocation.resource_id or GAP, GAP
    )
    opening = _TRAILING_DATA.sub(GAP, opening)
    sentences = (unit for unit in split_document(opening) if not unit.text.endswith(":"))
    return SplitText((create_unit(next(sentences, create_unit(opening)).text),)), True


def _is_echo(invocation: ToolInvocation, split: SplitText) -> bool:
    """Return whether a result repeats the long list that was the call's only argument."""
    values = list(invocation.call["args"].values())
    if len(values) != 1 or not isinstance(values[0], list) or invocation.is_read or split.is_json:
        return False
    sent_terms = set(extract_unit_terms(dump_compact_json(values[0])))
    result_terms = {*unit.terms for unit in split.units}
    return (
        len(sent_terms) > PARAMETERS.max_list_length
        and sent_terms <= result_terms
        and invocation.has_succeeded
    )


def _choose_outcome(
    invocation: ToolInvocation, split: SplitText, call_text: str, known_fields: Container[str]
) -> Sequence[int]:
    """Return the indexes of the result's units that tell how the call ended."""
    units = split.units
    result = invocation.result
    if result is None or (len(units) <= 1 and not split.is_code):
        return range(len(units))
    if EDITED_CALL_ARGUMENT in invocation.call["args"]:
        # The first paragraph states the call that ran, and the tool's own text follows it.
        breaks = (index for index, unit in enumerate(units) if "\n" in unit.separator)
        notice_stop = next(breaks, len(units))
        return [*range(min(notice_stop + 2, len(units))), len(units) - 1]
    # A person's answer to a question, or a reviewer's reason for a rejection, stays whole.
    texts = (value for value in invocation.call["args"].values() if isinstance(value, str))
    is_rejected_edit = invocation.is_file_operation and not is_accepted(invocation)
    may_be_reply = result.status == "error" or (
        not invocation.is_read and (is_rejected_edit or any(map(is_question, texts)))
    )
    if len(result.text) <= (
        PARAMETERS.max_block_chars if may_be_reply else PARAMETERS.max_unit_chars
    ):
        return range(len(units))
    if invocation.is_read and invocation.has_succeeded:
        return []
    error_indexes = [index for index, unit in enumerate(units) if unit.cue_count]
    del error_indexes[PARAMETERS.max_error_lines :]
    if split.is_json:
        # The first unit identifies the record. The last new one shows what the call changed.
        new_indexes = [
            index
            for index, unit in enumerate(units)
            if unit.text not in known_fields
            and unit.text not in call_text
            and not unit.text.endswith(":")
        ]
        return [0, *error_indexes, *(new_indexes[-1:] if known_fields else ())]
    if split.is_code:
        return [] if invocation.has_succeeded else [len(units) - 1]
    return [0, *error_indexes, len(units) - 1]
