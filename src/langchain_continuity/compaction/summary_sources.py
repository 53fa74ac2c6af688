"""Renders messages as the text that the auxiliary model reads."""

from collections.abc import Sequence

from langchain_continuity.compaction.checks import Source
from langchain_continuity.compaction.summary_parameters import SUMMARY_PARAMETERS
from langchain_continuity.excerpts.document import read_document
from langchain_continuity.excerpts.excerpt import extract_excerpt
from langchain_continuity.messages.parsed_message import ParsedMessage
from langchain_continuity.messages.speakers import format_speaker, get_speaker_name
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.text.identifiers import strip_line_numbers
from langchain_continuity.text.markup import BUILTIN_TOOL_NAMES, format_inline, quote_lines
from langchain_continuity.text.terms import truncate_middle
from langchain_continuity.text.token_budget import TokenBudget, compute_fair_cap, truncate_to_tokens
from langchain_continuity.text.tokens import TokenCounter

_MAX_TOOL_NAME_CHARS = 80
_MIN_ARGUMENT_TOKENS = 8


def build_source(transcript: Transcript, index: int) -> Source:
    """Return the message at `index` in full, for the checks."""
    message = transcript.parsed_messages[index]
    text = message.full_text
    if message.tool_call:
        arguments = " ".join(f"{name}={value}" for name, value in message.tool_call["args"].items())
        text = f"{message.tool_name} {arguments}\n{text}"
    elif name := get_speaker_name(transcript, index):
        text = f"{name}: {text}"
    return Source(transcript.get_ref(index), message.role, text)


class SourceRenderer:
    """Renders each message as `ref speaker: text`. A tool call is shown with its result.

    Args:
        max_tokens: The maximum size of one message's text, whatever its role.
    """

    def __init__(self, transcript: Transcript, counter: TokenCounter, max_tokens: int) -> None:
        self.transcript = transcript
        self._counter = counter
        self._max_tokens = max_tokens
        self._rendered: dict[int, str] = {}

    def render_message(self, index: int) -> str:
        """Return the message at `index`, abridged if it is long, or `""` if it adds nothing.

        The summary request and the verification request show the same text.
        """
        if index not in self._rendered:
            self._rendered[index] = self._render(index)
        return self._rendered[index]

    def _render(self, index: int) -> str:
        message = self.transcript.parsed_messages[index]
        if message.tool_name in BUILTIN_TOOL_NAMES or message.role in ("system", "packet"):
            return ""
        ref = self.transcript.get_ref(index)
        text = _get_text(message)
        if message.tool_call:
            tool_name = format_inline(message.tool_name, _MAX_TOOL_NAME_CHARS)
            status = " [error]" if message.status == "error" else ""
            arguments = self._render_arguments(message)
            heading = f"{ref} tool {tool_name}({arguments}){status}"
            text = strip_line_numbers(text)
            max_tokens = SUMMARY_PARAMETERS.tool_call_tokens - self._counter(arguments)
        elif text:
            speaker = format_speaker(message.role, get_speaker_name(self.transcript, index))
            heading = f"{ref} {speaker}"
            max_tokens = SUMMARY_PARAMETERS.dialogue_tokens
        else:
            return ""
        max_tokens = min(max_tokens, self._max_tokens)
        if self._counter(text, max_tokens) <= max_tokens:
            lines = filter(None, map(str.strip, text.splitlines()))
            return f"{heading}: {quote_lines('\n'.join(lines))}"
        budget = TokenBudget(max_tokens, self._counter)
        _, excerpt = extract_excerpt(read_document(text), self._list_queries(index), budget)
        return "\n".join([f"{heading}, abridged:", *excerpt])

    def _render_arguments(self, message: ParsedMessage) -> str:
        assert message.tool_call is not None
        max_tokens = min(SUMMARY_PARAMETERS.argument_tokens, self._max_tokens // 2)
        texts = [
            format_inline(f"{name}={value}", 8 * max_tokens)
            for name, value in message.tool_call["args"].items()
        ][: max_tokens // _MIN_ARGUMENT_TOKENS]
        cap = compute_fair_cap(map(self._counter, texts), max_tokens)
        return ", ".join(
            text
            if self._counter(text) <= cap
            else f"{truncate_to_tokens(text, cap, self._counter)}…"
            for text in texts
        )

    def _list_queries(self, index: int) -> Sequence[str]:
        """Return the request that led to the message at `index`, and the words of its call."""
        messages = self.transcript.parsed_messages
        user_index = self.transcript.find_last_index("user", "task", before=index)
        query_indexes = (user_index, messages[index].tool_call_index)
        return [truncate_middle(messages[i].text) if i >= 0 else "" for i in query_indexes]


def _get_text(message: ParsedMessage) -> str:
    """Return the readable text of `message`, without its tool calls."""
    provider_text = message.provider_blocks.text if message.provider_blocks else ""
    return f"{message.text}\n{provider_text}".strip()
