"""Each column is loaded as its type, or the query is refused or annotated with the cause."""

import json

import pytest
from support.tool_results import get_rows

sync_only = pytest.mark.parametrize("mode", ["sync"])

DURATIONS = "90ms;1.2s;500ms;2m;1000ms"
VERSIONS = "3.9;3.10;3.1;3.11;3.10"
TIMES = "2026-03-01;2026-03-01T14:30:00;2026-03-31 23:59;2026-04-01;2026-02-28T09:00"
ZONES = "2026-03-01T23:30-05:00;2026-03-02T01:00+02:00;2026-03-02T00:00Z"
LONG_IDS = [9_300_000_000_000_000_001, 9_300_000_000_000_000_002, 95]


def make_rows(cells, name="x"):
    cells = cells.split(";") if isinstance(cells, str) else cells
    return [{"id": str(row), name: cell} for row, cell in enumerate(cells)]


@sync_only
@pytest.mark.parametrize(
    ("cells", "condition", "expected_ids"),
    [
        (DURATIONS, "x > 0.5", "134"),
        (DURATIONS, "x > '500ms'", "134"),
        ("90 ms;1200 ms;500 ms", "x > 100", "12"),
        ("PT1H30M;PT45M;P1D", "x >= 5400", "02"),
        ("2 horas;30 minutos;1 dia", "x > 3600", "02"),
        ("9 kg;10 kg;800 g;0", "x > 9000", "1"),
        ("900Mi;1Gi;12Ki", "x > 1e9", "1"),
        ("9%;10%;100%", "x > 9", "12"),
        ("12A;14A;3A", "x = '12A' OR x LIKE '3A%'", "02"),
        ("8:30;9:00;10:15;23:05", "x_h_mm >= 9 * 3600", "123"),
        ("8:30 AM;12:10 AM;1:15 PM;12:30 PM", "x >= 9 * 3600", "23"),
        ("0:59:00;1:02:03;10:00:00", "x > 3600", "12"),
        (VERSIONS, "x_version = 3.10", "14"),
        (VERSIONS, "x_version > '3.9'", "134"),
        (VERSIONS, "x_number > 3.5", "0"),
        ("0.1;0.15;0.2", "x > 0.1", "12"),
        ("1.9.0;1.10.0;1.2.3;2.0.0rc1", "x > '1.9.0'", "13"),
        (TIMES, "date(x) = '2026-03-01'", "01"),
        (TIMES, "x >= '2026-03' AND x < '2026-04'", "012"),
        (TIMES, "x BETWEEN '2026-03-01T14:00' AND '2026-03-01T15:00:00Z'", "1"),
        (ZONES, "x > '2026-03-01T23:30Z'", "02"),
        ("13/03/2026;01/04/2026;02/03/2026", "x LIKE '2026-03%'", "02"),
        ("13/03/2026;01/04/2026;02/03/2026", "x >= '13/03/2026'", "01"),
        ("01/02/2026;03/04/2026", "x_day_first = '2026-02-01'", "0"),
        ("1 de março de 2026;3. Mai 2026;2026年3月9日", "x < '2026-04-01'", "02"),
        ("Mar 2026;Dec 2025;Apr 2026", "x >= '2026-03'", "02"),
        ("5;n/a;12;", "x < 10", "0"),
        ("02134;10001;94105", "x = '02134'", "0"),
        ("02134;10001;94105", "x = 02134", "0"),
        ("$5;€7;$9", "x_unit = '$' AND x_number > 6", "2"),
        ([True, False, None], "x", "0"),
        ("True;False;TRUE", "x = 'true'", "02"),
        (LONG_IDS, "x = 9300000000000000001", "0"),
        (LONG_IDS, "x > 100", "01"),
        ([1234567890123456789, 1234567890123456788], "x = 1234567890123456789", "0"),
        ("JOSÉ;josé;Jo", "lower(x) = 'josé'", "01"),
        ("call us;ask;$20;soon", "number(x) = 20", "2"),
    ],
)
def test_condition_compares_normalized_values(run_sql, cells, condition, expected_ids):
    answer = run_sql(f"SELECT id FROM m3 WHERE {condition}", make_rows(cells))
    assert "".join(get_rows(answer)) == expected_ids


