"""Remembers the files and records that a compaction omitted, so that a return to one is noticed."""

from collections.abc import Container
from typing import Annotated

from pydantic import Field

from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.request.call import Call
from langchain_continuity.state.record_store import ChecksummedRecord, compute_prefix_checksum
from langchain_continuity.text.identifiers import is_identifier
from langchain_continuity.tool_results.invocations import get_tool_rules, list_invocations

_MAX_RESOURCES = 100


class OmittedResources(ChecksummedRecord):
    family = "left_out"

    result_indexes: Annotated[dict[str, list[int]], Field(alias="steps")]
    """By resource, the latest result, which the request does not show in full."""


def record_omitted_resources(
    call: Call, cutoff_index: int, verbatim_indexes: Container[int]
) -> None:
    """Store the latest resources before `cutoff_index` whose last result is not shown whole."""
    start = max(cutoff_index - PARAMETERS.window_messages, 0)
    last_indexes: dict[str, int] = {}
    for invocation in reversed(
        list_invocations(call.transcript, get_tool_rules(call.ledger), range(start, cutoff_index))
    ):
        if len(last_indexes) < _MAX_RESOURCES and is_identifier(invocation.resource_id):
            last_indexes.setdefault(invocation.resource_id, invocation.message_index)
    call.ledger.put(
        OmittedResources(
            prefix_checksum=compute_prefix_checksum(call.transcript, cutoff_index),
            result_indexes={
                resource_id: [index]
                for resource_id, index in last_indexes.items()
                if index not in verbatim_indexes
            },
        )
    )
