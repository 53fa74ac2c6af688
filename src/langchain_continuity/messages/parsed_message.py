"""Parses one message into its role, text, tool calls, digests and token count."""

import math
import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Literal, NamedTuple

from langchain_core.messages import AnyMessage, BaseMessage, ToolCall
from xxhash import xxh3_64_intdigest

from langchain_continuity.cache import Cache
from langchain_continuity.memory_size import measure_bytes
from langchain_continuity.messages.content import ParsedContent, parse_content
from langchain_continuity.messages.provider_blocks import (
    GROUNDING_KEY,
    INITIAL_STATE,
    ProviderBlocks,
    ProviderState,
    Source,
    parse_provider_blocks,
)
from langchain_continuity.messages.trust_flag import is_trusted
from langchain_continuity.text.languages import build_phrase_pattern
from langchain_continuity.text.markup import RECALL, contains_reserved_tag
from langchain_continuity.text.serialization import (
    compute_digest,
    dump_compact_json,
    replace_surrogates,
)
from langchain_continuity.text.tokens import TokenCounter

# Not `type` statements: `typing.get_args` returns nothing for those.
Role = Literal["system", "user", "assistant", "tool", "packet", "task", "aside"]
"""`packet` and `task` are handoff messages. `aside` is one that another middleware injected."""

Origin = Literal["application", "tool", "user", "assistant"]
"""The kind of source that asserted a fact or a memory."""

CONTINUITY_KEY = "continuity"
"""The library's key in the agent state, and in a message's `additional_kwargs` and `artifact`."""

FROM_TOOL_KEY = "from_tool"
"""Nested under `CONTINUITY_KEY`. Its value names the tool whose `Command` added a user message."""

TOKENS_PER_MESSAGE = 4

_MAX_MEMOIZED_MESSAGES = 50_000
_PLAIN_TEXT_CONTENT = ParsedContent(text="")
"""Supplies the fields other than `text` for content that is an ASCII string."""
_TOOL_CALL_ID_LENGTH = 9
"""The only length that Mistral accepts."""

_ROLE_BY_MESSAGE_TYPE: frozendict[str, Role] = frozendict(
    human="user",
    user="user",
    ai="assistant",
    assistant="assistant",
    tool="tool",
    function="tool",
    system="system",
    developer="system",
)
_ERROR_PATTERN = re.compile(
    r"\s*+(?:"
    # A failure phrase, followed by punctuation unless its script has no word separators.
    rf"(?:{build_phrase_pattern('failures')})(?:\s*[:!-]|(?<=[^\x00-\u0dff]))"
    r"|Traceback \(most"
    # An object with an error field near its start.
    r"""|\{[^{}]{0,200}?["'](?:(?:success|ok)["']:\s*false|is_?error["']:\s*true"""
    r"""|error["']:\s*(?:["'][^"']|\{\s*["']|true)|status["']:\s*["']error))""",
    re.IGNORECASE,
)
EDITED_CALL_ARGUMENT = "edited_by_reviewer"
"""The only argument of a call that a reviewer edited. Its result opens with what ran."""
_EDITED_CALL_PATTERN = re.compile(
    r"Note: a human reviewer replaced .{0,300}? Executed instead: (\S+) with "
)


