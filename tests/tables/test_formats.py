"""Tables in every format and dialect: their excerpts, and the aggregates from `recall`."""

import csv
import io
import json
import unicodedata
from datetime import date
from decimal import Decimal

import pytest
from support.tool_results import get_rows

ORDERS = [
    {
        "order": f"A{n:03}",
        "customer": ("José Silva", "Müller, K.", "O'Neil")[n % 3],
        "status": "lost" if n == 311 else "paid" if n % 25 else "failed",
        "amount": 1000.25 + n,
        "day": f"2026-03-{n % 28 + 1:02}",
    }
    for n in range(500)
]
SUM_QUERY = "SELECT count(*), sum(amount) FROM m3"
COLUMN_NAMES = list(ORDERS[0])
ROWS = [list(order.values()) for order in ORDERS]


def make_csv(separator=",", format_amount=str, format_day=str, rows=ROWS, line_ending="\n"):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator="\n")
    writer.writerow(COLUMN_NAMES)
    for row in rows:
        writer.writerow([*row[:3], format_amount(row[3]), format_day(row[4])])
    return buffer.getvalue().replace("\n", line_ending)


def format_european(amount):
    return f"{amount:,.2f}".translate(str.maketrans(",.", ".,"))


def make_csv_with_line(index, line):
    lines = make_csv().splitlines()
    return "\n".join([*lines[:index], line, *lines[index:]])


def make_text_blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


FORMATS = {
    "json": json.dumps(ORDERS),
    "nested json": json.dumps({"data": {"page": 1, "orders": ORDERS}}, indent=1),
    "keyed json": json.dumps({order["order"]: order for order in ORDERS}),
    "json pages": json.dumps([{"page": n, "items": ORDERS[n::2]} for n in (0, 1)]),
    "json rows under names": json.dumps([COLUMN_NAMES, *([str(c) for c in row] for row in ROWS)]),
    "json rows beside names": json.dumps({"columns": COLUMN_NAMES, "rows": ROWS}),
    "json columns": json.dumps({name: [order[name] for order in ORDERS] for name in COLUMN_NAMES}),
    "data frame": json.dumps(
        {k: dict(enumerate(order[k] for order in ORDERS)) for k in COLUMN_NAMES}
    ),
    "json in a string": json.dumps({"result": json.dumps(ORDERS)}),
    "json in a sentence": f"Found 500 orders: {json.dumps(ORDERS)}\nThat is all.",
    "json lines": "\ufeff" + "\r\n\r\n".join(map(json.dumps, ORDERS)),
    "repr": repr(
        [
            order | {"amount": Decimal(order["amount"]), "day": date.fromisoformat(order["day"])}
            for order in ORDERS
        ]
    ),
    "mcp blocks": make_text_blocks(*map(json.dumps, ORDERS)),
    "mcp pages": make_text_blocks(json.dumps(ORDERS[:250]), json.dumps(ORDERS[250:])),
    "mcp as text": json.dumps({"content": make_text_blocks(make_csv())}),
    "csv": make_csv(),
    "excel": "\ufeffsep=;\r\n" + make_csv(";", format_european, line_ending="\r\n"),
    "old mac": make_csv(line_ending="\r"),
    "tabs": make_csv("\t", "${:,.2f}".format),
    "markdown": "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [COLUMN_NAMES, ["---"] * 5, *ROWS]
    ),
    "fenced": f"```csv\n{make_csv()}```\n",
    "title and empty rows": "Orders,,,,\nExported,2026-04-01\n,,,,\n"
    + make_csv(line_ending="\n,,,,\n\n"),
    "total and note": make_csv() + "Total,,,624875.00,\nPrinted by the back office\n",
    "subtotal": make_csv_with_line(200, "Subtotal,,,218950.75,"),
    "repeated header": make_csv_with_line(200, ",".join(COLUMN_NAMES)),
    "comment rows": make_csv_with_line(200, "## second shop\n# since March,,,,"),
    "gaps and a repeated header": make_csv_with_line(300, "\n\n" + ",".join(COLUMN_NAMES)).replace(
        "A100", "\nA100"
    ),
    "units row": make_csv_with_line(1, ",,,USD,"),
    "group titles": make_csv_with_line(0, "Who,,What,,"),
    "day first": make_csv(format_day=lambda day: f"{date.fromisoformat(day):%d/%m/%Y}"),
    "month names": make_csv(format_day=lambda day: f"{date.fromisoformat(day):%b %d, %Y} 9:05 PM"),
    "split accents": unicodedata.normalize("NFD", make_csv()),
}


# Parsing has no async code path, so the long parameter lists run in sync mode only.
sync_only = pytest.mark.parametrize("mode", ["sync"])


@sync_only
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_counted_and_summed_exactly(start_with_result, name):
    session = start_with_result(FORMATS[name], "What about order A137?")
    assert " of 500 " in session.excerpt
    assert "A137 | O'Neil | paid" in session.excerpt
    assert "paid ×479, failed ×20, lost ×1" in session.excerpt
    assert "sum 624875.00" in session.excerpt
    customers = "'José Silva', 'O''Neil', 'Müller, K.'"
    condition = f"status = 'failed' AND day >= '2026-03-01' AND customer IN ({customers})"
    assert session.select_rows(f"{SUM_QUERY} WHERE {condition}") == ["20 | 24755"]


@sync_only
@pytest.mark.parametrize("number", ["4000", "6000", "6001", "9999"])
def test_number_query_does_not_match_longer_numbers(start_with_result, number):
    text = "n,twice\n" + "".join(f"{n},7{n}7\n" for n in range(4_000, 10_000))
    rows = start_with_result(text).call_recall(ref="m3", query=number).splitlines()[2:]
    assert rows == [f"#{int(number) - 3_999} {number} | 7{number}7</continuity>"]


