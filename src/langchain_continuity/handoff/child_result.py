"""Converts a subagent's final state into the tool result that its parent receives."""

import re
from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from pydantic_core import to_json

from langchain_continuity.compaction.default_strategy import select_action_lines
from langchain_continuity.compaction.packet import ContinuityPacket, Line
from langchain_continuity.compaction.strategy import CompactionInput
from langchain_continuity.errors import BudgetExceededError
from langchain_continuity.facts.consolidate import FactState
from langchain_continuity.facts.fact_record import dump_fact
from langchain_continuity.facts.formatting import format_fact_line, sort_by_priority
from langchain_continuity.facts.repository import load_facts, open_thread
from langchain_continuity.handoff.child_run import ChildRun
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.messages.trust_flag import add_trust_flag
from langchain_continuity.providers.responses import is_incomplete_response
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.text.markup import RECALL, quote_lines
from langchain_continuity.text.token_budget import TokenBudget, truncate_to_tokens
from langchain_continuity.text.tokens import TokenCounter

_REF = re.compile(r"m[0-9]+")
_SOURCE_HINT = f"{RECALL} reads a source, such as {{ref}}."
_LINE_OVERHEAD_TOKENS = 5
_FACTS_FRACTION = 0.5


class _Outcome(NamedTuple):
    text: str
    failure: str = ""
    """Why `text` is not a complete answer, as a clause that follows the subagent's name."""


def build_child_result(
    tool_call: ToolCall, ref_prefix: str, run: ChildRun, max_tokens: int, counter: TokenCounter
) -> ToolMessage:
    """Return the result that the parent's model reads, with the evidence in its artifact.

    Args:
        tool_call: The parent's call, which has the subagent's name.
        ref_prefix: Prepended to the child's refs, so that they differ from the parent's.
        run: The child's final state, error and usage.
        max_tokens: The maximum token count of the text.
        counter: The parent's token counter.
    """
    name = tool_call["name"]
    transcript, record_store = open_thread(run.state)
    answer, failure = _extract_outcome(run, transcript)
    quoted_answer = quote_lines(answer)
    fact_states = _load_new_facts(transcript, record_store)

    label = f"Error: {name} {failure}. Its last output" if failure else "Answer"
    answer_ref = f"{ref_prefix}answer"
    truncated_label = f"{label} (cut short; whole in {answer_ref})"
    framing = f"{truncated_label}: \n\n{_SOURCE_HINT.format(ref=answer_ref)}"
    available_tokens = max(max_tokens - counter(framing) - _LINE_OVERHEAD_TOKENS, 0)

    # The answer takes priority for up to half of the tokens.
    answer_tokens = min(counter(quoted_answer, available_tokens), available_tokens // 2)
    line_budget = TokenBudget(available_tokens - answer_tokens, counter)
    lines = []
    evidence = {}
    for line in _select_lines(transcript, record_store, fact_states, line_budget):
        lines.append(replace(line, ref=_REF.sub(lambda ref: ref_prefix + ref[0], line.ref)))
        for ref in _REF.findall(line.ref):
            if (index := transcript.resolve_ref(ref)) is not None:
                evidence[ref_prefix + ref] = transcript.parsed_messages[index].text
    sections = "\n".join(ContinuityPacket(lines=lines).render_sections())

    visible_answer = truncate_to_tokens(
        quoted_answer, available_tokens - counter(sections), counter
    )
    if not answer:
        heading = f"Error: {name} {failure}."
    elif visible_answer == quoted_answer:
        heading = f"{label}: {visible_answer}"
    else:
        evidence[answer_ref] = answer
        heading = f"{truncated_label}: {visible_answer}"
    hint = _SOURCE_HINT.format(ref=min(evidence)) if evidence else ""

    artifact = {
        "answer": bool(answer),
        "facts": [
            dump_fact(fact)
            for fact_state in fact_states
            for fact in (fact_state.current, *fact_state.conflicts)
        ],
        "evidence": evidence,
        "usage": dict(run.usage) if run.usage else None,
    }
    return ToolMessage(
        "\n".join(filter(None, (heading, sections, hint))),
        name=name,
        tool_call_id=tool_call["id"],
        status="error" if failure else "success",
        artifact={CONTINUITY_KEY: add_trust_flag(artifact)},
    )


def _extract_outcome(run: ChildRun, transcript: Transcript) -> _Outcome:
    """Return the structured response as JSON, else the last answer or `return_direct` results."""
    if run.error is not None:
        # An exception's text is written for developers, and may contain credentials.
        cause = type(run.error).__name__
        if isinstance(run.error, BudgetExceededError):
            cause += f" ({run.error})"
        return _Outcome("", f"failed with {cause}, and may have done part of the task")
    structured_response = run.state.get("structured_response")
    if structured_response is not None:
        return _Outcome(to_json(structured_response, fallback=str).decode())

    answer_index = transcript.find_last_index("assistant")
    last_message = transcript.parsed_messages[-1]
    if last_message.role == "tool":
        results = [
            message
            for message in transcript.parsed_messages[answer_index + 1 :]
            if message.role == "tool"
        ]
        text = "\n".join(result.text for result in results).strip()
        if any(result.is_error for result in results):
            return _Outcome(text, "ended on a failed tool call")
    elif last_message.role == "assistant":
        text = last_message.text.strip()
        response = transcript.messages[-1]
        if isinstance(response, AIMessage) and is_incomplete_response(response):
            return _Outcome(text, "was cut off by its provider before it finished")
        if last_message.tool_calls:
            return _Outcome(text, "stopped before its last tool calls ran")
    else:
        text = ""
    return _Outcome(text) if text else _Outcome("", "ended without an answer")


def _load_new_facts(transcript: Transcript, record_store: RecordStore) -> list[FactState]:
    """Return, by priority, the facts that the child did not receive in a handoff message."""
    handoff_ids = {parsed.id for parsed in transcript.parsed_messages if parsed.role == "packet"}
    fact_states = sort_by_priority(load_facts(record_store).values())
    return [state for state in fact_states if state.current.source not in handoff_ids]


def _select_lines(
    transcript: Transcript,
    record_store: RecordStore,
    fact_states: Sequence[FactState],
    token_budget: TokenBudget,
) -> list[Line]:
    """Return the lines for facts and tool calls that fit `token_budget`."""
    fact_lines = (
        Line(section="facts", **format_fact_line(state, transcript)._asdict())
        for state in fact_states
    )
    selected = token_budget.select_fitting(
        ((line, line.render()) for line in fact_lines),
        _FACTS_FRACTION,
        overhead_tokens=_LINE_OVERHEAD_TOKENS,
    )
    lines = [line for line, _ in selected]
    history = CompactionInput(
        transcript=transcript,
        records=record_store,
        cutoff_index=len(transcript),
        count_tokens=token_budget.counter,
        target_tokens=token_budget.remaining_tokens,
        max_tokens=token_budget.remaining_tokens,
    )
    return lines + select_action_lines(history, _LINE_OVERHEAD_TOKENS)
