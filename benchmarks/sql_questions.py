"""Measures how often a model's first `recall` call answers an analyst's question.

`export DATA DIR` writes DIR/prompt.txt: the tool's schema, the shortened results and the questions.
A model that has seen nothing else writes DIR/answers.json. `score DATA DIR` runs those calls
through `create_agent`, and compares the rows with values that plain Python computes from DATA.
"""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tiktoken
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from sql_question_set import Thread, build_threads

from langchain_continuity import context_stack, recall
from langchain_continuity.testing import ScriptedChatModel, call_tool

BUDGET = 16_000
TOLERANCE = 0.005 + 1e-9
"""Allows a fraction to be rounded to two decimal places."""
INSTRUCTIONS = """\
You are an agent with the tool below. Each thread shows the tool results that you have received,
followed by independent questions. For each question, give the arguments of the one `recall` call
that you would make first. Its result must contain the answer, with one row for each item that the
question asks for. Do not round to fewer than two decimal places.

Write answers.json: one JSON object that maps each question's number, as a string, to the object of
arguments."""


def run_thread(thread: Thread, arguments: dict[str, Any] | None = None) -> list[ToolMessage]:
    """Call the tools of `thread`, then `recall` with any `arguments`. Return the sent results."""
    tools = [
        StructuredTool.from_function(
            lambda name=name: thread.results[name], name=name, description=name
        )
        for name in thread.results
    ]
    replies = [call_tool(name) for name in thread.results]
    if arguments is not None:
        replies.append(call_tool("recall", **arguments))
    model = ScriptedChatModel(replies=replies)
    agent = create_agent(model, tools, middleware=context_stack(BUDGET))
    agent.invoke({"messages": ["Load the data."]})
    return [message for message in model.requests[-1].messages if isinstance(message, ToolMessage)]


def export_prompt(threads: Sequence[Thread], output_directory: Path) -> None:
    parts = [INSTRUCTIONS, json.dumps(convert_to_openai_tool(recall)["function"])]
    question_number = 0
    for thread_number, thread in enumerate(threads, 1):
        parts.append(f"===== Thread {thread_number} =====")
        for name, message in zip(thread.results, run_thread(thread), strict=True):
            parts.append(f"Result of {name}():\n{message.text}")
        for question in thread.questions:
            question_number += 1
            parts.append(f"Question {question_number}. {question.text}")
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "prompt.txt").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def is_equal(cell: str, expected: object) -> bool:
    if isinstance(expected, str):
        return cell == " ".join(expected.split())
    try:
        return abs(float(cell) - expected) <= (TOLERANCE if isinstance(expected, float) else 0)
    except ValueError:
        return False


def contains_values(row: str, values: tuple[object, ...]) -> bool:
    """Return whether each of `values` is in a cell of its own. `row` may have further cells."""
    cells = row.split(" | ")
    for value in values:
        cell = next((cell for cell in cells if is_equal(cell, value)), None)
        if cell is None:
            return False
        cells.remove(cell)
    return True


def grade_answer(answer: ToolMessage, expected_rows: list[tuple[object, ...]]) -> str:
    """Return "right" if `answer` has exactly `expected_rows` in any order, "refused" or "wrong"."""
    if answer.status == "error":
        return "refused"
    lines = answer.text.removesuffix("</continuity>").splitlines()
    rows = [line.removeprefix("| ") for line in lines if line.startswith("| ")]
    for values in expected_rows:
        row = next((row for row in rows if contains_values(row, values)), None)
        if row is None:
            return "wrong"
        rows.remove(row)
    return "wrong" if rows else "right"


def score_answers(threads: Sequence[Thread], output_directory: Path) -> None:
    answers = json.loads((output_directory / "answers.json").read_text(encoding="utf-8"))
    questions = [(thread, question) for thread in threads for question in thread.questions]
    grades = Counter()
    for number, (thread, question) in enumerate(questions, 1):
        arguments = answers.get(str(number), {})
        answer = run_thread(thread, arguments)[-1]
        grade = grade_answer(answer, question.expected_rows)
        grades[grade] += 1
        if grade != "right":
            print(f"{number}. {grade}: {question.text}\n{arguments}\n{answer.text[:600]}")
            print(f"Expected: {question.expected_rows}\n")
    for grade in ("right", "refused", "wrong"):
        print(
            f"{grade}: {grades[grade]} of {len(questions)} ({grades[grade] / len(questions):.1%})"
        )


def main() -> None:
    commands = {"export": export_prompt, "score": score_answers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("output_directory", type=Path, metavar="DIR")
    args = parser.parse_args()
    tiktoken.get_encoding("o200k_base")  # Estimated counts would change the shortened results.
    commands[args.command](build_threads(args.data_directory), args.output_directory)


if __name__ == "__main__":
    main()