def test_first_row_is_data_when_its_values_repeat(start_with_result):
    text = "".join(f"apt\tlib{n}\tv{n}b\n" for n in range(900))
    sql = "SELECT count(*) FROM m3 WHERE column1 = 'apt'"
    assert start_with_result(text).select_rows(sql) == ["900"]


@sync_only
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("gap", [[""], [",,,,", "Refunds,,,,"], ["", "", "Refunds", ""]])
def test_second_table_is_not_aggregated_with_first(start_with_result, line_ending, gap):
    second_table = ["refund,days", *(f"R{n},{n}" for n in range(9))]
    answer = start_with_result(
        make_csv(line_ending=line_ending) + line_ending.join([*gap, *second_table])
    ).call_recall(sql=SUM_QUERY)
    assert "second table, under the header 'refund,days'" in answer


def test_sparse_field_name_matches_rows_that_have_it(start_with_result):
    orders = [order | {"chargeback": True} if n == 123 else order for n, order in enumerate(ORDERS)]
    session = start_with_result(json.dumps(orders))
    assert "#124 A123" in session.call_recall(ref="m3", query="chargebacks")
    assert "Fields: order, customer" in session.call_recall(ref="m3", query="amount")


@sync_only
@pytest.mark.parametrize("serialize", [json.dumps, lambda rows: "\n".join(r["note"] for r in rows)])
@pytest.mark.parametrize(
    ("common_form", "query"), [("connect", "connected"), ("last but", "butLast")]
)
def test_exact_word_form_outranks_other_forms(start_with_result, serialize, common_form, query):
    rows = [{"n": n, "note": f"step {n}: {common_form}"} for n in range(2_000)]
    rows[1_234]["note"] = f"the slow step at the far end of the run: {query}"
    assert "far end" in start_with_result(serialize(rows)).call_recall(ref="m3", query=query)


def test_overview_includes_outliers_and_first_last_and_latest_rows(start_with_result):
    orders = [dict(order) for order in ORDERS]
    orders[77]["amount"] = 9_000_000
    orders[222]["day"] = "2027-01-01"
    excerpt = start_with_result(json.dumps({"region": "south", "orders": orders})).excerpt
    assert all(order in excerpt for order in ("A000", "A077", "A222", "A311", "A499"))
    assert '"region":"south"' in excerpt
    assert "min 1000.25, max 9000000" in excerpt
    assert excerpt.startswith("<continuity>Shortened to ")
    assert 'recall(ref="m3")' in excerpt


@sync_only
@pytest.mark.parametrize(
    ("result", "expected_error"),
    [
        (json.dumps(ORDERS, indent=1)[:-40], "malformed or cut off at line 3"),
        ("\n".join(map(json.dumps, ORDERS))[:-9], "cut off at line 500"),
        ("{oops\n".join(['{"a": 1, ', json.dumps(ORDERS)]), "malformed"),
        (make_csv()[:-22], "record 500 is cut off"),
        (make_csv_with_line(301, "A9,Lee, Ann,paid,5,2026-03-01"), "record 301 has 6 cells"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_query_on_malformed_data_returns_error_with_cause(run_sql, result, expected_error):
    answer = run_sql(SUM_QUERY, result)
    assert answer.status == "error"
    assert expected_error in answer.text


def test_ambiguous_decimal_separator_gives_both_columns(start_with_result):
    session = start_with_result(make_csv(";", lambda _: "1.250"))
    assert "not summed" in session.excerpt
    assert "amount_decimal_point REAL or amount_decimal_comma REAL" in session.excerpt
    sql = "SELECT sum(amount_decimal_point), sum(amount_decimal_comma) FROM m3"
    assert session.select_rows(sql) == ["625 | 625000"]


def test_unreadable_cells_and_excluded_total_rows_are_reported(start_with_result):
    text = make_csv_with_line(9, "A9,Lee,paid,#DIV/0!,2026-03-01") + "\nTotal,,,1,"
    session = start_with_result(text)
    assert "sum 624875.00, without 1 such as #DIV/0!" in session.excerpt
    answer = session.call_tool("recall", sql=SUM_QUERY)
    assert get_rows(answer) == ["501 | 624875"]
    assert "'#DIV/0!' ×1" in answer.text
    assert "Not counted, as totals: Total 1" in answer.text


@sync_only
@pytest.mark.parametrize(
    "line", ["Total,José,paid,0,2026-03-01", 'A9\t"5 inch\tpaid\t0\t2026-03-01', "A9,Lee,open,,"]
)
@pytest.mark.parametrize("index", [1, 200])
def test_unusual_row_is_counted_as_data(run_sql, line, index):
    lines = make_csv("\t" if "\t" in line else ",").splitlines()
    text = "\n".join([*lines[:index], line, *lines[index:]])
    assert get_rows(run_sql(SUM_QUERY, text)) == ["501 | 624875"]


def test_headerless_file_keeps_first_row(run_sql):
    answer = run_sql("SELECT count(*), sum(column4) FROM m3", make_csv().partition("\n")[2])
    assert get_rows(answer) == ["500 | 624875"]


def test_rows_with_sequential_ids_are_parsed_as_table(run_sql):
    text = "".join(f"{n}\tpaid\t2\n" for n in range(1, 900))
    assert get_rows(run_sql("SELECT sum(column3) FROM m3", text)) == ["1798"]


def test_malformed_json_is_excerpted_as_text(start_with_result):
    excerpt = start_with_result(json.dumps(ORDERS)[:-40], "What about order A137?").excerpt
    assert "(text)" in excerpt
    assert "A137" in excerpt
    assert "records" not in excerpt
