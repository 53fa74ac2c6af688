"""Adds selected tools by a message, which leaves the tool list and the prompt cache unchanged."""

from collections.abc import Sequence
from typing import Any

from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import build_tool_addition_blocks
from langchain_continuity.request.reasons import PrefixBreak
from langchain_continuity.tool_selection.inventory import ToolsByName
from langchain_continuity.tool_selection.records import SelectedToolAddition


def try_inject_addition(call: Call, candidates: ToolsByName, names: list[str]) -> bool:
    """Add the tools `names` by a message, and return whether that was possible.

    It requires an earlier request whose prefix can be reused, and a provider that supports it.
    """
    if not call.sent_count:
        return False
    blocks = _build_addition_blocks(call, candidates, names)
    if not blocks:
        return False
    call.add_injection(SelectedToolAddition, (), "+".join(names), blocks=blocks, names=names)
    return True


def has_valid_additions(call: Call, candidates: ToolsByName) -> bool:
    """Return False if an added tool was revoked or redefined, or the provider has changed."""
    return all(
        addition.blocks == _build_addition_blocks(call, candidates, addition.names)
        for addition in call.ledger.all(SelectedToolAddition)
    )


def remove_additions(call: Call) -> None:
    """Remove every message that adds selected tools."""
    call.remove_injections(call.ledger.all(SelectedToolAddition), PrefixBreak.TOOLS)


def _build_addition_blocks(
    call: Call, candidates: ToolsByName, names: Sequence[str]
) -> list[dict[str, Any]] | None:
    """Return the provider's content blocks that add `names`, or None if they cannot be added."""
    if any(name not in candidates for name in names):
        return None
    return build_tool_addition_blocks(call.request.model, [candidates[name] for name in names])
