"""Parses the trajectories of mini-swe-agent."""

from collections.abc import Iterator
from typing import Any

from langchain_continuity.devtools.logs.fragments import RunFragment
from langchain_continuity.devtools.logs.request_logs import parse_run
from langchain_continuity.devtools.logs.validation import (
    LocatedValue,
    get_fields,
    get_first_string,
    has_any_field,
    locate_items,
    require_list,
    require_object,
)


def is_trajectory(value: Any) -> bool:
    """Return whether `value` is a trajectory."""
    return get_first_string(get_fields(value), "trajectory_format").startswith("mini-swe-agent")


def parse_trajectories(values: list[LocatedValue], default_name: str) -> list[RunFragment]:
    """Return one fragment for each of `values`, named by its `instance_id` or `default_name`.

    Raises:
        ReadError: A trajectory is invalid.
    """
    fragments = []
    for location, value in values:
        trajectory = require_object(value, location, "a trajectory")
        messages = require_list(trajectory.get("messages"), location, "messages")
        items = list(_iter_items(locate_items(messages, location, "message")))
        name = get_first_string(trajectory, "instance_id") or default_name
        fragments.append(RunFragment(parse_run(items, name)))
    return fragments


def _iter_items(messages: list[LocatedValue]) -> Iterator[LocatedValue]:
    """Yield the chat messages and Responses API items that `messages` stand for."""
    for location, value in messages:
        message = require_object(value, location, "a message")
        if message.get("object") == "response":
            output = require_list(message.get("output", []), location, "output")
            yield from locate_items(output, location, "output")
            continue
        # A compaction's summary repeats messages that the trajectory retains.
        is_summary = has_any_field(message.get("extra"), "compaction")
        if message.get("role") != "exit" and not is_summary:
            yield location, value
