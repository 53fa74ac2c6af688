"""Measures the CPU time to truncate one tool result and to query it, at several sizes.

The first and the second query follow the first view. The cold query repeats the first one with
empty caches, as in another worker process, and so includes parsing.
"""

import json
import random
import time
from collections.abc import Callable, Iterator
from functools import partial

import tiktoken

from langchain_continuity import clear_caches
from langchain_continuity.excerpts.document import read_document
from langchain_continuity.excerpts.excerpt import truncate_result
from langchain_continuity.excerpts.query_result import render_query_result
from langchain_continuity.excerpts.sql_tables import find_sql_table
from langchain_continuity.sql.query import execute_query
from langchain_continuity.text.token_budget import TokenBudget
from langchain_continuity.text.tokens import get_token_counter

ROW_COUNTS = (2_000, 200_000)
MAX_TOKENS = 2_000
FIRST_QUERY = "SELECT status, count(*), avg(eur) FROM m3 WHERE took > 0.5 GROUP BY status"
SECOND_QUERY = "SELECT strftime('%Y-%m', at), sum(eur), median(eur) FROM m3 GROUP BY 1"


def generate_orders(row_count: int) -> Iterator[dict[str, object]]:
    rng = random.Random(row_count)
    for row_index in range(row_count):
        date = f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
        yield {
            "id": f"A{row_index}",
            "status": rng.choice(["paid", "paid", "failed"]),
            "eur": rng.randrange(100_000) / 100,
            "took": rng.choice([f"{rng.randrange(999)}ms", f"{rng.randrange(999) / 10}s"]),
            "at": f"{date}T{rng.randrange(24):02}:{rng.randrange(60):02}",
        }


def generate_results(row_count: int) -> dict[str, str]:
    """Return a tool result that is proportional to `row_count` in each format."""
    rows = list(generate_orders(row_count))
    csv_rows = [rows[0].keys(), *(row.values() for row in rows)]
    functions = (f"def f{n}(x):\n\n    return x + {n}\n\n" for n in range(row_count // 2))
    paragraphs = (f'<p>See <a href="/{n}">A{n}</a>' for n in range(row_count))
    return {
        "JSON": json.dumps(rows),
        "CSV": "\n".join(",".join(map(str, row)) for row in csv_rows),
        "code": "".join(functions),
        "HTML": "<html>" + "".join(paragraphs),
    }


def measure_cpu_ms(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return 1_000 * (time.process_time() - start_time)


def run_query(text: str, sql: str) -> list[str]:
    """Return the lines that `recall` answers to `sql`, in which m3 is `text`."""
    result = execute_query(sql, partial(find_sql_table, read_document(text), "m3"), 0)
    return render_query_result(result, 0, TokenBudget(MAX_TOKENS, get_token_counter()))


def main() -> None:
    tiktoken.get_encoding("o200k_base")  # Loading it must not be part of a measurement.
    counter = get_token_counter()
    for row_count in ROW_COUNTS:
        for format_name, text in generate_results(row_count).items():
            truncate = partial(
                truncate_result,
                text,
                ref="m3",
                max_tokens=MAX_TOKENS,
                counter=counter,
                queries=["top 5 by eur?"],
            )
            timings = {"first view": measure_cpu_ms(truncate)}
            if read_document(text).table:
                timings["first query"] = measure_cpu_ms(partial(run_query, text, FIRST_QUERY))
                timings["second query"] = measure_cpu_ms(partial(run_query, text, SECOND_QUERY))
                clear_caches()
                timings["cold query"] = measure_cpu_ms(partial(run_query, text, FIRST_QUERY))
            summary = "; ".join(f"{name} {cpu_ms:,.0f} ms" for name, cpu_ms in timings.items())
            print(f"{format_name:5}{row_count:8,} rows {len(text) / 1e6:6.2f} MB  {summary}")


if __name__ == "__main__":
    main()
