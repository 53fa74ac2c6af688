"""Reduces a text to an excerpt within a token budget, with a notice of what is omitted."""

from collections.abc import Callable, Sequence

from langchain_continuity.excerpts.diff_excerpt import render_changed_files
from langchain_continuity.excerpts.document import Document, TruncatedDocument, read_document
from langchain_continuity.excerpts.hidden_fields import (
    render_matches_in_row,
)
from langchain_continuity.excerpts.line_ranges import PassageSelection, format_labelled_text
from langchain_continuity.excerpts.sql_tables import render_schema
from langchain_continuity.excerpts.table_excerpt import (
    can_show_surrounding_text,
    find_matching_rows,
    render_table_matches,
    render_table_overview,
)
from langchain_continuity.excerpts.text_excerpt import (
    find_matching_passages,
    render_text_matches,
    render_text_overview,
)
from langchain_continuity.search.bm25 import interleave_rankings
from langchain_continuity.text.markup import (
    RECALL,
    escape_reserved_tag,
    format_omission_notice,
    quote_lines,
    wrap_in_reserved_tag,
)
from langchain_continuity.text.serialization import replace_surrogates
from langchain_continuity.text.token_budget import TokenBudget, truncate_to_tokens
from langchain_continuity.text.tokens import TokenCounter

type Shrinker = Callable[[str, str, int], str]
"""Returns the text to show, given a result's text, the user's request and a token limit."""

_MAX_ATTEMPTS = 4
_NOTICE_TOKENS = 50
_MIN_CONTENT_TOKENS = 10
_SURROUNDING_TEXT_FRACTION = 0.35
_DEFAULT_RECALL_HINT = "for the rest"
_SQL_RECALL_HINT = f"to read or search it, or {RECALL}(sql=...) on all its rows"


def extract_excerpt(
    document: Document,
    queries: Sequence[str],
    token_budget: TokenBudget,
    *,
    matches_only: bool = False,
    semantic_ranking: Sequence[int] = (),
    allow_code_fence: bool = True,
) -> tuple[str, list[str]]:
    """Return a description of an excerpt of `document`, and the excerpt's escaped lines.

    Args:
        document: The table or text.
        queries: The texts to match, most important first.
        token_budget: The budget that the lines consume.
        matches_only: Whether to return only the matches, instead of an overview.
        semantic_ranking: The indexes of rows or passages by embedding similarity. They are
            interleaved with the lexical matches.
        allow_code_fence: If false, lines are quoted, so that they cannot even imitate the label
            of a document.
    """
    if table := document.table:
        matches = interleave_rankings(
            find_matching_rows(document, table, queries), semantic_ranking
        )
        extra_lines = []
        if matches:
            extra_lines += render_matches_in_row(table, matches[0], queries, token_budget)
        if matches_only or not can_show_surrounding_text(table, token_budget):
            fraction = _SURROUNDING_TEXT_FRACTION if matches else 2 * _SURROUNDING_TEXT_FRACTION
            extra_lines += _render_surrounding_matches(document, queries, token_budget, fraction)
        if matches_only:
            lines, row_count = render_table_matches(table, matches, token_budget)
        else:
            request = queries[0] if queries else ""
            lines, row_count = render_table_overview(table, matches, request, token_budget)
        lines += extra_lines
        description = f"{row_count} of {table.row_count:,} {table.title}"
    elif isinstance(document, TruncatedDocument) and not matches_only:
        lines = _render_head_and_tail(document, token_budget, allow_code_fence=allow_code_fence)
        description = f"its start and end ({document.parse_error})"
    else:
        matches = interleave_rankings(find_matching_passages(document, queries), semantic_ranking)
        lines = []
        if document.changed_files and not matches_only:
            lines += render_changed_files(document.changed_files, token_budget)
        selection = PassageSelection(document, token_budget, allow_code_fence=allow_code_fence)
        render = render_text_matches if matches_only else render_text_overview
        lines += render(selection, matches)
        line_count = document.line_numbers[-1] if document.line_numbers else 0
        noun = "line" if line_count == 1 else "lines"
        description = f"parts of {line_count:,} {noun} ({document.kind})"
    if not lines:
        return description, []
    # Lines that are safe on their own may spell the reserved tag once they are joined.
    return description, [escape_reserved_tag("\n".join(lines))]