@pytest.mark.parametrize(
    ("cells", "condition", "expected_ids"),
    [
        ("aB3x;Ab3X;zz9z", "x = 'aB3x'", "0"),
        (["none", None, "SPRING", ""], "x = 'none'", "0"),
        (["none", None, "SPRING", ""], "x IS NULL", "1"),
        (["none", None, "10%", "5%"], "x = 'none'", "0"),
    ],
)
def test_equality_is_exact(run_sql, cells, condition, expected_ids):
    answer = run_sql(f"SELECT id FROM m3 WHERE {condition}", make_rows(cells))
    assert "".join(get_rows(answer)) == expected_ids


@sync_only
@pytest.mark.parametrize("name", ["version", "app_version", "pythonVersion", "versão", "版本"])
def test_field_named_version_is_ordered_as_versions(run_sql, name):
    assert get_rows(run_sql(f"SELECT max({name}) FROM m3", make_rows(VERSIONS, name))) == ["3.11"]


@sync_only
@pytest.mark.parametrize(
    ("cells", "expected_sum"),
    [
        (["0.10"] * 1_000, "100"),
        ("$20;$0.10;($5.05)", "15.05"),
        ("1.234,50;2,25;10", "1246.75"),
        ("90071992547409.91;0.01;0.01", "90071992547409.93"),
        ("1234567890123456789.01;0.02;5", "1234567890123456794.03"),
        ([2**62, 2**62, 1, 7], str(2**63 + 8)),
        ("0.000000001;0.000000002;1", "1.000000003"),
        (DURATIONS, "122.79"),
    ],
)
def test_sum_is_exact(run_sql, cells, expected_sum):
    assert get_rows(run_sql("SELECT sum(x) FROM m3", make_rows(cells))) == [expected_sum]


@sync_only
@pytest.mark.parametrize(
    ("cells", "expression", "expected_error"),
    [
        (DURATIONS, "x > '700ms'", "x is REAL in s, so compare it with a plain number"),
        ("5 kg;3 s;2 kg", "sum(x)", "mixes units (kg, s)"),
        ("$5;€7;$9", "sum(x)", "x_number, x_unit, x_text"),
        ("9:05;1:02:03;4:10", "max(x)", "x_h_mm, x_m_ss"),
        (VERSIONS, "max(x)", "x_number, x_version"),
        ("1,250;2,500", "sum(x)", "x_decimal_point, x_decimal_comma"),
        ("01/02/2026;03/04/2026", "min(x)", "which part is the day"),
        ("2026-03-01 10:00 EST;2026-03-01 09:00 PST", "min(x)", "several zones"),
        ("1.9.0;1.10.0;2.0.0", "sum(x)", "not a number"),
        ("low;high;$20", "2 * x", "number(x)"),
        ("low;high;$20", "sum(x) OVER ()", "number(x)"),
        ("low;high;$20", "CAST(x AS REAL)", "number(x)"),
        ("low;high;$20", "sum(trim(x))", "'low' is not a number"),
        ("low;high;$20", "x > 5", "alphabetically"),
        (TIMES, "max(x) - min(x)", "julianday(x)"),
        (TIMES, "CAST(x AS DATE)", "date(x)"),
        (TIMES, "x <= '2026-03-31'", "substr(x, 1, 10)"),
        (TIMES, "x > 'yesterday'", "an ISO date"),
        (TIMES, "x > 2026", "an ISO date"),
    ],
)
def test_expression_with_a_wrong_value_is_refused(run_sql, cells, expression, expected_error):
    answer = run_sql(f"SELECT {expression} FROM m3", make_rows(cells))
    assert answer.status == "error"
    assert expected_error in answer.text


@sync_only
@pytest.mark.parametrize(
    ("cells", "expression", "expected_row", "expected_note"),
    [
        ("4;#DIV/0!;8;n/a", "avg(x)", "6", "not a number: '#DIV/0!' ×1, 'n/a' ×1. See x_text"),
        ([4, None, 5], "count(*) FILTER (WHERE x = '')", "0", "does not match the NULL values"),
        ("07;08;11", "sum(x = 7)", "0", "does not match '07' ×1"),
        (DURATIONS, "max(x)", "120", "Units: x in s"),
        ([7, 2], "sum(x) / count(*)", "4", "With 1.0 * a / b, the row is: 4.5"),
        ("paid;PAID;paid.;lost", "sum(x = 'paid')", "1", "does not match 'PAID' ×1, 'paid.' ×1"),
        ("paid;lost;lost", "sum(x = 'failed')", "0", "has no 'failed', only 'lost' ×2, 'paid' ×1"),
    ],
)
def test_answer_names_what_affects_it(run_sql, cells, expression, expected_row, expected_note):
    answer = run_sql(f"SELECT {expression} FROM m3", make_rows(cells))
    assert get_rows(answer) == [expected_row]
    assert expected_note in answer.text


