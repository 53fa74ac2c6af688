"""Extracts the visible text of an HTML page, with each link as `[label](url)`.

No tree is built: the standard's tree construction is quadratic on deep or unbalanced markup.
"""

import re
from contextlib import suppress
from html import unescape
from typing import Any
from urllib.parse import urljoin

_PAGE_START_TAG = re.compile(r"<(?:!doctype html|html|body)\b", re.IGNORECASE)
_COMMON_END_TAG = re.compile(r"</(?:div|p|li|td|span|a|h[1-6])>", re.IGNORECASE)

# Sentinel characters, which replace tags in the intermediate text.
_BLOCK_BREAK = "\u2029"
_URL_START = "\x01"
_LABEL_START = "\x02"
_LINK_END = "\x03"
# Inside `pre`, these stand for the whitespace that must not be collapsed.
_WHITESPACE_TO_SENTINEL = str.maketrans(" \xa0\t\n", "\x04\x04\x05\x06", "\r")
_SENTINEL_TO_WHITESPACE = str.maketrans("\x04\x05\x06", " \t\n")
_SENTINEL = re.compile("[\x01-\x06]")

# Any other element, such as a custom one, separates blocks: joined texts could form a new number.
_INLINE_TAGS = (
    "a abbr b bdi bdo big cite code data del dfn em font i ins kbd mark nobr q rb rp rt ruby s "
    "samp small span strike strong sub sup time tt u var wbr"
)
_SPACED_TAGS = "button img input label meter output progress select textarea"
_TAG_REPLACEMENTS = frozendict(
    {
        **{slash + name: "" for name in _INLINE_TAGS.split() for slash in ("", "/")},
        **{slash + name: " " for name in _SPACED_TAGS.split() for slash in ("", "/")},
        **dict.fromkeys(("", "/td", "/th"), ""),
        **dict.fromkeys(("td", "th"), " | "),
        "/a": _LINK_END,
    }
)
# Anything unclosed matches to the end of the input, so that no part of it is scanned twice.
_ATTRIBUTES = r"""[^>=]*+(?:=\s*+(?:"[^"]*+"?|'[^']*+'?)?[^>=]*+)*+>?"""
_INVISIBLE_ELEMENT = "|".join(
    rf"{name}(?![\w-]){_ATTRIBUTES}(?:(?<=/>)|.*?(?:</{name}\s*>|\Z))"
    for name in ("script", "style", "noscript", "template", "svg")
)
# Group 1 is an `a` or `base` tag with its attributes. Group 2 is the name of any other tag.
_MARKUP = re.compile(
    rf"<(?:(?=[sStTnN])(?i:{_INVISIBLE_ELEMENT})|((?i:a|base)\s{_ATTRIBUTES})"
    rf"|(/?[A-Za-z][\w-]*+){_ATTRIBUTES}"
    r"|!--.*?(?:-->|\Z)|[!?][^>]*+>?)",
    re.DOTALL,
)
_PREFORMATTED = re.compile(
    rf"(<pre(?![\w-]){_ATTRIBUTES})(.*?)(?=</pre\s*>|</script\s*>|\Z)", re.DOTALL | re.IGNORECASE
)
_TAG = re.compile(rf"(</?[A-Za-z!]{_ATTRIBUTES})")
_SPACE_REFERENCE = re.compile(r"&(?:nbsp|#32|#160);")
# `unescape` would raise, because Python refuses to parse an integer of thousands of digits.
_OVERLONG_CHAR_REFERENCE = re.compile(r"&#[0-9]{9,}")
_HREF = re.compile(
    r"""\w++(?:[\s/]*+(?!href\s*=)[^\s=>/]++(?:\s*+=\s*+(?:"[^"]*+"|'[^']*+'|[^\s>]*+))?)*+"""
    r"""\s*+href\s*=\s*(?:"([^"]*+)"|'([^']*+)'|([^\s>]*+))""",
    re.IGNORECASE,
)
_IGNORED_URL = re.compile(r"#(?![/!])|javascript:|data:|$|.{2001}", re.IGNORECASE)
# In a URL, &copy=2 is a query parameter and not a character reference.
_BARE_AMPERSAND = re.compile(r"&(?!#?\w+;)")
# A link that spans several blocks is labelled by the first.
_LINK = re.compile(
    rf"{_URL_START}([^{_LABEL_START}]*+){_LABEL_START}"
    rf"(\s*+)([^{_URL_START}{_LINK_END}{_BLOCK_BREAK}]{{0,250}}+)"
)


