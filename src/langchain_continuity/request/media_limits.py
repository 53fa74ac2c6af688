"""Keeps a request within the provider's byte and image limits, by omitting the oldest media."""

from collections.abc import Sequence
from typing import NamedTuple

from langchain_continuity import providers
from langchain_continuity.messages.content import get_media_blocks
from langchain_continuity.providers.media import MediaPayload, measure_media_payload
from langchain_continuity.providers.request_limits import (
    RequestLimits,
    is_image_count_error,
    is_request_size_error,
)
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import enable_tools
from langchain_continuity.request.records import OmittedMediaRecord
from langchain_continuity.request.request_message import (
    REQUIRED_SECTIONS,
    RequestMessage,
    has_fixed_content,
)
from langchain_continuity.state.record_store import Record, compute_prefix_checksum
from langchain_continuity.text.markup import RECALL

_TARGET_UTILIZATION = 0.5
"""Omitting media invalidates the prompt cache, so it leaves this fraction of a limit in use."""
_REJECTED_FRACTION = 0.7
"""The limit after a rejection, as a fraction of the rejected request's bytes or images."""
_JSON_BYTES_PER_TEXT_BYTE = 1.2
_BYTES_PER_TOKEN = 6
"""An upper estimate, for the parts of a request of which only the token count is known."""
_BYTES_PER_MESSAGE = 300


class LearnedLimits(Record):
    """The limits that a provider's rejections imply. `key` is the model's name."""

    family = "request_limits"

    max_bytes: int | None = None
    max_images: int | None = None


class _Media(NamedTuple):
    """One image or file that the request holds."""

    message_index: int
    ordinal: int
    """Its index among the media blocks of the message in the transcript."""
    payload: MediaPayload
    is_required: bool
    """Whether it must be sent: it is pinned, the current request's, or cannot become a notice."""
    is_new: bool
    """Whether it follows the last assistant message and is not before the current request."""


def enforce_media_limits(call: Call) -> None:
    """Replace media by refs, oldest first, until the request is within the provider's limits."""
    limits = _get_limits(call)
    if limits == RequestLimits():
        return
    all_media = _list_media(call)
    omitted = [
        item for item in all_media if not item.is_required and limits.is_oversized(item.payload)
    ]
    retained = [item for item in all_media if item not in omitted]
    text_bytes = _estimate_text_bytes(call)

    def compute_utilization() -> float:
        return limits.compute_utilization([item.payload for item in retained], text_bytes)

    if compute_utilization() > 1:
        for item in [item for item in retained if not item.is_required]:
            if compute_utilization() <= (1 if item.is_new else _TARGET_UTILIZATION):
                break
            retained.remove(item)
            omitted.append(item)
    _omit_media(call, omitted)


def handle_media_error(call: Call, error: Exception) -> bool:
    """Omit media if `error` rejects the request's bytes or images. Return whether to retry.

    There is one retry and the limit is unknown, so all media that the model has seen is omitted.
    """
    is_size_error = is_request_size_error(error)
    if not (is_size_error or is_image_count_error(error)):
        return False
    all_media = _list_media(call)
    optional = [item for item in all_media if not item.is_required]
    if not optional:
        return False
    omitted = [item for item in optional if not item.is_new] or optional[: (len(optional) + 1) // 2]
    retained = [item for item in all_media if item not in omitted]

    learned = call.ledger.get(LearnedLimits, call.model_name) or LearnedLimits(key=call.model_name)
    if is_size_error:
        text_bytes = _estimate_text_bytes(call)
        rejected_bytes = text_bytes + _count_bytes(all_media)
        # The notices add some text to what is retained.
        retained_bytes = text_bytes + _count_bytes(retained) + _BYTES_PER_MESSAGE * len(omitted)
        update = {"max_bytes": int(max(_REJECTED_FRACTION * rejected_bytes, 1.1 * retained_bytes))}
    else:
        rejected_count = _count_images(all_media)
        update = {
            "max_images": int(max(_REJECTED_FRACTION * rejected_count, _count_images(retained), 1))
        }
    call.ledger.put(learned.model_copy(update=update))
    _omit_media(call, omitted)
    call.log.events.append(
        f"the provider refused the request's size; retried without {len(omitted)} images or files"
    )
    return True


def _get_limits(call: Call) -> RequestLimits:
    model = call.request.model
    limits = providers.get_provider(model).get_request_limits(model)
    if learned := call.ledger.get(LearnedLimits, call.model_name):
        return limits._replace(
            max_bytes=min(limits.max_bytes, learned.max_bytes or limits.max_bytes),
            max_images=min(limits.max_images, learned.max_images or limits.max_images),
        )
    return limits


def _list_media(call: Call) -> list[_Media]:
    """Return the images and files of the rendered request, oldest first."""
    transcript = call.transcript
    first_new_index = max(transcript.find_last_index("assistant"), transcript.last_user_index)
    record = call.ledger.get(OmittedMediaRecord)
    all_media = []
    for rendered in call.rendered.messages:
        index = rendered.message_index
        if index < 0 or not rendered.parsed.media_tokens:
            continue
        blocks = get_media_blocks(transcript.messages[index].content)
        omitted_ordinals = record.ordinals.get(index, ()) if record else ()
        is_required = _is_required(call, rendered)
        all_media += [
            _Media(
                index, ordinal, measure_media_payload(block), is_required, index >= first_new_index
            )
            for ordinal, block in enumerate(blocks)
            if ordinal not in omitted_ordinals
        ]
    return all_media


def _is_required(call: Call, rendered: RequestMessage) -> bool:
    return (
        rendered.section in REQUIRED_SECTIONS
        or rendered.message_index in call.rendered.pinned_indexes
        or rendered.parsed.role == "assistant"
        or has_fixed_content(rendered.message, rendered.parsed)
    )


def _estimate_text_bytes(call: Call) -> int:
    """Estimate the bytes of the request body without its media."""
    byte_count = float(_BYTES_PER_TOKEN * call.prefix.tokens)
    for rendered in call.rendered.messages:
        parsed = rendered.parsed
        byte_count += _BYTES_PER_MESSAGE
        byte_count += _JSON_BYTES_PER_TEXT_BYTE * len(parsed.serialized_text.encode())
        blob_tokens = parsed.provider_blocks.blob_tokens if parsed.provider_blocks else 0
        byte_count += _BYTES_PER_TOKEN * (blob_tokens + rendered.reasoning_tokens)
    return int(byte_count)


def _count_bytes(media: Sequence[_Media]) -> int:
    return sum(item.payload.byte_count for item in media)


def _count_images(media: Sequence[_Media]) -> int:
    return sum(item.payload.is_image for item in media)


def _omit_media(call: Call, omitted: Sequence[_Media]) -> None:
    if not omitted:
        return
    record = call.ledger.get(OmittedMediaRecord)
    ordinals = dict(record.ordinals) if record else {}
    for item in omitted:
        ordinals[item.message_index] = [*ordinals.get(item.message_index, ()), item.ordinal]
    checksum = compute_prefix_checksum(call.transcript, max(ordinals) + 1)
    call.ledger.put(OmittedMediaRecord(prefix_checksum=checksum, ordinals=ordinals))
    enable_tools(call, RECALL)
    if min(item.message_index for item in omitted) < call.sent_count:
        call.log.prefix_break_cause = call.log.prefix_break_cause or "old media left out"
