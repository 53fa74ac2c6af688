"""Counts the tokens of images, documents, audio and video from their pixels, pages or duration."""

import re
from base64 import b64decode
from collections.abc import Iterator
from io import BytesIO
from math import ceil
from typing import Any, NamedTuple

# Most agents never send a file.
lazy import imagesize
lazy from pypdf import PdfReader
lazy from tinytag import TinyTag

from langchain_continuity.cache import Cache
from langchain_continuity.messages.content import (
    estimate_media_tokens,
    get_block_type,
    get_media_blocks,
)

_AUDIO_TOKENS_PER_SECOND = 32
_VIDEO_TOKENS_PER_SECOND = 300
_TEXT_BYTES_PER_TOKEN = 3
_BASE64_CHARS_PER_BYTE = 4 / 3
_MAX_DATA_URL_HEADER_CHARS = 100
_PAYLOAD_KEYS = frozenset({"base64", "data", "bytes", "file_data"})
_FORMAT_KEYS = frozenset({"mime_type", "media_type", "format"})
_TEXT_FORMAT_PATTERN = re.compile(r"\b(?:text|json|xml|csv|txt|md|html)\b")


class MediaRates(NamedTuple):
    """How a model converts media to tokens. The defaults apply to an unknown model."""

    tokens_per_page: int = 2_300
    pixels_per_token: int = 28 * 28
    min_image_tokens: int = 256
    max_image_tokens: int = 1_600
    """The provider downscales a larger image to this number of tokens."""


class MediaPayload(NamedTuple):
    """The properties of an image or a file that a provider limits. Each is 0 if unknown."""

    byte_count: int
    """Its size in the request body."""
    is_image: bool
    longest_side: int
    """The larger of an image's width and height, in pixels."""


class _MediaSize(NamedTuple):
    """The size of a payload in one of three units. All fields are 0 if the size is unknown."""

    pixel_count: int = 0
    page_count: int = 0
    token_count: int = 0
    """For audio, video and text, whose rates are similar across providers."""
    longest_side: int = 0


_UNKNOWN_SIZE = _MediaSize()
_SIZE_CACHE: Cache[_MediaSize] = Cache(max_entries=10_000)


def count_media_tokens(content: str | list[Any], rates: MediaRates) -> int:
    """Return the tokens of all images and files in `content`, at `rates`."""
    return sum(_count_block_tokens(block, rates) for block in get_media_blocks(content))


def has_unknown_size(content: str | list[Any]) -> bool:
    """Return whether `content` has a file of unknown size. Images are bounded, so never count."""
    for block in get_media_blocks(content):
        type_description, size = _measure_block(block)
        if "image" not in type_description and size == _UNKNOWN_SIZE:
            return True
    return False


def measure_media_payload(block: dict[str, Any]) -> MediaPayload:
    """Return the size of the image or file in `block`."""
    type_description, size = _measure_block(block)
    byte_count = sum(
        len(value) if isinstance(value, str) else ceil(len(value) * _BASE64_CHARS_PER_BYTE)
        for _, value in _iter_string_fields(block)
    )
    return MediaPayload(byte_count, "image" in type_description, size.longest_side)


def _count_block_tokens(block: dict[str, Any], rates: MediaRates) -> int:
    type_description, size = _measure_block(block)
    if size.pixel_count:
        image_tokens = ceil(size.pixel_count / rates.pixels_per_token)
        return min(max(image_tokens, rates.min_image_tokens), rates.max_image_tokens)
    if size.page_count:
        return size.page_count * rates.tokens_per_page
    if size.token_count:
        return size.token_count
    # Media that is referenced by URL or ID is never fetched, so its size is unknown.
    if "image" in type_description:
        return min(estimate_media_tokens(block), rates.max_image_tokens)
    return estimate_media_tokens(block)


def _measure_block(block: dict[str, Any]) -> tuple[str, _MediaSize]:
    """Return the type description of `block` (its block type and MIME types) and its size."""
    type_description = get_block_type(block)
    payload: str | bytes = ""
    for key, value in _iter_string_fields(block):
        if isinstance(value, str) and value.startswith("data:"):
            data_url_header = value[:_MAX_DATA_URL_HEADER_CHARS].partition(",")[0]
            type_description += f" {data_url_header}"
            payload = value
        elif key in _PAYLOAD_KEYS:
            payload = value
        elif key in _FORMAT_KEYS:
            type_description += f" {value!s}"
    if not payload:
        return type_description, _UNKNOWN_SIZE
    cache_key = (type_description, hash(payload), len(payload))
    size = _SIZE_CACHE.get_or_compute(
        cache_key, lambda: _measure_payload(type_description, payload)
    )
    return type_description, size


def _iter_string_fields(block: dict[str, Any]) -> Iterator[tuple[str, str | bytes]]:
    """Yield the `str` and `bytes` fields of `block` at any depth, since formats nest them."""
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _iter_string_fields(value)
        elif isinstance(value, str | bytes):
            yield key, value


def _measure_payload(type_description: str, payload: str | bytes) -> _MediaSize:
    """Decode `payload`, which is raw bytes, base64 or a data URL, and return its size."""
    try:
        data = b64decode(payload.rpartition(",")[2]) if isinstance(payload, str) else payload
        if data.startswith(b"%PDF"):
            return _MediaSize(page_count=len(PdfReader(BytesIO(data)).pages))
        if "image" in type_description:
            width, height = imagesize.get(BytesIO(data))
            return _MediaSize(
                pixel_count=max(width, 0) * height, longest_side=max(width, height, 0)
            )
        if "audio" in type_description or "video" in type_description:
            seconds = TinyTag.get(file_obj=BytesIO(data), tags=False).duration or 0
            is_video = "video" in type_description
            tokens_per_second = _VIDEO_TOKENS_PER_SECOND if is_video else _AUDIO_TOKENS_PER_SECOND
            return _MediaSize(token_count=ceil(seconds * tokens_per_second))
    except ImportError:
        raise  # A lazy import failed, which says nothing about the file.
    except Exception:
        # The provider, not this library, decides whether a file is valid.
        return _UNKNOWN_SIZE
    if _TEXT_FORMAT_PATTERN.search(type_description):
        return _MediaSize(token_count=ceil(len(data) / _TEXT_BYTES_PER_TOKEN))
    return _UNKNOWN_SIZE
