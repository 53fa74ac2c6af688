"""The result of an evaluation, and its text and JSON formats."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from math import sqrt
from os import PathLike
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

from langchain_continuity.devtools.console import format_count, wrap_paragraphs
from langchain_continuity.devtools.evaluation.client import Usage
from langchain_continuity.devtools.evaluation.page import LostAnswerView, render_page
from langchain_continuity.devtools.evaluation.prompts import QUESTION_KINDS, Grade, Question
from langchain_continuity.devtools.input_cost import ReplayTotals

_Z_SCORE = NormalDist().inv_cdf(0.975)
_MAX_PRINTED_LOSSES = 3
_MAX_PRINTED_CHARS = 120


class Condition(StrEnum):
    """The context from which a question is answered. The values are keys of the JSON output."""

    FULL = "full"
    MANAGED = "managed"
    MANAGED_WITH_RECALL = "managed_with_recall"
    SUMMARIZATION = "summarization"


_LABELS = frozendict(
    {
        Condition.FULL: "full history",
        Condition.MANAGED: "stack, no recall",
        Condition.MANAGED_WITH_RECALL: "stack with recall",
        Condition.SUMMARIZATION: "LangChain summary",
    }
)


class Answer(NamedTuple):
    """The answer to one question under one condition."""

    text: str
    grade: Grade


class QuestionResult(NamedTuple):
    """One question, and its answer under each condition."""

    thread: str
    question: Question
    source_role: str
    source_text: str
    """The whole text of the message that `question` cites."""
    answers: dict[Condition, Answer]

    @property
    def lost_conditions(self) -> list[Condition]:
        """The conditions whose answer is not correct, if that from the full history is."""
        if self.answers[Condition.FULL].grade != Grade.CORRECT:
            return []
        return [key for key, answer in self.answers.items() if answer.grade != Grade.CORRECT]


class Proportion(NamedTuple):
    """The number of unanswered questions, out of `question_count`."""

    unanswered_count: int
    question_count: int

    @property
    def share(self) -> float:
        return self.unanswered_count / self.question_count

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval of `share`."""
        correction = _Z_SCORE**2 / self.question_count
        center = self.share + correction / 2
        margin = sqrt(correction * self.share * (1 - self.share) + correction**2 / 4)
        lower, upper = (center - margin) / (1 + correction), (center + margin) / (1 + correction)
        return max(lower, 0.0), min(upper, 1.0)

    def to_json(self) -> dict[str, Any]:
        return {
            "unanswered": self.unanswered_count,
            "questions": self.question_count,
            "share": round(self.share, 4),
            "interval": [round(bound, 4) for bound in self.interval],
        }

    def __str__(self) -> str:
        lower, upper = self.interval
        return f"{self.share:.0%} ({100 * lower:.0f}-{100 * upper:.0f})"


