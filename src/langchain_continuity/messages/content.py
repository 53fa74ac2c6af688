"""Parses and edits the content blocks of a message, in any provider's format."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from langchain_core.messages import AnyMessage

from langchain_continuity.text.serialization import dump_compact_json, replace_surrogates

_DEFAULT_IMAGE_TOKENS = 1_600
_BASE64_CHARS_PER_TOKEN = 64
_BLOB_THRESHOLD_CHARS = 1_000
"""A longer string that contains no space is treated as encoded data."""
_BLOB_BYTES_PER_TOKEN = 3
_ENCRYPTED_CHARS_PER_TOKEN = 4
_ENCODED_MEDIA_PATTERN = re.compile(r"data:|iVBOR|/9j/|R0lGOD|UklGR|JVBER")
"""The start of a data URL, or of a PNG, JPEG, GIF, RIFF or PDF file in base64."""

_IMAGE_TYPES = frozenset({"image", "image_url", "input_image"})
_FILE_TYPES = frozenset(
    {"file", "input_file", "document", "audio", "input_audio", "video", "media", "text-plain"}
)
_MEDIA_TYPES = _IMAGE_TYPES | _FILE_TYPES
_TEXT_TYPES = frozenset({"text", "input_text", "output_text", "text-plain"})
_TOOL_CALL_TYPES = frozenset(
    {"tool_use", "tool_call", "function_call", "invalid_tool_call", "tool_call_chunk"}
)
_REASONING_TYPES = frozenset({"thinking", "redacted_thinking", "reasoning", "reasoning_content"})

CACHE_CONTROL = "cache_control"
PROMPT_CACHE_BREAKPOINT = "prompt_cache_breakpoint"
CACHE_POINT = "cachePoint"
CACHE_BREAKPOINT_KEYS = (CACHE_CONTROL, PROMPT_CACHE_BREAKPOINT, CACHE_POINT)
"""The keys of a cache breakpoint for Claude, OpenAI and Bedrock's Converse API, respectively."""

_STANDARD_TYPES = _MEDIA_TYPES | _REASONING_TYPES | _TOOL_CALL_TYPES | {CACHE_POINT}


class ParsedContent(NamedTuple):
    """The content of a message, independent of the provider's format."""

    text: str
    hidden_content: str = ""
    """The text that is sent in addition to `text`: reasoning and provider-specific blocks."""
    media_tokens: int = 0
    """An estimate for images and files. The renderer measures those that are sent."""
    has_reasoning: bool = False
    has_provider_blocks: bool = False
    """Whether any block is provider-specific, such as the result of a server-side tool."""
    has_replaced_surrogates: bool = False
    """Whether lone surrogates, which no client can encode, were replaced in `text`."""


def parse_content(content: str | list[Any]) -> ParsedContent:
    """Split the `content` of a message into visible text, hidden content and media."""
    if isinstance(content, str):
        encodable_text = replace_surrogates(content)
        return ParsedContent(encodable_text, has_replaced_surrogates=encodable_text is not content)
    texts = []
    hidden_texts = []
    media_tokens = 0
    has_reasoning = False
    has_provider_blocks = False
    for block in content:
        block_type = get_block_type(block)
        block_text = _get_block_text(block)
        if block_text is not None:
            texts.append(block_text)
        elif block_type in _MEDIA_TYPES:
            media_tokens += estimate_media_tokens(block)
        elif block_type in _REASONING_TYPES:
            has_reasoning = True
            hidden_texts.append(str(block.get(block_type) or block.get("summary") or ""))
        elif block_type not in _STANDARD_TYPES:
            has_provider_blocks = True
            hidden_texts.append(dump_compact_json(_strip_blobs(block)))
            if "image" in block_type:
                media_tokens += _DEFAULT_IMAGE_TOKENS
    text = "\n".join(texts)
    encodable_text = replace_surrogates(text)
    return ParsedContent(
        text=encodable_text,
        hidden_content=replace_surrogates("".join(hidden_texts)),
        media_tokens=media_tokens,
        has_reasoning=has_reasoning,
        has_provider_blocks=has_provider_blocks,
        has_replaced_surrogates=encodable_text is not text,
    )


def estimate_media_tokens(block: Any) -> int:
    """Estimate the tokens of an image or file `block` without decoding its payload."""
    if get_block_type(block) not in _FILE_TYPES:
        return _DEFAULT_IMAGE_TOKENS
    payload_tokens = _get_max_string_length(block) // _BASE64_CHARS_PER_TOKEN
    return max(_DEFAULT_IMAGE_TOKENS, payload_tokens)


def get_block_type(block: Any) -> str:
    """Return the type of `block`, unwrapping LangChain's `non_standard` blocks."""
    if not isinstance(block, dict):
        return "text"
    if block.get("type") == "non_standard":
        return get_block_type(block.get("value", {}))
    # A Bedrock block has no `type`. Its only key names the type.
    return str(block.get("type") or next(iter(block), ""))


def unwrap_block(block: dict[str, Any]) -> dict[str, Any]:
    """Return the provider's own block if `block` is a `non_standard` wrapper, else `block`."""
    value = block.get("value")
    return value if block.get("type") == "non_standard" and isinstance(value, dict) else block


