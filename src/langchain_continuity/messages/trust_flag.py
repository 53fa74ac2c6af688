"""The flag that distinguishes the application's data from data that a client sent.

The flag's value is a dict with an integer key. Python code can create one and a checkpointer
preserves it, but every key in JSON is a string. Data that passed through a JSON API has therefore
lost the flag, and no client can forge it.
"""

from collections.abc import Mapping
from typing import Any

TRUST_FLAG = "trusted"
REJECTED_WRITE_KEY = "refused"
"""The key in the stored records that notifies a run that one of its state writes was rejected."""


def add_trust_flag(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return a shallow copy of `data` with the trust flag."""
    return {**data, TRUST_FLAG: {1: True}}


def is_trusted(data: object) -> bool:
    """Return whether `data` is a dict with an intact trust flag."""
    if not isinstance(data, dict):
        return False
    flag = data.get(TRUST_FLAG)
    return isinstance(flag, dict) and 1 in flag


def remove_trust_flag(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return a shallow copy of `data` without the trust flag."""
    return {key: value for key, value in data.items() if key != TRUST_FLAG}
