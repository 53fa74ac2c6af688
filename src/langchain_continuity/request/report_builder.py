"""Builds the report of a model call and delivers it."""

import logging
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any
from uuid import uuid4

from langchain.agents.middleware import ModelRequest
from langchain_core.callbacks import adispatch_custom_event, dispatch_custom_event
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from pydantic import Field
from xxhash import xxh3_64_hexdigest

from langchain_continuity.reports.report import RECORDED_FIELDS, ContextReport, ReportItem
from langchain_continuity.reports.telemetry import record_report_metrics
from langchain_continuity.request.calibration import get_calibration
from langchain_continuity.request.call import Call
from langchain_continuity.request.prefix import get_tool_name
from langchain_continuity.request.reasons import ExclusionReason, PrefixBreak
from langchain_continuity.request.records import CutoffRecord, SentMessagesRecord
from langchain_continuity.request.request_message import RequestMessage
from langchain_continuity.request.unmanaged_size import (
    count_unmanaged_prefix_tokens,
    estimate_transcript_tokens,
)
from langchain_continuity.request.usage import estimate_cached_tokens
from langchain_continuity.state.record_store import Record, compute_prefix_checksum
from langchain_continuity.text.markup import format_ref_range

logger = logging.getLogger("langchain_continuity")

_LEADING_DIGEST_COUNT = 8
_GROUPED_SECTIONS = ("history", "results")


class LastRequest(Record):
    """Digests of the previous request, used to measure how much of it the next one repeats."""

    family = "last_request"

    model: str
    tools_digest: Annotated[str, Field(alias="tools")]
    prefix_digest: Annotated[str, Field(alias="head")]
    messages_digest: Annotated[str, Field(alias="messages")]
    sent_count: Annotated[int, Field(alias="count")]
    leading_digests: Annotated[list[str], Field(alias="opens")]
    """A digest of each of the first messages, which a compaction may leave unchanged."""
    conversation: str = ""


def build_report(
    call: Call, original_request: ModelRequest[Any], response: AIMessage | None
) -> ContextReport:
    """Return the report of `call`.

    Args:
        call: The model call.
        original_request: The request as it reached the first of the library's middlewares.
        response: The model's response, or `None` if the call failed.
    """
    messages = call.request_messages
    token_counts = count_message_tokens(call)
    section_tokens = _count_section_tokens(call, token_counts)
    has_estimates = any(
        message.parsed.media_tokens or message.reasoning_tokens for message in messages
    )

    tool_names = [*map(get_tool_name, call.request.tools), *call.log.added_tools]
    called_names = [tool_call["name"] for tool_call in response.tool_calls] if response else []
    callable_names = {*tool_names, *call.prefix.output_tools}

    last_request = call.ledger.get(LastRequest)
    repeated_tokens, prefix_break = _compare_with_last_request(call, last_request, token_counts)
    call.log.transcript_tokens = estimate_transcript_tokens(call)
    unmanaged_prefix_tokens = count_unmanaged_prefix_tokens(call, original_request)

    parents = _get_parent_nodes(call)
    conversation = ""
    if parents or call.thread_id is None:  # `thread_id` does not identify this conversation.
        previous_conversation = last_request.conversation if last_request else ""
        conversation = previous_conversation or uuid4().hex[:12]

    return ContextReport(
        thread_id=call.thread_id,
        agent=get_agent_name(),
        parents=parents,
        conversation=conversation,
        model=call.model_name,
        budget=call.effective_budget.input_tokens,
        tokens=sum(section_tokens.values()),
        sections={section: tokens for section, tokens in section_tokens.items() if tokens},
        unmanaged_tokens=unmanaged_prefix_tokens + call.log.transcript_tokens,
        exact=call.counter.is_exact and not has_estimates,
        scale=get_calibration(call.ledger, call.model_name).scale,
        items=[
            *_iter_compacted_items(call),
            *_iter_sent_items(call, token_counts),
            *call.log.excluded,
        ],
        tools=tool_names,
        tool_calls=called_names,
        unoffered_calls=[name for name in called_names if name not in callable_names],
        usage=dict(response.usage_metadata) if response and response.usage_metadata else None,
        reused_tokens=estimate_cached_tokens(
            call, repeated_tokens, response, is_prefix_broken=prefix_break is not None
        ),
        prefix_break=prefix_break,
        prices=call.cost_model.prices,
        compacted=call.log.compacted,
        events=call.log.events,
    )