def is_html(text: str) -> bool:
    """Return whether `text` starts like an HTML page or fragment."""
    start = text[:4_000].lstrip()
    if not start.startswith("<"):
        return False
    return bool(_PAGE_START_TAG.search(start)) or len(_COMMON_END_TAG.findall(start)) > 2


def extract_page_text(html: str) -> str:
    """Return the visible text of `html`, with one line per block element."""
    html = _SENTINEL.sub("", html)
    html = _PREFORMATTED.sub(_protect_whitespace, html)

    parts = _split_markup(html)
    link_tags = parts[1::3]
    tag_names = parts[2::3]
    replacements = {
        name: _TAG_REPLACEMENTS.get((name or "").lower(), _BLOCK_BREAK) for name in set(tag_names)
    }
    parts[1::3] = map(_build_link_replacements(link_tags).__getitem__, link_tags)
    parts[2::3] = map(replacements.__getitem__, tag_names)

    text = _LINK.sub(_format_link, "".join(parts)).replace(_LINK_END, "")
    text = unescape(_OVERLONG_CHAR_REFERENCE.sub("\ufffd", text))
    blocks = filter(None, text.split(_BLOCK_BREAK))
    lines = map(" ".join, map(str.split, blocks))
    text = "\n".join(filter(None, lines)).removeprefix("| ").replace("\n| ", "\n")
    return text.translate(_SENTINEL_TO_WHITESPACE) if _SENTINEL.search(text) else text


def _split_markup(html: str) -> list[Any]:
    """Return text, group 1, group 2 and so on. `_MARKUP.split` would hold the GIL until its end."""
    parts: list[str | None] = []
    offset = 0
    for match in _MARKUP.finditer(html):
        parts.append(html[offset : match.start()])
        parts += match.groups()
        offset = match.end()
    return [*parts, html[offset:]]


def _protect_whitespace(match: re.Match[str]) -> str:
    """Return a `_PREFORMATTED` match with sentinels for the whitespace outside its tags."""
    start_tag, content = match.groups()
    parts = _TAG.split(_SPACE_REFERENCE.sub(" ", content.strip("\r\n")))
    parts[::2] = [part.translate(_WHITESPACE_TO_SENTINEL) for part in parts[::2]]
    return start_tag + "".join(parts)


def _extract_href(tag: str) -> str:
    """Return the URL of `tag`, escaped for `unescape`, or an empty string if it is ignored."""
    match = _HREF.match(tag)
    if not match:
        return ""
    url = match[match.lastindex or 0].strip()
    url = re.sub(r"[\t\r\n\u2029]", "", url).replace(" ", "%20")
    return "" if _IGNORED_URL.match(url) else _BARE_AMPERSAND.sub("&amp;", url)


def _build_link_replacements(tags: list[str | None]) -> dict[str | None, str]:
    """Return the replacement for each of `tags`: an `a` tag's URL in sentinels, or else nothing."""
    urls_by_tag = {tag: _extract_href(tag) for tag in dict.fromkeys(tags) if tag}
    base_url = next((url for tag, url in urls_by_tag.items() if tag[0] in "bB"), "")
    replacements: dict[str | None, str] = dict.fromkeys(tags, "")
    for tag, url in urls_by_tag.items():
        if url and tag[0] in "aA":
            with suppress(ValueError):  # a malformed URL is left unchanged
                url = urljoin(base_url, url) if base_url else url
            replacements[tag] = _URL_START + url + _LABEL_START
    return replacements


def _format_link(match: re.Match[str]) -> str:
    url, leading_space, content = match.groups()
    label = content.rstrip()
    trailing_space = content[len(label) :]
    return f"{leading_space}[{label}]({url}){trailing_space}"
