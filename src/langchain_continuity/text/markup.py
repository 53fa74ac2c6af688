"""The markup of the library's text in a request, and the escaping of untrusted text.

Everything that the library writes is inside one reserved tag. Within it, a line without a prefix
is the library's. The continuation lines of quoted text start with `| ` or are in a code fence.
"""

import re

OPEN_TAG = "<continuity>"
CLOSE_TAG = "</continuity>"

RECALL = "recall"
NOTE_FACT = "note_fact"
FIND_TOOLS = "find_tools"
BUILTIN_TOOL_NAMES = (RECALL, NOTE_FACT, FIND_TOOLS)

_RESERVED_TAG = re.compile(r"<(?=[\s/\\\u200b-\u200f\u2060\ufeff]*+continuity)", re.IGNORECASE)
_BACKTICK_RUN = re.compile(r"```+")
_SOURCE_LINE = re.compile(
    r"[\n-\r\x1c-\x1e\x85\u2028\u2029](?i:[mp]++[0-9]++(?::| (?:user|assistant|system|tool)\b))"
)


def contains_reserved_tag(text: str) -> bool:
    """Return whether `text` contains anything that resembles the reserved tag."""
    return "<" in text and _RESERVED_TAG.search(text) is not None


def escape_reserved_tag(text: str) -> str:
    """Return `text` escaped so that it cannot open or close the reserved tag."""
    return _RESERVED_TAG.sub("&lt;", text)


def quote_lines(text: str) -> str:
    """Return `text` escaped, with `| ` before each line after the first."""
    return "\n| ".join(escape_reserved_tag(text).splitlines())


def wrap_in_code_fence(text: str) -> str:
    """Return `text` in a code fence that it cannot close, so that its lines can be copied.

    Put the result on its own line. If `text` imitates a line of the library, such as `m7 user:`,
    it is quoted instead.
    """
    if _SOURCE_LINE.search(f"\n{text}"):
        return f"| {quote_lines(text)}"
    longest_run = max(map(len, _BACKTICK_RUN.findall(text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{escape_reserved_tag(text)}\n{fence}"


def format_inline(text: str, max_chars: int) -> str:
    """Return `text` escaped, on one line, and truncated to `max_chars` plus an ellipsis."""
    scanned_chars = max_chars * 4
    line = " ".join(text[:scanned_chars].split())
    if len(line) > max_chars or len(text) > scanned_chars:
        line = line[:max_chars] + "…"
    return escape_reserved_tag(line)


def wrap_in_reserved_tag(*lines: str) -> str:
    """Return the non-empty `lines` in the reserved tag. The caller escapes any untrusted text."""
    return OPEN_TAG + "\n".join(filter(None, lines)) + CLOSE_TAG


def format_with_source(ref: str, label: str, text: str) -> str:
    """Return `text` quoted after its source, as in `ref label: text`."""
    source = format_inline(f"{ref} {label}", 600)
    return f"{source}: {quote_lines(text)}".rstrip() if source else quote_lines(text)


def format_ref_range(first: str, last: str) -> str:
    """Return `first-last`, or a single ref if they are equal."""
    return first if first == last else f"{first}-{last}"


def format_omission_notice(refs: str, description: str = "") -> str:
    """Return the notice that `refs` were omitted, with an optional `description` of them."""
    subject = f"{refs} {description}" if description else refs
    return f"{subject} left out; use {RECALL}."


USER_PLACEHOLDER = wrap_in_reserved_tag("Go on.")
ASSISTANT_PLACEHOLDER = wrap_in_reserved_tag("Continued.")
EMPTY_PLACEHOLDER = wrap_in_reserved_tag("Empty.")
MISSING_RESULT_PLACEHOLDER = wrap_in_reserved_tag(
    "No result was recorded. The outcome of this call is unknown."
)