class ParsedMessage(NamedTuple):
    """The immutable, provider-independent representation of one message."""

    id: str | None
    role: Role
    text: str
    serialized_text: str
    """Everything that is sent as text: the hidden content, then `text`, then the tool calls."""
    hidden_char_count: int
    """The length of the reasoning and provider-specific blocks that start `serialized_text`."""
    tool_calls: Sequence[ToolCall]
    status: str
    """The `status` of a tool result. Empty for other messages."""
    media_tokens: int
    """The estimated tokens of images and files."""
    has_reasoning: bool
    is_blank: bool
    """Whether the message has only whitespace and reasoning."""
    has_reserved_tag: bool
    """Whether `text` contains the library's reserved tag and must be escaped."""
    has_replaced_surrogates: bool
    digest: int
    prefix_digest: int
    """A digest of this message and all preceding ones."""
    cumulative_char_count: int
    """The total length of `serialized_text` up to this message, except in program results."""
    tool_call: ToolCall | None
    """For a tool result, the call that produced it."""
    tool_call_index: int
    """The index of the message that contains `tool_call`, or -1."""
    provider_blocks: ProviderBlocks | None = None
    """Its server tool blocks, citations and blocks of unknown types, if it has any."""
    provider_state: ProviderState = INITIAL_STATE
    is_program_result: bool = False
    """Whether it is a tool result that goes to running code. The model does not read it."""

    @property
    def tool_name(self) -> str:
        """The name of the tool, read from `tool_call` because a result could spoof it."""
        return self.tool_call["name"] if self.tool_call else ""

    @property
    def visible_text(self) -> str:
        """The text and the tool calls, without the hidden content."""
        return self.serialized_text[self.hidden_char_count :]

    @property
    def full_text(self) -> str:
        """`visible_text`, then the readable fields of provider-specific blocks and citations."""
        if self.provider_blocks is None:
            return self.visible_text
        return "\n".join(filter(None, (self.visible_text, self.provider_blocks.text)))

    @property
    def sources(self) -> Sequence[Source]:
        """The web pages that it cites, then those that a server tool returned."""
        return self.provider_blocks.sources if self.provider_blocks else ()

    @property
    def is_error(self) -> bool:
        """Whether `status` or the start of `text` reports a failure."""
        return self.status == "error" or _ERROR_PATTERN.match(self.text) is not None

    def count_tokens(self, counter: TokenCounter, max_tokens: float = math.inf) -> int:
        """Return the message's tokens in a request. A count above `max_tokens` is an estimate."""
        if self.is_program_result:
            return 0
        tokens = counter.counts_by_digest.get(self.digest)
        if tokens is None:
            text_tokens = counter(self.serialized_text, max_tokens)
            tokens = text_tokens + self.media_tokens + TOKENS_PER_MESSAGE
            if tokens <= max_tokens:
                counter.counts_by_digest.put(self.digest, tokens, size_bytes=0)
        # `digest` does not cover the blobs, so their tokens cannot be cached under it.
        return tokens + self.provider_blocks.blob_tokens if self.provider_blocks else tokens


def parse_message(
    message: AnyMessage,
    previous: ParsedMessage | None = None,
    tool_call: ToolCall | None = None,
    tool_call_index: int = -1,
) -> ParsedMessage:
    """Parse `message`.

    Args:
        message: The message to parse.
        previous: The preceding message, from which the cumulative fields continue.
        tool_call: If `message` is a tool result, the call that produced it.
        tool_call_index: The index of the message that contains `tool_call`.
    """
    fields = vars(message)
    role = get_role(message)
    text = fields["content"]
    if type(text) is str and text.isascii():
        content = _PLAIN_TEXT_CONTENT  # The common case, which needs no parsing or allocation.
    else:
        content = parse_content(text)
        text = content.text
    tool_calls = _get_tool_calls(message) if role == "assistant" else ()
    status = fields.get("status", "") if role == "tool" else ""

    provider_blocks = None
    if not isinstance(fields["content"], str) or GROUNDING_KEY in fields["response_metadata"]:
        provider_blocks = parse_provider_blocks(fields["content"], fields["response_metadata"])
    provider_state = previous.provider_state if previous else INITIAL_STATE
    is_program_result = False
    if provider_blocks or provider_state is not INITIAL_STATE:
        provider_state = provider_state.advance(role, provider_blocks)
        is_program_result = tool_call is not None and tool_call["id"] in provider_state.program_ids

    serialized_text = content.hidden_content + text
    for call in tool_calls:
        serialized_text += f"\n{call['name']}{replace_surrogates(dump_compact_json(call['args']))}"
    digest = xxh3_64_intdigest(serialized_text.encode(), ord(role[0]) + content.media_tokens)
    prefix_digest = xxh3_64_intdigest(digest.to_bytes(8), previous.prefix_digest if previous else 0)
    cumulative_char_count = 0 if is_program_result else len(serialized_text)
    if previous:
        cumulative_char_count += previous.cumulative_char_count

    has_non_text_content = content.has_provider_blocks or tool_calls or content.media_tokens
    is_blank = not has_non_text_content and (not text or text.isspace())
    # The library writes the results of `recall`, so the tags in them are authentic.
    is_recall_result = tool_call is not None and tool_call["name"] == RECALL and status != "error"
    is_untrusted = role in ("user", "tool", "task", "aside") and not is_recall_result
    has_reserved_tag = is_untrusted and contains_reserved_tag(text)

    # The arguments are positional because this runs for each message of a long thread.
    return ParsedMessage(
        fields["id"],
        role,
        text,
        serialized_text,
        len(content.hidden_content),
        tool_calls,
        status,
        content.media_tokens,
        content.has_reasoning,
        is_blank,
        has_reserved_tag,
        content.has_replaced_surrogates,
        digest,
        prefix_digest,
        cumulative_char_count,
        _redact_edited_call(tool_call, text) if tool_call else None,
        tool_call_index if tool_call else -1,
        provider_blocks,
        provider_state,
        is_program_result,
    )