def count_message_tokens(call: Call) -> list[int]:
    """Return the token count of every message, even if the request does not fit."""
    if call.remaining_tokens >= 0:
        return call.message_token_counts
    counter = call.counter
    token_limit = call.token_limit
    return [message.count_tokens(counter, token_limit) for message in call.request_messages]


def _count_section_tokens(call: Call, token_counts: Sequence[int]) -> dict[str, int]:
    prefix = call.prefix
    section_tokens = {"tools": prefix.tools_tokens, "system": prefix.system_tokens}
    for message, token_count in zip(call.request_messages, token_counts, strict=True):
        section_tokens[message.section] = section_tokens.get(message.section, 0) + token_count

    # Merging saves a few tokens, which are credited to the first injection's section.
    token_limit = call.token_limit
    for merged in call.merged_messages:
        if merged.merged_injections:
            components = (merged.unmerged or merged, *merged.merged_injections)
            separate_tokens = call.count_tokens(components, token_limit)
            saved_tokens = separate_tokens - call.count_tokens([merged], token_limit)
            section_tokens[merged.merged_injections[0].section] -= max(saved_tokens, 0)
    return section_tokens


def _get_parent_nodes(call: Call) -> list[str]:
    """Return the names of the enclosing nodes, from a namespace like `tools:<id>|model:<id>`."""
    info = call.request.runtime.execution_info
    if info is None:
        return []
    nodes = (segment.partition(":")[0] for segment in info.checkpoint_ns.split("|")[:-1])
    # A numeric segment counts the subgraphs of one node.
    return [node for node in nodes if not node.isdigit()]


def _iter_compacted_items(call: Call) -> Iterator[ReportItem]:
    """Yield an item for the compacted messages on each side of the retained user message."""
    transcript = call.transcript
    cutoff = call.ledger.get(CutoffRecord)
    if cutoff is None:
        return
    reason = ExclusionReason.OVER_BUDGET if cutoff.text else ExclusionReason.COMPACTED
    start = max(transcript.preamble_count, cutoff.retained_prefix_count)
    for indexes in (
        range(start, cutoff.last_user_index),
        range(max(cutoff.last_user_index + 1, start), cutoff.cutoff_index),
    ):
        if indexes:
            refs = format_ref_range(transcript.get_ref(indexes[0]), transcript.get_ref(indexes[-1]))
            yield ReportItem(ref=refs, section="history", status="excluded", reason=reason)


def _iter_sent_items(call: Call, token_counts: Sequence[int]) -> Iterator[ReportItem]:
    """Yield one item for each run of unchanged history, and one for every other message."""
    messages = call.request_messages
    transcript = call.transcript
    ungrouped = {
        position
        for position, message in enumerate(messages)
        if message.change_reason
        or message.message_index < 0
        or message.section not in _GROUPED_SECTIONS
    }
    boundaries = {0, len(messages), *ungrouped, *(position + 1 for position in ungrouped)}
    for start, stop in pairwise(sorted(boundaries)):
        first = messages[start]
        if first.message_index >= 0:
            last_ref = transcript.get_ref(messages[stop - 1].message_index)
            ref = format_ref_range(transcript.get_ref(first.message_index), last_ref)
        else:
            ref = first.section
        yield ReportItem(
            ref=ref,
            section=first.section if start in ungrouped else "history",
            status="trimmed" if first.change_reason else "included",
            tokens=sum(token_counts[start:stop]),
            reason=first.change_reason,
            shortened=_is_shortened(call, first),
        )


