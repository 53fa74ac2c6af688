"""Determine a memory's origin, and whether the agent may remove it.

No rule in this module depends on the language of the conversation.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable

from langchain_continuity.memory.store import Memory
from langchain_continuity.messages.content import parse_content
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.call import Call
from langchain_continuity.request.records import ContextInjection
from langchain_continuity.state.record_store import Record, RecordStore
from langchain_continuity.text.cue_words import find_sentence_spans
from langchain_continuity.text.terms import UNSPACED_CHAR_RANGES

CONFIRMATION_PREFIX = "forget:"

_CONFIRMATION_LINE = re.compile(r"(?im)^[^\w\n]*+forget ?[:：](.+)")
_SPACED_WORD_CHAR = rf"[^\W{UNSPACED_CHAR_RANGES}]"
# Excludes the question mark: with it stripped, a question would equal a statement.
_SENTENCE_END_CHARS = ".!。！।۔ "
_QUOTE_DELIMITER_CHARS = _SENTENCE_END_CHARS + "\"'`*“”„‘’«»「」"


class UntrustedTextFlag(Record):
    """An injection has shown the model third-party text that is not in the transcript."""

    family = "outside_text"


def flag_untrusted_text(call: Call, injected_memories: Collection[Memory] = ()) -> None:
    """Set `UntrustedTextFlag` if the request may contain third-party text.

    That applies to any retrieved document, and to each of `injected_memories` that the assistant
    wrote after reading a document or a tool result.
    """
    injections = call.ledger.all(ContextInjection)
    has_documents = any(injection.section == "documents" for injection in injections)
    has_untrusted_memory = any(
        memory.origin == "assistant" and not memory.from_talk for memory in injected_memories
    )
    if has_documents or has_untrusted_memory:
        call.ledger.put(UntrustedTextFlag())


def is_dialogue_only(
    transcript: Transcript, record_store: RecordStore, trusted_tools: Collection[str]
) -> bool:
    """Return whether the model has read only the user, the application, itself and `trusted_tools`.

    Earlier turns count too, because a web page can tell the model to act after the user's next
    message.
    """
    if record_store.get(UntrustedTextFlag):
        return False
    for parsed, message in zip(transcript.parsed_messages, transcript.messages, strict=True):
        if parsed.role in ("system", "user") or parsed.tool_name in trusted_tools:
            continue
        # Provider blocks include the results of server-side tools, such as web search.
        if parsed.role != "assistant" or parse_content(message.content).has_provider_blocks:
            return False
    return True


def is_quote(text: str, message_texts: Iterable[str]) -> bool:
    """Return whether `text` is whole sentences of one of `message_texts`.

    Part of a sentence does not count, because it can mean the opposite of the whole.
    """
    if not text.strip(_SENTENCE_END_CHARS):
        return False
    sentences = _normalize_sentences(text)
    return any(sentences in _normalize_sentences(message_text) for message_text in message_texts)


def is_deletion_confirmed(user_text: str, memory: Memory) -> bool:
    """Return whether `user_text` has a `forget:` line with a phrase from `memory`."""
    phrases = _CONFIRMATION_LINE.findall(user_text)
    return any(contains_phrase(memory, normalize_quote(phrase)) for phrase in phrases)


def normalize_quote(text: str) -> str:
    """Return `text` case-folded, with whitespace collapsed and enclosing punctuation stripped."""
    folded = unicodedata.normalize("NFC", text).casefold()
    return " ".join(folded.split()).strip(_QUOTE_DELIMITER_CHARS)


def contains_phrase(memory: Memory, phrase: str) -> bool:
    """Return whether the normalized `phrase` occurs in `memory.text` at word boundaries."""
    if not phrase:
        return False
    pattern = f"(?<!{_SPACED_WORD_CHAR}){re.escape(phrase)}(?!{_SPACED_WORD_CHAR})"
    return re.search(pattern, normalize_quote(memory.text)) is not None


def _normalize_sentences(text: str) -> str:
    """Return the case-folded sentences of `text`, with a newline before and after each."""
    # A line break does not end a sentence here. If it did, a list item could be quoted without its
    # heading.
    single_line = " ".join(unicodedata.normalize("NFC", text).split())
    sentences = [
        single_line[start:stop].rstrip(_SENTENCE_END_CHARS).casefold()
        for start, stop in find_sentence_spans(single_line)
    ]
    return "\n".join(["", *sentences, ""])
