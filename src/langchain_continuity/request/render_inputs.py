"""Collects everything that the renderer reads from the transcript, the records and the model."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.providers.token_profile import ModelTokenProfile
from langchain_continuity.request.pins import (
    Pin,
    find_pinned_indexes,
    get_active_pins,
    get_evicted_indexes,
)
from langchain_continuity.request.provider_compaction import (
    ProviderCompaction,
    find_provider_compaction,
)
from langchain_continuity.request.records import (
    ContextInjection,
    CutoffRecord,
    MessageOverride,
    OmittedMediaRecord,
    ReasoningDroppedRecord,
)
from langchain_continuity.request.server_turns import (
    find_broken_call_ids,
    find_provider_block_indexes,
)
from langchain_continuity.state.record_store import RecordStore


class RenderInputs(NamedTuple):
    """Everything that a rendered request depends on."""

    transcript: Transcript
    token_profile: ModelTokenProfile
    cutoff: CutoffRecord | None
    compacted_indexes: range
    """The messages that were compacted. `stop` is the first message of the retained tail."""
    pins: tuple[Pin, ...]
    pinned_indexes: frozenset[int]
    evicted_indexes: frozenset[int]
    """The results of pinned tools that do not fit, and so are not in `pinned_indexes`."""
    reasoning_start_index: int
    """Messages before this index are sent without their prefix-dependent reasoning."""
    overrides: Mapping[int, Sequence[MessageOverride]]
    """By message index, the overrides that may apply to it, newest first."""
    injections: Mapping[int, Sequence[ContextInjection]]
    """By message index, the injections that precede it, in order."""
    omitted_media: Mapping[int, Sequence[int]]
    """See `OmittedMediaRecord.ordinals`."""
    provider_compaction: ProviderCompaction | None
    unusable_compaction_indexes: frozenset[int]
    """The messages that are sent without their compaction block."""
    broken_call_ids: frozenset[str]
    """The server tool calls that are not sent, because their call or their result is missing."""


def load_render_inputs(
    transcript: Transcript, record_store: RecordStore, token_profile: ModelTokenProfile
) -> RenderInputs:
    """Return the renderer's inputs for `transcript` and the records in `record_store`."""
    cutoff = record_store.get(CutoffRecord)
    compacted_start = compacted_stop = transcript.preamble_count
    rendered_ranges = []
    if cutoff:
        compacted_start = max(compacted_start, cutoff.retained_prefix_count)
        compacted_stop = max(compacted_stop, cutoff.cutoff_index)
        rendered_ranges.append(range(cutoff.last_user_index, cutoff.last_user_index + 1))

    block_indexes = find_provider_block_indexes(transcript, compacted_stop)
    provider_compaction, unusable_indexes = find_provider_compaction(
        transcript, record_store, token_profile.provider, block_indexes
    )
    if provider_compaction:
        compacted_stop = max(compacted_stop, provider_compaction.cutoff_index)
        block_indexes = [index for index in block_indexes if index >= compacted_stop]
    rendered_ranges += [range(compacted_start), range(compacted_stop, len(transcript))]

    pins = get_active_pins(record_store)
    evicted_indexes = get_evicted_indexes(record_store)
    reasoning_dropped = record_store.get(ReasoningDroppedRecord)
    omitted_media = record_store.get(OmittedMediaRecord)
    return RenderInputs(
        transcript=transcript,
        token_profile=token_profile,
        cutoff=cutoff,
        compacted_indexes=range(compacted_start, compacted_stop),
        pins=pins,
        pinned_indexes=frozenset(find_pinned_indexes(pins, transcript)) - evicted_indexes,
        evicted_indexes=evicted_indexes,
        reasoning_start_index=reasoning_dropped.message_index if reasoning_dropped else 0,
        overrides=_group_overrides(record_store.all(MessageOverride), rendered_ranges),
        injections=_group_injections(record_store.all(ContextInjection)),
        omitted_media=omitted_media.ordinals if omitted_media else {},
        provider_compaction=provider_compaction,
        unusable_compaction_indexes=unusable_indexes,
        broken_call_ids=find_broken_call_ids(transcript, block_indexes),
    )


def _group_overrides(
    overrides: Sequence[MessageOverride], rendered_ranges: Sequence[range]
) -> dict[int, list[MessageOverride]]:
    """Group `overrides` by message index, within `rendered_ranges`.

    An override may span the whole thread, and the cost of a call must not grow with the
    compacted part of it.
    """
    by_index: dict[int, list[MessageOverride]] = {}
    for override in sorted(overrides, key=attrgetter("message_count"), reverse=True):
        indexes = override.message_indexes
        for rendered in rendered_ranges:
            for index in range(
                max(indexes.start, rendered.start), min(indexes.stop, rendered.stop)
            ):
                by_index.setdefault(index, []).append(override)
    return by_index


def _group_injections(injections: Sequence[ContextInjection]) -> dict[int, list[ContextInjection]]:
    """Group the `injections` that have content by message index."""
    by_index: dict[int, list[ContextInjection]] = {}
    for injection in sorted(injections, key=attrgetter("sort_key")):
        if injection.text or injection.blocks:
            by_index.setdefault(injection.message_index, []).append(injection)
    return by_index