@dataclass
class Evaluation:
    """The result of `evaluate_log`. `str` formats it as the `evaluate` command prints it.

    A `condition` is `"full"`, `"managed"`, `"managed_with_recall"` or `"summarization"`.
    """

    model: str
    budget: int
    usage: Usage
    """What the evaluation itself spent."""
    results: list[QuestionResult] = field(default_factory=list)
    totals: dict[Condition, ReplayTotals] = field(default_factory=lambda: defaultdict(ReplayTotals))
    """The tokens and the cost of the recorded calls under each condition."""
    notes: list[str] = field(default_factory=list)

    def count_unanswered(self, condition: str, kind: str | None = None) -> Proportion:
        """Return the questions without a correct answer under `condition`, of `kind` or of all."""
        grades = self._list_grades(condition, kind)
        return Proportion(len(grades) - grades.count(Grade.CORRECT), len(grades))

    def find_losses(self, condition: str) -> list[QuestionResult]:
        """Return the questions that the full history answers and `condition` does not."""
        return [result for result in self.results if Condition(condition) in result.lost_conditions]

    def save(self, path: str | PathLike[str]) -> None:
        """Write an HTML page with the table and each lost answer with its source to `path`."""
        views = [
            LostAnswerView(
                result.thread,
                result.question,
                result.source_role,
                result.source_text,
                [
                    (_LABELS[key], answer.grade, answer.text)
                    for key, answer in result.answers.items()
                ],
            )
            for result in self._sort_losses()
        ]
        page = render_page(self._format_heading(), self._build_table(), views, self._list_notes())
        Path(path).write_text(page, encoding="utf-8")

    def to_json(self) -> dict[str, Any]:
        """Return the output of `evaluate --json`."""
        return {
            "model": self.model,
            "budget": self.budget,
            "conditions": {key.value: self._serialize_condition(key) for key in Condition},
            "questions": [
                {
                    "thread": result.thread,
                    **result.question.model_dump(),
                    "answers": {key: answer._asdict() for key, answer in result.answers.items()},
                    "lost": result.lost_conditions,
                }
                for result in self.results
            ],
            "usage": asdict(self.usage),
            "notes": self.notes,
        }

    def __str__(self) -> str:
        lines = [self._format_heading()]
        for label, *cells in self._build_table():
            lines.append(f"{label:<20}" + "".join(f"{cell:>19}" for cell in cells))
        lines.append("")
        for result in self._sort_losses()[:_MAX_PRINTED_LOSSES]:
            labels = "; ".join(_LABELS[key] for key in result.lost_conditions)
            lines.append(
                f"Lost ({labels}): {result.question.question[:_MAX_PRINTED_CHARS]!r}, "
                f"from m{result.question.source} of {result.thread!r}"
            )
        return "\n".join([*lines, wrap_paragraphs(self._list_notes())])

    def _list_grades(self, condition: str, kind: str | None = None) -> list[Grade]:
        return [
            result.answers[Condition(condition)].grade
            for result in self.results
            if kind in (None, result.question.kind)
        ]

    def _list_kinds(self) -> list[str]:
        return [kind for kind in QUESTION_KINDS if self._list_grades(Condition.FULL, kind)]

    def _sort_losses(self) -> list[QuestionResult]:
        """Return the results with a loss: those with `recall` first, then the stack's others."""
        return sorted(
            (result for result in self.results if result.lost_conditions),
            key=lambda result: (
                Condition.MANAGED_WITH_RECALL not in result.lost_conditions,
                Condition.MANAGED not in result.lost_conditions,
            ),
        )

    def _serialize_condition(self, condition: Condition) -> dict[str, Any]:
        return {
            **self.count_unanswered(condition).to_json(),
            "by_kind": {
                kind: self.count_unanswered(condition, kind).to_json()
                for kind in self._list_kinds()
            },
            "wrong": self._list_grades(condition).count(Grade.WRONG),
            "lost": len(self.find_losses(condition)),
            "cost": round(self.totals[condition].cost),
            "bill": round(self.totals[condition].relative_cost, 4),
        }

    def _format_heading(self) -> str:
        thread_count = len({result.thread for result in self.results})
        return (
            f"{format_count(len(self.results), 'question')} on "
            f"{format_count(thread_count, 'thread')}, {self.model}, budget {self.budget:,} tokens"
        )

    def _build_table(self) -> list[list[str]]:
        rows = [["", *_LABELS.values()]]
        for kind in (None, *self._list_kinds()):
            proportions = [self.count_unanswered(key, kind) for key in Condition]
            label = f"  {kind}" if kind else "unanswered"
            rows.append([f"{label} ({proportions[0].question_count:,})", *map(str, proportions)])
        return [
            *rows,
            [
                "wrong answers",
                *(f"{self._list_grades(key).count(Grade.WRONG):,}" for key in Condition),
            ],
            ["lost answers", *(f"{len(self.find_losses(key)):,}" for key in Condition)],
            ["input cost", *(f"{self.totals[key].relative_cost:.0%}" for key in Condition)],
        ]

    def _list_notes(self) -> list[str]:
        return [
            "Unanswered is any grade but correct, with its 95% interval. A lost answer is one that "
            "the full history gave and this context did not. Questions and grades are "
            "model-labelled.",
            *self.notes,
            f"This evaluation used {self.usage}.",
        ]
