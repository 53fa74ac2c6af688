"""Renders an evaluation as one HTML page, which has no script and loads nothing."""

from collections.abc import Iterable, Sequence
from html import escape
from string.templatelib import Template
from typing import NamedTuple

from langchain_continuity.devtools.evaluation.prompts import Question, find_quote
from langchain_continuity.text.serialization import replace_surrogates

_CONTEXT_CHARS = 400
"""The characters of the source that are shown on each side of the quote."""

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Context evaluation</title>
<style>
:root { color-scheme: light dark; --border: light-dark(#dfe3e9, #333a45); }
body { margin: 0 auto; padding: 20px; max-width: 960px; font: 14px/1.45 system-ui, sans-serif; }
h1 { margin: 0; font-size: 20px; }
h2 { margin-top: 28px; font-size: 17px; }
h3 { margin: 0; font-size: 15px; }
p { margin: 6px 0; }
table { width: 100%; margin: 10px 0; border-collapse: collapse; }
th, td { padding: 4px 8px; border-bottom: 1px solid var(--border); vertical-align: top; }
th { text-align: left; white-space: pre; }
#summary td, #summary thead th { text-align: right; font-variant-numeric: tabular-nums; }
#summary thead th { white-space: normal; }
article { margin: 14px 0; padding: 14px; border: 1px solid var(--border); border-radius: 8px; }
article td:last-child { width: 100%; }
h3, p, pre, article td:last-child { white-space: pre-wrap; overflow-wrap: anywhere; }
pre { margin: 0; padding: 8px; background: light-dark(#f5f6f8, #1d2128); border-radius: 6px; }
mark { background: light-dark(#ffe58a, #6b5710); color: inherit; }
.note { color: light-dark(#5f6b7c, #9aa5b4); }
.correct { color: light-dark(#1a7f55, #5fd0a0); }
.partial, .unknown { color: light-dark(#a86400, #f0b454); }
.wrong { color: light-dark(#c62f3b, #ff7d86); }
</style>
"""


class LostAnswerView(NamedTuple):
    """What the page shows for one lost answer."""

    thread: str
    question: Question
    source_role: str
    source_text: str
    answers: Sequence[tuple[str, str, str]]
    """The condition's label, the grade and the text of each answer."""


def render_page(
    heading: str,
    table: Sequence[Sequence[str]],
    lost_answers: Sequence[LostAnswerView],
    notes: Sequence[str],
) -> str:
    """Return the HTML document. The first row and the first column of `table` are headers."""
    header_cells = [t"<th>{cell}</th>" for cell in table[0]]
    rows = [
        t"<tr><th>{label}</th>{[t'<td>{cell}</td>' for cell in cells]}</tr>"
        for label, *cells in table[1:]
    ]
    paragraphs = [t'<p class="note">{note}</p>' for note in notes]
    articles = list(map(_build_article, lost_answers)) or [t"<p>No answer was lost.</p>"]
    body = t"""<h1>Context evaluation</h1><p>{heading}</p>
<table id="summary"><thead><tr>{header_cells}</tr></thead><tbody>{rows}</tbody></table>
{paragraphs}<h2>Lost answers</h2>{articles}"""
    return _HEAD + replace_surrogates(_render_template(body))


def _build_article(view: LostAnswerView) -> Template:
    question = view.question
    rows = [
        t'<tr><th>{label}</th><td class="{grade}">{grade}</td><td>{text}</td></tr>'
        for label, grade, text in view.answers
    ]
    return t"""<article><h3>{question.question}</h3>
<p><b>Reference:</b> {question.answer}</p><table>{rows}</table>
<p class="note">Source: m{question.source} ({view.source_role}) of thread {view.thread}. \
Kind: {question.kind}.</p>
<pre>{_build_excerpt(view.source_text, question.quote)}</pre></article>"""


def _build_excerpt(text: str, quote: str) -> Template:
    match = find_quote(text, quote)
    assert match, "`generate_questions` returns only quotes that are in their source."
    before, after = text[: match.start()], text[match.end() :]
    if len(before) > _CONTEXT_CHARS:
        before = f"…{before[-_CONTEXT_CHARS:]}"
    if len(after) > _CONTEXT_CHARS:
        after = f"{after[:_CONTEXT_CHARS]}…"
    return t"{before}<mark>{match[0]}</mark>{after}"


def _render_template(value: object) -> str:
    """Return `value` as HTML. Only the literal parts of a template are not escaped."""
    if isinstance(value, Template):
        parts: Iterable[str] = (
            part if isinstance(part, str) else _render_template(part.value) for part in value
        )
        return "".join(parts)
    if isinstance(value, list):
        return "".join(map(_render_template, value))
    return escape(str(value))