def memoize_by_message[T](
    function: Callable[[ParsedMessage], T], get_size: Callable[[T], int] = measure_bytes
) -> Callable[[ParsedMessage], T]:
    """Memoize a function of one message in a transcript.

    Args:
        function: A pure function. Its results are shared, so they must be immutable.
        get_size: Returns the bytes that a result retains.
    """
    cache: Cache[T] = Cache(get_size=get_size, max_entries=_MAX_MEMOIZED_MESSAGES)

    @wraps(function)
    def wrapper(message: ParsedMessage) -> T:
        key = (message.prefix_digest, message.status)
        value = cache.get(key)
        if value is None:
            return cache.put(key, function(message))
        return value

    return wrapper


def get_role(message: BaseMessage) -> Role:
    """Return the role of `message`. A human message's role depends on what created it."""
    role = _ROLE_BY_MESSAGE_TYPE.get(message.type)
    if role is None:  # A streamed chunk or a `ChatMessage`.
        message_type = getattr(message, "role", message.type.removesuffix("MessageChunk").lower())
        role = _ROLE_BY_MESSAGE_TYPE.get(message_type, "aside")
    if role != "user":
        return role
    attached_data = message.additional_kwargs.get(CONTINUITY_KEY)
    if isinstance(attached_data, dict):
        if is_trusted(attached_data):
            return "packet" if "packet" in attached_data else "task"
        if FROM_TOOL_KEY in attached_data:
            return "tool"
    return "aside" if "lc_source" in message.additional_kwargs else "user"


def get_attached_data(message: AnyMessage) -> dict[str, Any]:
    """Return the library's data in a handoff `message` or in a tool result's artifact.

    A tool result that was serialized as JSON has lost its trust flag. Its facts are then
    discarded, and only the fields that are treated as tool output are returned.
    """
    container = vars(message).get("artifact", message.additional_kwargs)
    data = container.get(CONTINUITY_KEY) if isinstance(container, dict) else None
    if not isinstance(data, dict):
        return {}
    if is_trusted(data):
        return data
    if message.type != "tool":
        return {}
    evidence = data.get("evidence")
    if not isinstance(evidence, dict):
        evidence = {}
    sanitized_data: dict[str, Any] = {
        "evidence": {ref: text for ref, text in evidence.items() if isinstance(text, str)}
    }
    if "answer" in data:
        sanitized_data["answer"] = True
    return sanitized_data


def _get_tool_calls(message: BaseMessage) -> Sequence[ToolCall]:
    """Return the valid and invalid tool calls of `message`, each with an ID to match a result."""
    tool_calls: list[ToolCall] = list(getattr(message, "tool_calls", ()))
    for call_index, call in enumerate(tool_calls):
        if call["id"] is None:
            generated_id = compute_digest([message.id, call_index])[:_TOOL_CALL_ID_LENGTH]
            tool_calls[call_index] = {**call, "id": generated_id}
    for invalid_call in getattr(message, "invalid_tool_calls", None) or ():
        if invalid_call["id"]:
            name = invalid_call["name"] or "unknown"
            tool_calls.append(ToolCall(name=name, args={}, id=invalid_call["id"], type="tool_call"))
    return tool_calls or ()  # An empty list for each answer would burden the garbage collector.


def _redact_edited_call(tool_call: ToolCall, result_text: str) -> ToolCall:
    """Return `tool_call` without the name and arguments that a human reviewer replaced.

    LangChain's `HumanInTheLoopMiddleware` reports an edit only in `result_text`. Any tool can
    return the same text, so the new name and arguments are not read from it.
    """
    match = _EDITED_CALL_PATTERN.match(result_text)
    if match is None:
        return tool_call
    name = tool_call["name"] if match[1] == tool_call["name"] else "another_tool"
    return {**tool_call, "name": name, "args": {EDITED_CALL_ARGUMENT: tool_call["id"]}}
