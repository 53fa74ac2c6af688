"""The application's interface to a thread's facts and pins."""

from collections.abc import Iterable, Mapping
from copy import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from langchain_continuity.facts.consolidate import FactState
from langchain_continuity.facts.fact import Fact
from langchain_continuity.facts.fact_record import create_fact_record
from langchain_continuity.facts.repository import load_facts, open_thread
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.request.pins import (
    Pin,
    ThreadPin,
    Unpin,
    normalize_pins,
)
from langchain_continuity.request.trigger import CompactionRequested
from langchain_continuity.state.pending_updates import build_pending_patch
from langchain_continuity.state.record_store import Record
from langchain_continuity.text.serialization import compute_digest


def context_update(
    *,
    facts: Iterable[Fact] = (),
    pins: Iterable[Pin | str] = (),
    unpin: Iterable[str] = (),
    compact: bool = False,
) -> dict[str, Any]:
    """Return a state update for `invoke`, `update_state` or a tool's `Command`.

    The update has the application's authority, which JSON serialization removes. Use `sign` to send
    it as JSON.

    Example:
        ```python
        update = context_update(facts=[Fact(key="plan", value="gold")], compact=True)
        agent.invoke({"messages": ["Hello"], **update}, config)
        ```

    Args:
        facts: Facts to add. One with neither `time` nor `version` gets the current time.
        pins: Pins to add to this thread.
        unpin: Names of this thread's pins to remove. The name of an unnamed pin is its text, tool
            or message ID.
        compact: Whether to compact at the next model call.
    """
    now = datetime.now(UTC)
    records: list[Record] = []
    if compact:
        records.append(CompactionRequested())
    for fact in facts:
        if not isinstance(fact, Fact):
            raise TypeError(f"facts takes a list such as [Fact(key=..., value=...)], not {fact!r}")
        if fact.time is None and fact.version is None:
            fact = replace(fact, time=now)
        records.append(create_fact_record(replace(fact, recorded_at=now)))
    unpinned_names = [unpin] if isinstance(unpin, str) else list(unpin)
    for pin in normalize_pins(pins):
        # `unpin` applies first, so that one update can replace every version of a pin.
        time = now + timedelta.resolution if pin.key in unpinned_names else now
        record_key = compute_digest([pin.key, pin.version])
        records.append(ThreadPin(key=record_key, pin=pin, time=time.isoformat()))
    for name in unpinned_names:
        records.append(Unpin(key=compute_digest(name), time=now.isoformat()))
    return {CONTINUITY_KEY: build_pending_patch(records)}


def read_facts(state: Any) -> dict[str, FactState]:
    """Return the state of each of a thread's fact keys.

    Args:
        state: The result of `agent.get_state(config)`, a tool's `runtime.state`, or a thread's
            state as LangGraph Server sends it.
    """
    if isinstance(state, Mapping) and CONTINUITY_KEY not in state and "values" not in state:
        raise ValueError(
            f"state has no {CONTINUITY_KEY!r} key: the result of invoke does not contain facts. "
            "Pass agent.get_state(config)."
        )
    _, record_store = open_thread(state)
    return load_facts(record_store)
