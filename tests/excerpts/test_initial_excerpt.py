"""The excerpt of a large table or HTML page that is sent before any `recall` call."""

import json
import re

import pytest
from support.builders import FILLER

ORDERS = [
    {"id": f"A{n}", "amount": n * 337 % 1_009, "rating": 5 - n % 3, "took": f"{n * 7 % 900}ms"}
    for n in range(1_000)
]
ORDERS[400]["took"] = "2s"
IDS_BY_AMOUNT = [order["id"] for order in sorted(ORDERS, key=lambda order: -order["amount"])]
sync_only = pytest.mark.parametrize("mode", ["sync"])


def get_ids_under_heading(excerpt, heading):
    """Return the IDs of the rows that follow `heading` in `excerpt`."""
    rows = re.search(rf"{re.escape(heading)}.*:\n((?:#[0-9].*\n?)+)", excerpt)
    assert rows, excerpt
    return re.findall(r"\bA[0-9]+", rows[1])


def test_top_rows_by_field_are_labelled(start_with_result):
    excerpt = start_with_result(json.dumps(ORDERS), "top 5 by amount?").excerpt
    assert get_ids_under_heading(excerpt, "The 5 highest of all by amount") == IDS_BY_AMOUNT[:5]
    assert len(get_ids_under_heading(excerpt, "Some rows that resemble the request")) < 10


@sync_only
@pytest.mark.parametrize(
    ("question", "row_count"),
    [
        ("Which orders have the smallest amounts?", 10),
        ("Rank them by Amount and give me the first 12.", 12),
        ("Which are the cheapest ones?", 10),
        ("Quais são os 7 pedidos de maior valor?", 7),
        ("金额最高的5个订单", 5),
        ("amountの上位8件は?", 8),
        ("Pięć zamówień według amount", 5),
    ],
)
def test_highest_and_lowest_rows_are_shown_for_any_phrasing(start_with_result, question, row_count):
    excerpt = start_with_result(json.dumps(ORDERS), question, budget=32_000).excerpt
    assert (
        get_ids_under_heading(excerpt, f"The {row_count} highest of all by amount")
        == IDS_BY_AMOUNT[:row_count]
    )
    assert (
        get_ids_under_heading(excerpt, f"The {row_count} lowest of all by amount")
        == IDS_BY_AMOUNT[::-1][:row_count]
    )


def test_top_rows_sort_by_column_type_and_report_ties(start_with_result):
    assert (
        get_ids_under_heading(
            start_with_result(json.dumps(ORDERS), "What took most?").excerpt, "by took"
        )[0]
        == "A400"
    )
    excerpt = start_with_result(json.dumps(ORDERS), "top 5 by rating").excerpt
    assert "The 5 highest of all by rating (329 more tie with the last):" in excerpt


def test_top_rows_of_wide_table_drop_columns_to_fit(start_with_result):
    wide_orders = [order | {f"note{n}": FILLER for n in range(12)} for order in ORDERS]
    excerpt = start_with_result(json.dumps(wide_orders), "top 10 by amount", budget=8_000).excerpt
    assert get_ids_under_heading(excerpt, "The 10 highest of all by amount") == IDS_BY_AMOUNT[:10]


def test_rows_are_grouped_by_selection_reason(start_with_result):
    orders = [order | {"state": "lost" if n == 311 else "paid"} for n, order in enumerate(ORDERS)]
    excerpt = start_with_result(json.dumps(orders), "What about A137?").excerpt
    assert get_ids_under_heading(excerpt, "Some rows that resemble the request") == ["A137"]
    assert "A311" in get_ids_under_heading(excerpt, "Rows with a rare or outlying value")
    assert {"A0", "A999"} <= set(get_ids_under_heading(excerpt, "Rows from the start and the end"))
    assert "highest" not in excerpt