def _is_shortened(call: Call, message: RequestMessage) -> bool:
    """Return whether `message` has less text or media than its original in the transcript."""
    if not message.change_reason or message.message_index < 0:
        return False
    sent = message.parsed
    original = call.transcript.parsed_messages[message.message_index]
    return len(sent.text) < len(original.text) or sent.media_tokens < original.media_tokens


def _compute_messages_digest(messages: Sequence[RequestMessage]) -> str:
    digests = [message.parsed.digest for message in messages]
    return xxh3_64_hexdigest(struct.pack(f">{len(digests)}Q", *digests))


def _compute_leading_digests(messages: Sequence[RequestMessage]) -> list[str]:
    return [f"{message.parsed.digest:016x}"[:6] for message in messages[:_LEADING_DIGEST_COUNT]]


def _compare_with_last_request(
    call: Call, last_request: LastRequest | None, token_counts: Sequence[int]
) -> tuple[int, str | None]:
    """Return the leading tokens shared with `last_request`, and what changed in it, if anything."""
    if last_request is None:
        return 0, None
    prefix = call.prefix
    if last_request.model != call.model_name:
        return 0, PrefixBreak.MODEL
    if last_request.tools_digest != f"{prefix.tools_digest:x}":
        return 0, PrefixBreak.TOOLS
    if last_request.prefix_digest != f"{prefix.digest:x}":
        return prefix.tools_tokens, PrefixBreak.SYSTEM_PROMPT

    messages = call.request_messages
    sent_count = last_request.sent_count
    if last_request.messages_digest == _compute_messages_digest(messages[:sent_count]):
        return prefix.tokens + sum(token_counts[:sent_count]), None

    repeated_tokens = prefix.tokens
    for old_digest, new_digest, token_count in zip(
        last_request.leading_digests, _compute_leading_digests(messages), token_counts, strict=False
    ):
        if old_digest != new_digest:
            break
        repeated_tokens += token_count
    return repeated_tokens, call.log.prefix_break_cause or PrefixBreak.EARLIER_MESSAGES


def record_request(call: Call, report: ContextReport) -> None:
    """Store the digests and sizes with which the next call compares its request."""
    prefix = call.prefix
    messages = call.request_messages
    call.ledger.put(
        LastRequest(
            model=call.model_name,
            tools_digest=f"{prefix.tools_digest:x}",
            prefix_digest=f"{prefix.digest:x}",
            messages_digest=_compute_messages_digest(messages),
            sent_count=len(messages),
            leading_digests=_compute_leading_digests(messages),
            conversation=report.conversation,
        )
    )
    checksum = compute_prefix_checksum(call.transcript)
    call.ledger.put(SentMessagesRecord(prefix_checksum=checksum, tokens=call.log.transcript_tokens))


async def deliver_report(
    call: Call, report: ContextReport, callbacks: Iterable[Callable[[ContextReport], object]]
) -> None:
    """Send `report` to the metrics, the logger, any tracers and each of `callbacks`."""
    record_report_metrics(report)
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", report, extra={"context_report": _dump_without_texts(report)})
    if getattr(get_run_config().get("callbacks"), "handlers", None):
        payload = _dump_without_texts(report)
        await call.io.call(dispatch_custom_event, adispatch_custom_event, "context_report", payload)
    for callback in callbacks:
        try:
            await call.io.resolve_awaitable(callback(report))
        except Exception:
            # The response has been billed, so a failing callback must not discard it.
            logger.exception("on_report failed")


def get_agent_name() -> str:
    """Return the `name` of the running agent, or an empty string."""
    return str(get_run_config().get("metadata", {}).get("lc_agent_name") or "")


def get_run_config() -> RunnableConfig:
    """Return the config of the current run, or an empty one outside any run."""
    try:
        return get_config()
    except RuntimeError:  # `ManagedModel` was called outside any run.
        return {}


def _dump_without_texts(report: ContextReport) -> dict[str, object]:
    return report.model_dump(exclude=RECORDED_FIELDS)
