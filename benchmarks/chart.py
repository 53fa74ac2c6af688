"""Plots the output of bill.py, read from standard input, and prints it as a Markdown table.

Usage: python benchmarks/chart.py IMAGE_PATH < bill.jsonl

The library's fidelity values form a curve, and each baseline is one point. A contender that
exceeded the budget on more than 2% of the calls has a hollow marker, and a dagger in the table.
"""

import json
import math
import sys
from collections import defaultdict

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

MAX_COLUMNS = 3
MAX_OVER_BUDGET_FRACTION = 0.02
MARKERS = "o^svD"
LABELLED_FIDELITIES = (0, 0.5, 1)


def is_over_budget(row):
    return row["over_budget"] > MAX_OVER_BUDGET_FRACTION * row["calls"]


def get_column_heading(row):
    return row["contender"] if row["fidelity"] is None else f"fidelity {row['fidelity']:g}"


def plot_contender(axes, rows, style):
    """Plot the cost and the context miss rate of each of `rows`, which share one contender."""
    costs = [row["bill"] for row in rows]
    miss_percentages = [100 * row["short_share"] for row in rows]
    if any(map(is_over_budget, rows)):
        style = {**style, "markerfacecolor": "none"}
    axes.plot(costs, miss_percentages, clip_on=False, **style)
    for row, cost, miss_percentage in zip(rows, costs, miss_percentages, strict=True):
        if row["fidelity"] in LABELLED_FIDELITIES:
            axes.annotate(
                f"{row['fidelity']:g}",
                (cost, miss_percentage),
                size=8,
                color=style["color"],
                xytext=(-5, 4),
                textcoords="offset points",
                ha="right",
            )


def save_chart(rows_by_case, contenders, image_path):
    """Save one subplot per case to `image_path`."""
    styles = {
        contender: {"color": f"C{index}", "marker": MARKERS[index]}
        for index, contender in enumerate(contenders)
    }
    row_count = math.ceil(len(rows_by_case) / MAX_COLUMNS)
    column_count = min(len(rows_by_case), MAX_COLUMNS)
    size_inches = (max(3.6 * column_count, 10), 2.8 * row_count + 0.8)
    figure = Figure(figsize=size_inches, layout="constrained")
    for subplot_number, (title, rows) in enumerate(rows_by_case.items(), 1):
        axes = figure.add_subplot(row_count, column_count, subplot_number)
        for contender, style in styles.items():
            contender_rows = [row for row in rows if row["contender"] == contender]
            if contender_rows:
                plot_contender(axes, contender_rows, style)
        axes.axvline(1, color="grey", linestyle=":")
        axes.set(title=title, xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        "bill, as a share of no middleware (lower left is better; hollow: over budget)"
    )
    figure.supylabel("short calls, %")
    handles = [Line2D([], [], linestyle="", label=name, **style) for name, style in styles.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(image_path, dpi=90)


def format_cell(row):
    cell = f"{row['bill']:.2f} / {100 * row['short_share']:.1f}"
    return f"{cell} †" if is_over_budget(row) else cell


def print_table(rows_by_case, headings):
    print(f"| Set | {' | '.join(headings)} |")
    print("|---" * (len(headings) + 1) + "|")
    for title, rows in rows_by_case.items():
        cells = {get_column_heading(row): format_cell(row) for row in rows}
        print(f"| {title} | {' | '.join(cells.get(heading, '') for heading in headings)} |")


def main():
    rows = [json.loads(line) for line in sys.stdin]
    rows.sort(key=lambda row: (row["fidelity"] is None, row["fidelity"]))
    rows_by_case = defaultdict(list)
    for row in rows:
        rows_by_case[f"{row['set']}, budget {row['budget']:,}"].append(row)
    contenders = list(dict.fromkeys(row["contender"] for row in rows))
    save_chart(rows_by_case, contenders, sys.argv[1])
    print_table(rows_by_case, list(dict.fromkeys(map(get_column_heading, rows))))


if __name__ == "__main__":
    main()
