"""Text never counts as 0, however it reaches a numeric operation."""

import sqlite3
from contextlib import closing

import pytest
from support.tool_results import get_rows

pytestmark = pytest.mark.parametrize("mode", ["sync"])

ROWS = [
    {"id": 1, "end": 4, "cost": "call us", "parts": [{"price": "call us"}]},
    {"id": 2, "end": 9, "cost": "ask", "parts": [{"price": 3}]},
    {"id": 3, "end": 6, "cost": "20", "parts": []},
]
SOURCES = [
    "SELECT {} FROM (SELECT cost AS x FROM m3) t",
    "SELECT {} FROM (SELECT cost x FROM m3) t",
    "WITH t(x) AS (SELECT trim(cost) FROM m3) SELECT {} FROM t",
    "SELECT {} FROM (SELECT id AS x FROM m3 UNION ALL SELECT cost FROM m3) t",
    "SELECT {} FROM (SELECT parts ->> '$[0].price' AS x FROM m3) t",
]
NUMERIC_USES = [
    "x * 2",
    "1 + t.x",
    "-x",
    "x & 1",
    "sum(x)",
    "sum(2 * (x))",
    "total(DISTINCT x)",
    "avg(x) OVER ()",
    "round(x, 1)",
    "CAST(x AS REAL)",
    "CAST(x AS DECIMAL(10, 2))",
    "printf('%s: %.2f', 'cost', x)",
    "coalesce(x, 0) - 1",
    "x || '' - 1",
    "CASE WHEN 1 THEN x END / 2",
    "first_value(x) OVER (ORDER BY x = 'call us' DESC) + 1",
]


@pytest.mark.parametrize(
    "sql",
    [SOURCES[0].format(expression) for expression in NUMERIC_USES]
    + [source.format("sum(x * 2)") for source in SOURCES[1:]]
    + [
        "SELECT cost AS x FROM m3 WHERE x + 0 < 5",
        "SELECT cost AS x FROM m3 ORDER BY -x",
        "SELECT parts ->> '$[0].price' * 2 FROM m3",
    ],
)
def test_text_in_numeric_operation_is_refused(run_sql, sql):
    answer = run_sql(sql, ROWS)
    assert answer.status == "error"
    assert "'call us' is not a number" in answer.text


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT x * 2 FROM (SELECT cost AS x FROM m3 WHERE id = 3)",
        "SELECT end - id, CASE WHEN id > 1 THEN end END * 2, CASE id WHEN 1 THEN NULL END FROM m3",
        "SELECT -id || '%', +cost, cost || -id, 2 - -id, id<<1, 0x10 + id, 1e1 * id FROM m3",
        "SELECT id IN (1, 2) * 5, cost NOT LIKE ('a%') FROM m3 ORDER BY (id) * -1",
        "SELECT id % 2, count(*) * 2 FROM m3 GROUP BY -id % 2 LIMIT 1 + 1 OFFSET -1",
        "SELECT sum(id) FILTER (WHERE id > 1) OVER w * 2 FROM m3 WINDOW w AS (PARTITION BY -id)",
        "WITH total(n) AS (SELECT 1 UNION SELECT n + 1 FROM total WHERE n < 3) SELECT * FROM total",
        "SELECT t.*, 1 FROM (SELECT(id)*2, (SELECT max(end) FROM m3) - id FROM m3) t",
        "SELECT CAST(id || ' items' AS INT), CAST(cost AS VARCHAR(9)), ' 7 ' * id FROM m3",
        "SELECT printf('%d%% %*s', id, 8, cost), strftime('%Y', '2026-03-01') - id FROM m3",
        "SELECT total(id ORDER BY cost) > 0 FROM m3",
    ],
)
def test_valid_statement_has_the_rows_of_plain_sqlite(run_sql, sql):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE m3 (id, end, cost)")
        connection.executemany("INSERT INTO m3 VALUES (:id, :end, :cost)", ROWS)
        expected_rows = [
            " | ".join(str("NULL" if value is None else value).removesuffix(".0") for value in row)
            for row in connection.execute(sql)
        ]
    assert list(map(str.split, get_rows(run_sql(sql, ROWS)))) == list(map(str.split, expected_rows))


def test_header_shows_the_expressions_as_written(run_sql):
    answer = run_sql("SELECT round(id * (end - 1)), CAST(id AS REAL) FROM m3", ROWS)
    assert "round(id * (end - 1)) | CAST(id AS REAL)" in answer.text


def test_deeply_nested_statement_is_refused(run_sql):
    answer = run_sql(f"SELECT {'(' * 1_000}id{')' * 1_000} FROM m3", ROWS)
    assert answer.status == "error"
