"""Caches the records of a run without a checkpointer, for a caller that passes its answer back.

This keeps the request prefix and the refs stable between turns. After a cache miss, the records are
rebuilt from the messages and the application's input, which are all that a cache hit may depend on.
"""

from collections.abc import Hashable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, AnyMessage

from langchain_continuity.cache import Cache
from langchain_continuity.facts.repository import load_fact_records
from langchain_continuity.messages.transcript import parse_transcript
from langchain_continuity.request.call import Call
from langchain_continuity.request.pins import ThreadPin
from langchain_continuity.state.record_store import RecordStore, merge_patch
from langchain_continuity.state.refs import RefArchive, RefTable, count_numbered_messages
from langchain_continuity.state.removal_log import find_run_checkpoints
from langchain_continuity.state.scope import get_scope
from langchain_continuity.text.serialization import compute_digest


class _CachedRun(NamedTuple):
    input_digest: str
    records: dict[str, Any]


_RUN_CACHE: Cache[_CachedRun] = Cache()


def cache_stateless_run(
    call: Call, answer: AIMessage | None, *, has_structured_response: bool
) -> None:
    """Cache `call.ledger` if `answer` ends a run that has no checkpointer.

    A checkpointed thread is never cached, so that deleting the thread deletes its records.
    """
    if answer is None or not answer.id:
        return
    is_final_answer = has_structured_response or not answer.tool_calls
    if is_final_answer and not find_run_checkpoints(call.thread_id, call.io):
        input_digest = _compute_input_digest(call, call.transcript.persisted_count)
        cached_run = _CachedRun(input_digest, call.ledger.serialize_records())
        _RUN_CACHE.put(_build_cache_key(call.thread_id, call.context, answer.id), cached_run)


def restore_stateless_refs(
    record_store: RecordStore, messages: Sequence[AnyMessage], thread_id: str | None, context: Any
) -> None:
    """Copy to `record_store` the refs of the run that produced the last answer in `messages`.

    They apply if the caller has removed or edited earlier messages, but not if it has added any.
    """
    answer_indexes = (i for i in reversed(range(len(messages))) if messages[i].type == "ai")
    answer_index = next(answer_indexes, None)
    if answer_index is None:
        return
    cached_run = _RUN_CACHE.get(_build_cache_key(thread_id, context, messages[answer_index].id))
    if cached_run is None:
        return
    cached_store = RecordStore(cached_run.records)
    if count_numbered_messages(cached_store, parse_transcript(messages)) == answer_index:
        for record in (*cached_store.all(RefArchive), *cached_store.all(RefTable)):
            record_store.put(record)


def restore_stateless_run(call: Call) -> None:
    """Merge into `call.ledger` the cached records of the run that produced the last answer."""
    answer_index = call.transcript.find_last_index("assistant")
    if answer_index < 0:
        return
    answer_id = call.transcript.parsed_messages[answer_index].id
    cached_run = _RUN_CACHE.get(_build_cache_key(call.thread_id, call.context, answer_id))
    if cached_run and cached_run.input_digest == _compute_input_digest(call, answer_index):
        records = merge_patch(cached_run.records, call.ledger.serialize_records())
        call.ledger = RecordStore(records)
        call.ledger.patch = deepcopy(records)


def _build_cache_key(thread_id: str | None, context: Any, answer_id: str | None) -> Hashable:
    return thread_id, *get_scope(context).items(), answer_id


def _compute_input_digest(call: Call, message_count: int) -> str:
    """Return a digest of the first `message_count` messages, the pins and the application's facts.

    Injections and packets repeat all of them.
    """
    pins = {record.pin.model_dump_json() for record in call.ledger.all(ThreadPin)}
    facts = {
        record.fact.model_dump_json(exclude={"time", "position", "recorded_at"})
        + ("" if record.fact.time == record.fact.recorded_at else str(record.fact.time))
        for record in load_fact_records(call.ledger)
        if record.source_digest is None
    }
    prefix_digest = call.transcript.get_prefix_digest(message_count)
    return compute_digest([prefix_digest, sorted(pins), sorted(facts)])