def is_provider_block(block: Any) -> bool:
    """Return whether `block` is not text, media, reasoning, a tool call or a breakpoint."""
    return _get_block_text(block) is None and get_block_type(block) not in _STANDARD_TYPES


def is_media_block(block: Any) -> bool:
    """Return whether `block` is an image or a file, other than a document with inline text."""
    return get_block_type(block) in _MEDIA_TYPES and _get_block_text(block) is None


def estimate_blob_tokens(value: Any, key: str = "") -> int:
    """Estimate, erring high, the tokens of the blobs that `parse_content` omits from `value`.

    Args:
        value: A provider-specific block, or a value nested in one.
        key: The key of `value` in its parent.
    """
    if isinstance(value, dict):
        if not key and "image" in get_block_type(value):
            return 0  # It is counted as an image.
        return sum(estimate_blob_tokens(item, str(name)) for name, item in value.items())
    if isinstance(value, list):
        return sum(estimate_blob_tokens(item, key) for item in value)
    if not _is_blob(value):
        return 0
    if isinstance(value, bytes) or _ENCODED_MEDIA_PATTERN.match(value):
        return max(_DEFAULT_IMAGE_TOKENS, len(value) // _BASE64_CHARS_PER_TOKEN)
    if "encrypted" in key:  # The provider decrypts it, and bills the plaintext.
        return len(value) // _ENCRYPTED_CHARS_PER_TOKEN
    return len(value.encode(errors="replace")) // _BLOB_BYTES_PER_TOKEN


def get_reasoning_blocks(message: AnyMessage) -> list[Any]:
    """Return the reasoning blocks of `message`."""
    return [block for block in message.content if get_block_type(block) in _REASONING_TYPES]


def strip_reasoning_blocks(message: AnyMessage) -> AnyMessage:
    """Return `message` without its reasoning blocks."""
    return remove_blocks(message, lambda block: get_block_type(block) in _REASONING_TYPES)


def remove_blocks(message: AnyMessage, is_removed: Callable[[Any], bool]) -> AnyMessage:
    """Return `message` without the blocks for which `is_removed` is true."""
    if isinstance(message.content, str):
        return message
    content = [block for block in message.content if not is_removed(block)]
    return message.model_copy(update={"content": content or ""})


def get_media_blocks(content: str | list[Any]) -> list[Any]:
    """Return the image and file blocks of `content`, except documents with inline text."""
    if isinstance(content, str):
        return []
    return list(filter(is_media_block, content))


def replace_text(message: AnyMessage, text: str, *, keep_media: bool = True) -> AnyMessage:
    """Return a copy of `message` with `text` as its text.

    The copy keeps the provider-specific blocks and the cache breakpoint.

    Args:
        message: The message to copy. Fields other than `content` are unchanged.
        text: The replacement text.
        keep_media: Whether the image and file blocks follow `text` in the copy.
    """
    if isinstance(message.content, str):
        return message.model_copy(update={"content": text})
    trailing_blocks: list[Any] = [
        block
        for block in message.content
        if is_provider_block(block) or (keep_media and is_media_block(block))
    ]
    breakpoints = {
        key: block[key]
        for block in message.content
        if isinstance(block, dict) and block not in trailing_blocks
        for key in CACHE_BREAKPOINT_KEYS
        if key in block
    }
    if CACHE_POINT in breakpoints:
        # A `cachePoint` is a separate block, not a key of the text block.
        trailing_blocks.append({CACHE_POINT: breakpoints.pop(CACHE_POINT)})
    if not trailing_blocks and not breakpoints:
        return message.model_copy(update={"content": text})
    text_block = {"type": "text", "text": text, **breakpoints}
    return message.model_copy(update={"content": [text_block, *trailing_blocks]})


def normalize_blocks(content: str | list[Any]) -> list[Any]:
    """Return `content` as a list of blocks, with each string converted to a text block."""
    items = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]


def _get_block_text(block: Any) -> str | None:
    """Return the text of a text block or of a document with inline text, otherwise None."""
    if not isinstance(block, dict):
        return str(block)
    source = block.get("source")
    if isinstance(source, dict) and source.get("type") == "text":
        return str(source.get("data", ""))
    if block.get("type") == "text-plain" and "text" not in block and "source_type" not in block:
        return None  # The file is given by ID, by URL or in base64.
    block_type = block.get("type", get_block_type(block))
    if block_type in _TEXT_TYPES or block.get("source_type") == "text":
        return str(block.get("text") or block.get("url") or "")
    return None


def _get_max_string_length(value: Any) -> int:
    """Return the length of the longest `str` or `bytes` in `value`, searching nested dicts."""
    if isinstance(value, dict):
        return max(map(_get_max_string_length, value.values()), default=0)
    return len(value) if isinstance(value, str | bytes) else 0


def _strip_blobs(value: Any) -> Any:
    """Return `value` with encrypted and base64 payloads emptied. See `estimate_blob_tokens`."""
    if isinstance(value, dict):
        return {key: _strip_blobs(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strip_blobs(item) for item in value]
    return "" if _is_blob(value) else value


def _is_blob(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) > _BLOB_THRESHOLD_CHARS and " " not in value
    return isinstance(value, bytes)
