"""Explains why a request lacks a text, and chooses a remedy that fits the budget."""

import json
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from langchain_continuity.devtools.replay_results import ReplayedReport
from langchain_continuity.devtools.threads import Thread
from langchain_continuity.reports.report import ContextReport, ReportItem
from langchain_continuity.request.reasons import ExclusionReason
from langchain_continuity.text.tokens import get_token_counter

_MAX_PIN_FRACTION = 1 / 3
"""The fraction of the free tokens that a recommended pin may take. A pin is required content, so
the rest must hold the user's message and the results of its turn."""
_FIXED_SECTIONS = ("tools", "system", "pinned")


class OmissionCause(StrEnum):
    """Why a request lacks some or all of a report item."""

    COMPACTED = auto()
    DROPPED = auto()
    """The message was omitted because the request exceeded the budget."""
    TRUNCATED = auto()
    REPAIRED = auto()
    """The message was changed to make it valid for the provider."""


class Explanation(NamedTuple):
    """The explanation fields of a `Span`."""

    why: str = ""
    keep: str = ""
    code_parts: tuple[str, ...] = ()
    """Joined by the query as a string literal, these are the span's `code`."""


EXTERNAL_CHANGE = Explanation(
    "The library did not leave it out. The thread was edited, another middleware changed the "
    "message, or it is not a message that a provider accepts.",
    "Look at the middlewares ahead of the stack, and at the updates to the thread's state.",
)
UNSENT_ANSWER = Explanation("The model wrote it on this call, and no later call was recorded.")


def get_omission_cause(item: ReportItem) -> OmissionCause:
    """Return the cause for an `item` whose status is `trimmed` or `excluded`."""
    if item.status == "trimmed":
        return OmissionCause.TRUNCATED if item.shortened else OmissionCause.REPAIRED
    is_compacted = item.reason == ExclusionReason.COMPACTED
    return OmissionCause.COMPACTED if is_compacted else OmissionCause.DROPPED


def explain_error(report: ContextReport) -> Explanation:
    """Return the explanation for a text that only a call with an `error` had."""
    if report.refused:
        return Explanation(
            "The call was refused and not sent, because its required content did not fit.",
            f"Raise the budget from {report.budget:,} tokens, or shorten the required content.",
        )
    return Explanation("The call failed, so the model gave no answer to it.")


def explain_withheld_tool(tool_name: str, reasons: Sequence[str]) -> Explanation:
    """Return the explanation for a tool that was not offered because of one of `reasons`."""
    return Explanation(
        f"The tool was not offered: {' or '.join(reasons) or 'a middleware removed it'}.",
        "Unless your allow policy refuses it, offer it on every call in context_stack(use=[...]). "
        "That adds its schema to each request.",
        (f"ToolSelectionMiddleware(always=[{format_literal(tool_name)}])",),
    )


def format_literal(text: str) -> str:
    """Return `text` as a Python string literal."""
    return json.dumps(text, ensure_ascii=False)


class OmittedMessage(NamedTuple):
    """A transcript message that a request lacks in whole or in part."""

    ref: str
    speaker: str
    text: str
    is_new_result: bool
    """Whether it is a tool result that was omitted from the first request after it."""


