"""The state records of tool selection."""

from langchain_continuity.request.deferred_tools import ToolAddition
from langchain_continuity.state.record_store import Record


class SelectedTools(Record):
    """The selected tools in the request's tool list."""

    family = "tools_chosen"

    names: list[str]
    unused_tokens: int = 0
    """What they left of the tools' share when they were selected."""


class ToolSearchResult(Record):
    """The result of one `find_tools` call. The record's key is the tool call's ID."""

    family = "tools_found"

    names: list[str]
    other_names: tuple[str, ...] = ()
    """Weaker matches, which the result lists but the next request need not offer."""


class SelectedToolAddition(ToolAddition):
    """Selected tools that a message adds, so that the request's tool list does not change."""

    family = "tool_note"
