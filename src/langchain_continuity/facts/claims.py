"""Verify a model's claim of a fact against the message that it quotes."""

import re
from collections.abc import Iterable

from langchain_continuity.facts.fact import Fact, Status
from langchain_continuity.messages.identifiers import extract_message_identifiers
from langchain_continuity.messages.parsed_message import ParsedMessage, get_attached_data
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.text.cue_words import QUALIFIER_CUES, find_cues
from langchain_continuity.text.exception_clauses import find_exception_clauses
from langchain_continuity.text.identifiers import contains_value
from langchain_continuity.text.markup import BUILTIN_TOOL_NAMES
from langchain_continuity.text.terms import contains_quote, extract_stems, fold_case_and_whitespace

_MAX_STATUS_LINE_CHARS = 200
_MAX_VALUE_WORDS = 3
_CLAUSE_SEPARATOR = re.compile(r"[.;,。；，]")
_HEDGE_CUES = frozenset({"condition", "modality", "the_user"})
_DENIAL_CUES = frozenset({"negation", "pending"})


def verify_claim(
    transcript: Transcript,
    message_indexes: Iterable[int],
    *,
    key: str,
    value: str,
    quote: str,
    status: Status,
) -> tuple[Fact, int | None]:
    """Return a model's claim as a fact, with the index of the first message that supports it.

    That message's role is the fact's origin. If no message supports the claim, the origin is
    "assistant" and the index is None.

    Args:
        transcript: The thread's messages.
        message_indexes: The messages to check, in order of preference.
        key: The claimed fact's key.
        value: The claimed value. If `status` is "fact", `quote` must contain it.
        quote: Text that the supporting message must contain.
        status: The claimed status. Only a tool result can support "done".
    """
    for index in message_indexes:
        message = transcript.parsed_messages[index]
        if message.role not in ("user", "tool") or not contains_quote(message.text, quote):
            continue
        if status == "fact" and not _is_value_quoted(value, quote):
            continue
        if message.role == "user":
            if status != "done":
                return Fact(key=key, value=value, status=status, origin="user"), index
        elif _is_supported_by_result(transcript, index, key, quote, status):
            if status == "done" and not value:
                value = quote  # lets the reader of the fact judge the evidence
            return Fact(key=key, value=value, status=status, origin="tool"), index
    return Fact(key=key, value=value, status=status, origin="assistant"), None


def _is_value_quoted(value: str, quote: str) -> bool:
    return contains_value(fold_case_and_whitespace(quote), fold_case_and_whitespace(value))


def _is_supported_by_result(
    transcript: Transcript, result_index: int, key: str, quote: str, status: Status
) -> bool:
    """Return whether the tool result at `result_index` is evidence about `key`.

    Containing `quote` is not enough: "confirmed" alone could refer to anything.
    """
    result = transcript.parsed_messages[result_index]
    if result.is_error or not result.tool_call or result.tool_name in BUILTIN_TOOL_NAMES:
        return False
    # A subagent's answer is model output, not evidence.
    if "answer" in get_attached_data(transcript.messages[result_index]):
        return False
    key_stems = {stem for stem in extract_stems(key) if not stem.isdigit()}
    if status != "done":
        shared_stems = key_stems & extract_stems(f"{result.tool_name} {quote}")
        return len(shared_stems) >= len(key_stems) / 2
    if QUALIFIER_CUES & find_cues(quote):
        return False
    shared_stems = key_stems & _extract_outcome_stems(result)
    return len(shared_stems) > len(key_stems) / 2


def _extract_outcome_stems(result: ParsedMessage) -> set[str]:
    """Return the stems of what `result` affirms: its tool name, short values and status line.

    Prose is excluded, because a policy that says "access is granted" has granted nothing. The
    stems only serve to reject a claim of "done"; they never mark a task as done.
    """
    statements = [
        f"{field} {value}"
        for field, value, _ in extract_message_identifiers(result)
        if value.count(" ") < _MAX_VALUE_WORDS
    ]
    if _is_status_line(result.text) and not _is_hedged(result.text):
        statements += _CLAUSE_SEPARATOR.split(result.text)
    affirmed = [statement for statement in statements if not _is_denied(statement)]
    return extract_stems(" ".join([result.tool_name, *affirmed]))


def _is_status_line(text: str) -> bool:
    return len(text) <= _MAX_STATUS_LINE_CHARS and not text.lstrip().startswith(("{", "["))


def _is_hedged(text: str) -> bool:
    """Return whether `text` has a hedge cue or an exception clause."""
    return bool(_HEDGE_CUES & find_cues(text) or list(find_exception_clauses(text)))


def _is_denied(statement: str) -> bool:
    """Return whether `statement` is a false flag, is negated or reports something pending."""
    return statement.endswith(" false") or bool(_DENIAL_CUES & find_cues(statement))