def test_delimited_text_matches_with_any_quotes_or_spacing(run_sql):
    text = "id,name\n1,Ann O’Neil\n2,Ann\u00a0O'Neil\n3,Ann  O'Neil\n4,Bo\n"
    assert get_rows(run_sql("SELECT count(*) FROM m3 WHERE name = 'Ann O’Neil'", text)) == ["3"]


def test_column_that_is_empty_on_one_page_stays_numeric(run_sql):
    sql = "SELECT count(*) FROM (SELECT x FROM m3 UNION ALL SELECT x FROM m5) WHERE x > 9"
    assert get_rows(run_sql(sql, make_rows([None, None]), make_rows([5, 10, 100]))) == ["2"]


def test_different_units_across_tables_are_named(run_sql):
    sql = "SELECT sum(x) FROM (SELECT x FROM m3 UNION ALL SELECT x FROM m5)"
    answer = run_sql(sql, make_rows("$1;$2"), make_rows("€1;€2"))
    assert "different units for x" in answer.text


@pytest.mark.parametrize("cells", ["01/02/2026;03/04/2026", "5;oops;7"])
def test_select_star_shows_ambiguous_and_unreadable_cells(run_sql, cells):
    rows = get_rows(run_sql("SELECT * FROM m3", make_rows(cells)))
    assert [row.partition(" | ")[2] for row in rows] == cells.split(";")


ITEMS = [("tea", "north", 10), ("cake", "north", 25), ("jam", "south", 7), ("oil", "south", 300)]
SUM_QUERY = "SELECT count(*), sum(eur) FROM m3"


def make_csv(*rows):
    return "\n".join(",".join(map(str, row)) for row in (("item", "shop", "eur"), *rows))


def make_markdown(*rows):
    lines = make_csv(["---"] * 3, *rows).splitlines()
    return "\n".join(f"| {line.replace(',', ' | ')} |" for line in lines)


TOTALS = {
    "bold": make_markdown(*ITEMS, ("**Total**", "", "**342**")),
    "bold in another language": make_markdown(*ITEMS, ("**Итого**", "**все**", "**342**")),
    "unlabelled": make_csv(*ITEMS, ("", "", 342)),
    "unknown label": make_csv(*ITEMS, ("Razem", "", 342)),
    "long label": make_csv(*ITEMS, ("Total for March", "all shops", 342)),
    "first row": make_csv(("All", "", 342), *ITEMS),
    "above a note": make_csv(*ITEMS, ("", "", 342), ["Printed by the office"]),
    "sections": make_csv(
        *ITEMS[:2], ("", "north", 35), *ITEMS[2:], ("", "south", 307), ("", "", 342)
    ),
    "rollup": json.dumps([{"item": i, "eur": e} for i, _, e in [*ITEMS, (None, None, 342)]]),
    "quantities": make_csv(*((i, s, f"{e}s") for i, s, e in ITEMS), ("", "", "5.7min")),
}


@sync_only
@pytest.mark.parametrize("name", TOTALS)
def test_total_row_is_not_summed(run_sql, name):
    answer = run_sql(SUM_QUERY, TOTALS[name])
    assert get_rows(answer) == ["4 | 342"]
    assert "Not counted, as totals: " in answer.text


@sync_only
@pytest.mark.parametrize(
    "last_rows",
    [
        [("Razem", "all", 342)],
        [("", "", 900)],
        [("Total of 9", "all", 900)],
        [("Total", "all", 342), ("Promedio", "all", 85.5)],
        [("Promedio", "all", 85.5), ("Total", "all", 342)],
    ],
)
def test_suspected_total_row_gives_both_results(run_sql, last_rows):
    answer = run_sql(SUM_QUERY, make_csv(*ITEMS, *last_rows))
    assert get_rows(answer) != ["4 | 342"]
    assert "Without that, the row is: 4 | 342" in answer.text


def test_total_inside_a_nested_list_gives_both_results(run_sql):
    lines = [{"item": "tea", "eur": 2}, {"item": "jam", "eur": 3}, {"item": "Total", "eur": 5}]
    invoices = [{"id": n, "lines": lines} for n in range(3)]
    assert "the row is: 15" in run_sql("SELECT sum(eur) FROM m3_lines", invoices).text