def test_overview_excludes_total_rows_and_version_columns_from_sums(start_with_result):
    rows = "".join(f"| A{n} | 3.{n % 14} | {n} |\n" for n in range(1_000))
    table = f"| id | v | eur |\n|---|---|---|\n{rows}| **Total** | | **499500** |"
    excerpt = start_with_result(table, "top 5 by eur").excerpt
    assert "| eur: min 0, max 999, sum 499500\n" in excerpt
    assert "| v: min" not in excerpt
    assert "Not counted, as totals: Total 499500" in excerpt
    assert get_ids_under_heading(excerpt, "highest of all by eur")[0] == "A999"


def make_html_page(middle, head=""):
    return f"<html>{head}<body>{f'<p>{FILLER}</p>' * 900}{middle}{f'<p>{FILLER}</p>' * 900}"


def test_link_retains_url(start_with_result):
    text = make_html_page(
        '<p>See the <a class="x" href="https://shop.example/returns">refund form</a>.</p>'
    )
    link = "See the [refund form](https://shop.example/returns)."
    assert link in start_with_result(text, "Where is the refund form?").excerpt
    assert link in start_with_result(text).call_recall(ref="m3", query="refund")
    session = start_with_result(text)
    result = session.call_recall(query="shop.example")
    assert "m3" in result
    assert (session.excerpt + result).count(link) == 1


def test_urls_do_not_affect_ranking_or_split_sentences(start_with_result):
    links = " ".join(f'<a href="/ferry/ferry/{"pier/" * 9}{n}">pier {n}</a>' for n in range(9))
    text = make_html_page(f"{f'<p>{links}</p>' * 50}<p>The ferry calls at {links} before noon.</p>")
    excerpt = start_with_result(text, "When is the ferry?", budget=6_000).excerpt
    assert re.search(r"The ferry calls at \[pier 0\]\(/ferry/.*8\) before noon", excerpt)


@sync_only
@pytest.mark.parametrize(
    ("markup", "link"),
    [
        ("<A\nHREF=/r>refund</A>", "[refund](/r)"),
        ("<a title='href=no' data-href=\"no\" href='/r'><b>refund</b> </a>x", "[refund](/r) x"),
        ('<a href="/r?a=1&amp;b=2&copy=3">refund</a>', "[refund](/r?a=1&b=2&copy=3)"),
        ('<a href="/my file.pdf"><h3>refund</h3><p>More</p></a>', "[refund](/my%20file.pdf)"),
        ('<base href="https://a.example/x/"><a href="r">refund', "[refund](https://a.example/x/r)"),
        ('<a href="#top">refund</a> <a href="javascript:go()">now</a>', "refund now"),
        (
            f'{"word " * 76}<a href="/{"a,b" * 200}">refund form</a>',
            f"[refund form](/{'a,b' * 200})",
        ),
    ],
    ids=["bare", "decoys", "ampersands", "card", "base", "no address", "long"],
)
def test_url_is_intact_for_any_anchor_markup(start_with_result, markup, link):
    session = start_with_result(make_html_page(f"<div>{markup}</div>"))
    assert link in session.call_recall(ref="m3", query="refund")


@pytest.mark.parametrize(
    "markup",
    [
        "<figcaption>Price 12</figcaption><footer>34 in stock</footer>",
        "<summary>Price 12</summary><x-stock>34 in stock</x-stock>",
        "<label>Price 12</label><button>34 in stock</button>",
    ],
)
def test_adjacent_elements_are_not_joined(start_with_result, markup):
    excerpt = start_with_result(make_html_page(markup), "What is the price and stock?").excerpt
    assert re.search(r"Price 12(\n\|)? 34 in stock", excerpt)


def test_preformatted_text_keeps_its_whitespace(start_with_result):
    code = "def refund(x):\n    if x < 1:\n\n\treturn  x"
    markup = code.replace("<", "&lt;").replace("if", '<span class="k">if</span>')
    session = start_with_result(make_html_page(f"<PRE>\n{markup}\n</PRE>"), "Show refund.")
    assert code.replace("\n", "\n| ") in session.excerpt
    assert code in session.call_recall(ref="m3:901-904")