class RemedyAdvisor:
    """Explains the omissions of one thread, with remedies that fit its latest budget."""

    def __init__(self, thread: Thread) -> None:
        reports = thread.reports
        report = next((report for report in reversed(reports) if not report.error), reports[-1])
        fixed_tokens = sum(report.sections.get(section, 0) for section in _FIXED_SECTIONS)
        self._free_tokens = max(int(report.budget / report.scale) - fixed_tokens, 0)
        is_replayed = isinstance(report, ReplayedReport)
        self._accepts_updates = bool(report.thread_id) and not (is_replayed or thread.subagent)
        """Whether a next input can reach this thread. Otherwise, a pin goes in the stack."""
        self._message_ids: dict[tuple[str, str], str] = {}
        """By ref and text. A later live run has other IDs, so they need a thread or a replay."""
        if is_replayed or self._accepts_updates:
            self._message_ids = _collect_message_ids(reports)
        self._answer_texts = {report.answer["text"] for report in reports if report.answer}

    def explain_message(
        self, message: OmittedMessage, cause: OmissionCause, reason: str
    ) -> Explanation:
        """Return the explanation for `message`. `reason` is that of its report item."""
        match cause:
            case OmissionCause.REPAIRED:
                return Explanation(
                    f"The message had to be changed before it could be sent: {reason}.",
                    "No setting keeps these words as they are.",
                )
            case OmissionCause.COMPACTED:
                why = "A compaction replaced the message with the packet, which lacks these words."
            case OmissionCause.DROPPED:
                why = "The request was over its budget, so the message was left out."
            case OmissionCause.TRUNCATED:
                why = f"The message was sent without these words: {reason}."

        tokens = get_token_counter()(message.text)
        size = f"about {tokens:,} tokens, of the {self._free_tokens:,} that the budget leaves free"
        is_exemptible = message.is_new_result and cause is OmissionCause.TRUNCATED
        if is_exemptible and tokens <= self._free_tokens:
            tool_name = format_literal(message.speaker.partition(" ")[2])
            return Explanation(
                why,
                "Exempt the tool in context_stack(use=[...]), which keeps its new results whole "
                f"while the request fits. This result has {size}.",
                (f"ToolResultTrimmingMiddleware(exempt=[{tool_name}])",),
            )
        if tokens > _MAX_PIN_FRACTION * self._free_tokens:
            return self._advise_text_pin(why, f"The message is too large to pin: it has {size}. ")
        message_id = self._message_ids.get((message.ref, message.text))
        # A pinned message is sent without its tool calls and its reasoning.
        is_plain_text = message.speaker != "assistant" or message.text in self._answer_texts
        if not (message_id and is_plain_text):
            return self._advise_text_pin(why)
        instruction, code_start, code_end = self._get_pin_syntax()
        return Explanation(
            why,
            f"Pin the message {instruction}. On each call it then takes {size}.",
            (f"{code_start}message_id={format_literal(message_id)}{code_end}",),
        )

    def explain_removed_injection(self, reason: str) -> Explanation:
        """Return the explanation for a generated text, which `reason` removed from the request."""
        return self._advise_text_pin(
            f"It was not part of the transcript, and it was removed with {reason}.",
            "Prompts, memories, documents and other notes are computed again for each call. ",
        )

    def _advise_text_pin(self, why: str, preface: str = "") -> Explanation:
        instruction, code_start, code_end = self._get_pin_syntax()
        max_tokens = int(_MAX_PIN_FRACTION * self._free_tokens)
        return Explanation(
            why,
            f"{preface}Pin these words {instruction}. Extend them to a sentence that is clear "
            f"alone. It then takes its own tokens on each call, so keep it under {max_tokens:,}.",
            (f"{code_start}text=", code_end),
        )

    def _get_pin_syntax(self) -> tuple[str, str, str]:
        """Return where to put a pin, and the code before and after its argument."""
        if self._accepts_updates:
            return "by passing this update with the next input", "context_update(pins=[Pin(", ")])"
        return "in context_stack(use=[...])", "FactConsolidationMiddleware(pins=[Pin(", ")])"


def _collect_message_ids(reports: Sequence[ContextReport]) -> dict[tuple[str, str], str]:
    """Return the ID of each message that a request had, by its ref and its original text."""
    message_ids = {}
    seen_ids = set()
    for report in reports:
        for message in report.request or ():
            if message["ref"] and message.get("id") not in seen_ids and report.originals:
                seen_ids.add(message.get("id"))
                original_text = report.originals[int(message["ref"][1:]) - 1]
                message_ids[message["ref"], original_text] = message.get("id") or ""
    return message_ids