def _render_surrounding_matches(
    document: Document, queries: Sequence[str], token_budget: TokenBudget, fraction: float
) -> list[str]:
    """Return the matches outside the table's rows, within `fraction` of the remaining tokens."""
    if not document.surrounding_document:
        return []
    trial_budget = TokenBudget(int(fraction * token_budget.remaining_tokens), token_budget.counter)
    description, matches = extract_excerpt(
        document.surrounding_document,
        queries,
        trial_budget,
        matches_only=True,
        allow_code_fence=False,
    )
    lines = [f"Matches beside the records, {description}:", *matches]
    return lines if matches and token_budget.try_consume("\n".join(lines)) else []


def _render_head_and_tail(
    document: TruncatedDocument, token_budget: TokenBudget, *, allow_code_fence: bool
) -> list[str]:
    max_tokens = token_budget.remaining_tokens // 2 - 10
    head = truncate_to_tokens(document.head, max_tokens, token_budget.counter)
    tail = truncate_to_tokens(document.tail[::-1], max_tokens, token_budget.counter)[::-1]
    return [
        format_labelled_text("start", head, allow_code_fence=allow_code_fence),
        format_labelled_text("end", tail, allow_code_fence=allow_code_fence),
    ]


def truncate_result(
    text: str,
    *,
    ref: str,
    queries: Sequence[str],
    max_tokens: int,
    counter: TokenCounter,
    custom_shrinker: Shrinker | None = None,
    semantic_ranking: Sequence[int] = (),
) -> tuple[str, str]:
    """Return the replacement for a tool result, and the reason to put in the report.

    Args:
        text: The full result.
        ref: The ref with which the model can recall `text`.
        queries: The texts to match, starting with the user's request.
        max_tokens: The limit for the replacement. If no excerpt fits, it is an omission notice.
        counter: Counts tokens.
        custom_shrinker: Replaces the built-in excerpt, unless it raises.
        semantic_ranking: See `extract_excerpt`.
    """
    custom_text = None
    failure_note = ""
    if custom_shrinker:
        try:
            custom_text = str(custom_shrinker(text, queries[0], max_tokens))
        except Exception as error:
            failure_note = f"; the custom shrinker raised {type(error).__name__}"

    content_tokens = max_tokens - _NOTICE_TOKENS
    for _ in range(_MAX_ATTEMPTS):
        if content_tokens < _MIN_CONTENT_TOKENS:
            break
        if custom_text is None:
            document = read_document(text)
            token_budget = TokenBudget(content_tokens, counter)
            lines = render_schema(document, ref, token_budget)
            hint = _SQL_RECALL_HINT if lines else _get_recall_hint(document, ref)
            description, excerpt_lines = extract_excerpt(
                document, queries, token_budget, semantic_ranking=semantic_ranking
            )
            lines += excerpt_lines
        else:
            quoted_text = quote_lines(custom_text[: 8 * content_tokens])
            lines = ["| " + truncate_to_tokens(quoted_text, content_tokens, counter)]
            description = "a digest"
            hint = _DEFAULT_RECALL_HINT
        notice = f'Shortened to {description}. Use {RECALL}(ref="{ref}") {hint}.'
        replacement = replace_surrogates(wrap_in_reserved_tag(notice, *lines))
        excess_tokens = counter(replacement) - max_tokens
        if excess_tokens <= 0:
            return replacement, f"shortened to {description}{failure_note}"
        margin = content_tokens // 20
        content_tokens = max(content_tokens - excess_tokens - margin, content_tokens // 3)
    return wrap_in_reserved_tag(format_omission_notice(ref)), "no room for any of it"


def _get_recall_hint(document: Document, ref: str) -> str:
    """Return the phrase that tells the model what `recall` can do with `document`."""
    hints = [_DEFAULT_RECALL_HINT]
    line_numbers = document.line_numbers
    if document.is_verbatim and len(line_numbers) > 1 and line_numbers[-1] > 1:
        hints.append(f'ref="{ref}:10-40" for lines')
    if document.table or document.changed_files:
        hints.append(f'sql="SELECT * FROM {ref}"')
    return ", or ".join(hints)
