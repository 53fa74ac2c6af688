"""Builds images, and checks a request against Claude's limits on them."""

import base64
import struct
from functools import cache
from zlib import compress, crc32

from support.providers.protocols import require

_PNG_HEADER_BASE64_CHARS = 32


@cache
def make_png(width, height, padding=0):
    """Return a black PNG, enlarged by `padding` bytes in a private chunk."""

    def make_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", crc32(kind + data))

    header = make_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = make_chunk(b"IDAT", compress(bytes((width + 1) * height)))
    filler = make_chunk(b"paDd", bytes(padding)) if padding else b""
    return b"\x89PNG\r\n\x1a\n" + header + filler + pixels + make_chunk(b"IEND", b"")


@cache
def _encode_png(width, height, padding):
    return base64.b64encode(make_png(width, height, padding)).decode()


def make_image_block(width=1280, height=720, padding=0):
    data = _encode_png(width, height, padding)
    return {"type": "image", "base64": data, "mime_type": "image/png"}


def find_image_sizes(value):
    """Return the `(width, height)` of each base64 PNG in `value`, in any wire format."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [*find_image_sizes(item) for item in items]
    if not isinstance(value, str):
        return []
    start = value[:100].removeprefix("data:image/png;base64,")[:_PNG_HEADER_BASE64_CHARS]
    return [struct.unpack(">II", base64.b64decode(start)[16:])] if start.startswith("iVBOR") else []


def check_claude_images(body):
    sizes = find_image_sizes(body["messages"])
    max_count = 100 if "-4-5" in body["model"] else 600
    require(len(sizes) <= max_count, f"Too much media: {len(sizes)} images > {max_count}")
    longest_side = max(map(max, sizes), default=0)
    require(longest_side <= 8_000, "image dimensions exceed max allowed size: 8000 pixels")
    require(
        len(sizes) <= 20 or longest_side <= 2_000,
        "image dimensions exceed max allowed size for many-image requests: 2000 pixels",
    )
