"""Merges OpenAI's `configuration_update` blocks, each of which applies until a later one."""

from collections.abc import Iterable, Mapping
from typing import Any

CONFIGURATION_UPDATE = "configuration_update"


def merge_configuration_updates(updates: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return one block that has the effect of all `updates`, applied in order."""
    merged: dict[str, Any] = {}
    for update in updates:
        for key, value in update.items():
            previous = merged.get(key)
            if not (isinstance(previous, dict) and isinstance(value, dict)):
                merged[key] = value
            elif key == "tools":
                merged[key] = _merge_tool_updates(previous, value)
            elif key == "reasoning" and not {"effort", "experimental"}.isdisjoint(value):
                merged[key] = value  # An effort and persistent reasoning exclude each other.
            else:
                merged[key] = previous | value
    merged.pop("id", None)
    return merged


def _merge_tool_updates(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two `tools` fields. Each has either `replace`, or `add` and `remove`."""
    if "replace" in later:
        return dict(later)
    added_tools = list(later.get("add", ()))
    removed_tools = list(later.get("remove", ()))
    changed_keys = set(map(_get_tool_key, added_tools + removed_tools))

    def get_unchanged(field_name: str) -> list[Any]:
        tools = earlier.get(field_name, ())
        return [tool for tool in tools if _get_tool_key(tool) not in changed_keys]

    if "replace" in earlier:
        return {"replace": get_unchanged("replace") + added_tools}
    fields = {
        "add": get_unchanged("add") + added_tools,
        "remove": get_unchanged("remove") + removed_tools,
    }
    return {field_name: tools for field_name, tools in fields.items() if tools}


def _get_tool_key(tool: Mapping[str, Any]) -> tuple[object, ...]:
    return tool.get("server_label"), tool.get("namespace"), tool.get("name") or tool.get("type")
