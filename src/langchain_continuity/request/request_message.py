"""One message of a rendered request, with its origin and its report section."""

import math
from typing import Any, NamedTuple

from langchain_core.messages import AnyMessage, HumanMessage

from langchain_continuity.messages.parsed_message import ParsedMessage, parse_message
from langchain_continuity.providers.cache_breakpoints import STABLE_PREFIX_KEY
from langchain_continuity.request.records import PACKET_SECTION, ContextInjection
from langchain_continuity.text.tokens import TokenCounter

REQUIRED_SECTIONS = ("system", "pinned", "request")
"""The sections that no compaction may remove."""


class RequestMessage(NamedTuple):
    """A message to send, and what the library needs in order to count and report it."""

    message: AnyMessage
    parsed: ParsedMessage
    section: str
    """The section of the report under which its tokens are counted."""
    message_index: int = -1
    """Its index in the transcript, or -1 if the library generated it."""
    change_reason: str = ""
    """A `ChangeReason` or an override's reason, if it differs from the transcript's message."""
    injection: ContextInjection | None = None
    """The record from which it was generated, if any."""
    merged_injections: tuple[RequestMessage, ...] = ()
    """The generated messages whose texts were merged into `message`."""
    unmerged: RequestMessage | None = None
    """This message before `merged_injections` were merged into it."""
    reasoning_tokens: int = 0
    """The full token count of the reasoning that is sent back with an assistant message."""
    reasoning_adjustment: int = 0
    """The tokens that the provider counts for that reasoning, minus those counted in `parsed`."""

    @property
    def is_extensible_result(self) -> bool:
        """Whether it is a tool result to which text may be appended."""
        is_plain = not (
            self.parsed.hidden_char_count or has_fixed_content(self.message, self.parsed)
        )
        return self.parsed.role == "tool" and is_plain

    def count_tokens(self, counter: TokenCounter, max_tokens: float = math.inf) -> int:
        """Return the message's token count. A result above `max_tokens` may be inexact."""
        return self.parsed.count_tokens(counter, max_tokens) + self.reasoning_adjustment


def has_fixed_content(message: AnyMessage, parsed: ParsedMessage) -> bool:
    """Return whether `message` is a result for running code, or one of a provider-defined type."""
    return parsed.is_program_result or (
        parsed.role == "tool" and "type" in message.additional_kwargs
    )


def create_user_message(
    content: str | list[Any], section: str, injection: ContextInjection | None = None
) -> RequestMessage:
    """Return a generated user message that holds `content`."""
    metadata = {}
    if injection and section == PACKET_SECTION:
        metadata[STABLE_PREFIX_KEY] = True
    message = HumanMessage(content, response_metadata=metadata)
    return RequestMessage(message, parse_message(message), section, injection=injection)
