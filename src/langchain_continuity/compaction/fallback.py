"""Makes an oversized request fit by removing the least important content first."""

from collections.abc import Mapping
from functools import partial

from langchain_continuity.compaction.cutoff import PacketWriter, compact_history
from langchain_continuity.errors import BudgetExceededError
from langchain_continuity.excerpts.excerpt import Shrinker
from langchain_continuity.messages.parsed_message import TOKENS_PER_MESSAGE
from langchain_continuity.request.budget import Item, Kind, compute_working_size, pack
from langchain_continuity.request.call import Call
from langchain_continuity.request.reasons import ExclusionReason
from langchain_continuity.request.records import ContextInjection
from langchain_continuity.request.renderer import iter_valid_cutoffs
from langchain_continuity.request.request_message import RequestMessage
from langchain_continuity.request.server_turns import find_unfinished_start, is_continuation
from langchain_continuity.request.trigger import Thresholds, choose_cutoff
from langchain_continuity.tool_results.truncation import truncate_messages, truncate_results_to_fit

_RESTATEMENT_TARGET_TOKENS = 1_500
_MAX_RESTATEMENT_TOKENS = 8_000

# By report section, the name that `BudgetExceededError` shows and the priority.
_REQUIRED_ITEMS: Mapping[str, tuple[str, Kind]] = frozendict(
    system=("system prompt", "instructions"),
    pinned=("pinned content", "instructions"),
    request=("current request", "request"),
)


def check_required_content(call: Call) -> None:
    """Raise `BudgetExceededError` if the required content alone exceeds `call.token_limit`."""
    pack(_build_items(call, call.rendered.required_messages), call.token_limit)


def truncate_user_message(call: Call) -> None:
    """Truncate the last user message to half of the tokens that the instructions leave."""
    token_limit = call.token_limit
    instructions = (
        message for message in call.request_messages if message.section in ("system", "pinned")
    )
    free_tokens = token_limit - call.prefix.tokens - call.count_tokens(instructions, token_limit)
    index = call.transcript.last_user_index
    if index < 0 or free_tokens <= 0:
        return
    media_tokens = call.transcript.parsed_messages[index].media_tokens
    keep_media = media_tokens < free_tokens // 2
    if keep_media:
        free_tokens -= media_tokens
    max_tokens = free_tokens // 2 - TOKENS_PER_MESSAGE
    truncate_messages(call, {index: max_tokens}, {}, keep_media=keep_media)


def has_new_provider_compaction(call: Call) -> bool:
    """Return whether the provider has compacted messages after the stored cutoff."""
    return call.rendered.tail_index > max(call.cutoff_index, call.transcript.preamble_count)


def adopt_provider_compaction(call: Call, write_packet: PacketWriter | None) -> None:
    """Move the cutoff to a new compaction block of the provider's, and restate what it may lose.

    The packet is small, because the provider's summary covers the history and because a large one
    would trigger the provider's compaction again.
    """
    tail_index = call.rendered.tail_index
    compact_history(
        call, tail_index, write_packet, _RESTATEMENT_TARGET_TOKENS, _MAX_RESTATEMENT_TOKENS
    )


def fit_request(
    call: Call, write_packet: PacketWriter | None, shrinkers: Mapping[str, Shrinker]
) -> None:
    """Apply increasingly lossy reductions until the request fits `call.token_limit`.

    Args:
        call: The model call.
        write_packet: Writes the packet for compacted messages, if any middleware does.
        shrinkers: The application's truncation functions, by tool name.

    Raises:
        BudgetExceededError: The request does not fit after the last reduction.
    """
    for reduce_request in (
        partial(_compact_old_messages, write_packet=write_packet),
        _drop_optional_injections,
        partial(truncate_results_to_fit, shrinkers=shrinkers),
        partial(_compact_all_messages, write_packet=write_packet),
        _drop_optional_injections,
        partial(_drop_packet, write_packet=write_packet),
    ):
        if call.remaining_tokens >= 0:
            return
        reduce_request(call)
    if call.remaining_tokens >= 0:
        return

    is_unfinished = find_unfinished_start(call.transcript) < len(call.transcript)
    optional_name = "unfinished turn" if is_unfinished else "marker for what is left out"
    tokens_by_name: dict[str, int] = {}
    for item in _build_items(call, call.request_messages):
        is_required = item.kind in ("instructions", "request")
        name = item.name if is_required else optional_name
        tokens_by_name[name] = tokens_by_name.get(name, 0) + item.tokens
    raise BudgetExceededError(tokens_by_name, call.token_limit)


def _compact_old_messages(call: Call, write_packet: PacketWriter | None) -> None:
    # Without a packet to replace them, more of the latest messages are worth retaining.
    keep_tokens = 0 if write_packet else compute_working_size(call.available_tokens) // 2
    cutoff_index = choose_cutoff(call, Thresholds(keep_tokens=keep_tokens))
    # At an unchanged cutoff, rewriting an earlier call's packet can still make it smaller.
    if cutoff_index > call.cutoff_index or (cutoff_index and not call.log.compacted):
        compact_history(call, cutoff_index, write_packet, Thresholds().compute_target_tokens(call))


def _drop_optional_injections(call: Call) -> None:
    injections_by_name = {
        _format_item_name(injection): injection
        for message in call.request_messages
        if (injection := message.injection) and injection.is_optional
    }
    for item in pack(_build_items(call, call.request_messages), call.token_limit).excluded:
        if injection := injections_by_name.get(item.name):
            cause = call.log.prefix_break_cause or "a note dropped to fit"
            call.remove_injections([injection], cause)
            section = injection.section
            call.log.record_exclusion(section, section, ExclusionReason.OVER_BUDGET)


def _compact_all_messages(call: Call, write_packet: PacketWriter | None) -> None:
    """Also compact the latest tool call, which truncation cannot fix if its arguments are large."""
    transcript = call.transcript
    cutoff_index = len(transcript)
    if transcript.last_user_index == cutoff_index - 1 or is_continuation(transcript, cutoff_index):
        cutoff_index = next(iter_valid_cutoffs(transcript, call.cutoff_index), call.cutoff_index)
    if cutoff_index > transcript.preamble_count:
        compact_history(call, cutoff_index, write_packet, Thresholds().compute_target_tokens(call))


def _drop_packet(call: Call, write_packet: PacketWriter | None) -> None:
    if call.cutoff_index:
        compact_history(call, call.cutoff_index, write_packet, target_tokens=0, max_tokens=0)


def _build_items(call: Call, messages: list[RequestMessage]) -> list[Item]:
    """Return the non-empty inputs of `pack` for the request's prefix and for `messages`."""
    counter = call.counter
    token_limit = call.token_limit
    items = [
        Item("system prompt", call.prefix.system_tokens, "instructions"),
        Item("tool schemas", call.prefix.tools_tokens, "instructions"),
    ]
    kind: Kind
    for message in messages:
        if message.section in _REQUIRED_ITEMS:
            name, kind = _REQUIRED_ITEMS[message.section]
        elif message.injection and message.injection.is_optional:
            name = _format_item_name(message.injection)
            kind = "history"
        else:
            name = message.section
            kind = "evidence"
        items.append(Item(name, message.count_tokens(counter, token_limit), kind))
    return [item for item in items if item.tokens]


def _format_item_name(injection: ContextInjection) -> str:
    return f"{injection.section} {injection.key}"
