"""Resolve facts that arrived in any order to one current state per key."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cmp_to_key
from operator import attrgetter
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict

from langchain_continuity.facts.fact import Fact
from langchain_continuity.messages.parsed_message import Origin
from langchain_continuity.text.versions import compare_versions, select_newest

type Authority = Mapping[str, Sequence[Origin]]
"""Maps a key pattern (`*` is a wildcard) to origins, from most to least trusted."""

type _Identity = tuple[str, str]
"""The effective status and normalized value. Facts with equal identities are duplicates."""

_ORIGINS: tuple[Origin, ...] = get_args(Origin)


class FactState(BaseModel):
    """The consolidated state of one key."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    key: str
    current: Fact
    replaced: list[Fact] = []
    """Earlier values, latest first."""
    outranked: list[Fact] = []
    """Different values from less trusted origins."""
    conflicts: list[Fact] = []
    """Different values that may be as recent as `current`. While there are any, `value` is None."""
    expired: bool = False

    @property
    def value(self) -> Any:
        """The value to act on, or None if it has expired or is in conflict."""
        return None if self.expired or self.conflicts else self.current.value

    @property
    def status(self) -> str:
        """The status of `current`. "done" requires the application or a tool as the origin."""
        return _get_effective_status(self.current)


def consolidate(
    facts: Iterable[Fact], *, authority: Authority | None = None, now: datetime | None = None
) -> dict[str, FactState]:
    """Return the state of each key in `facts`, sorted by key.

    The most trusted origin that has a fact for a key wins. Within that origin the highest
    `version` wins, else the latest `time`, else the latest `position`. Different values that tie
    are a conflict. So are those whose versions have no order, unless each has a `time`.

    Args:
        facts: The facts to consolidate, in any order.
        authority: Maps a key pattern to origins, from most to least trusted. The default order is
            application, tool, user, assistant.
        now: The time to compare `expires_at` with. Defaults to the current time.
    """
    authority = authority or {}
    validate_authority(authority)
    now = now or datetime.now(UTC)
    facts_by_key: dict[str, list[Fact]] = defaultdict(list)
    for fact in facts:
        facts_by_key[fact.key].append(fact)
    return {
        key: _consolidate_key(key, facts_by_key[key], authority, now)
        for key in sorted(facts_by_key)
    }


def validate_authority(authority: Authority) -> None:
    """Raise `ValueError` if a pattern in `authority` lists no origin or an unknown one."""
    for pattern, origins in authority.items():
        if not origins or not set(origins) <= set(_ORIGINS):
            raise ValueError(
                f"authority[{pattern!r}] must list origins out of {_ORIGINS}, not {origins!r}"
            )


def _consolidate_key(key: str, facts: list[Fact], authority: Authority, now: datetime) -> FactState:
    """Return the state of `key`, given all of its `facts`."""
    if len(facts) > 1:
        facts = _sort_latest_first(facts)
    tasks = [fact for fact in facts if fact.status != "fact"]
    if tasks:
        # Any origin may open or reopen a task, but an unverified "done" changes nothing.
        verified = [task for task in tasks if task.status == _get_effective_status(task)]
        candidates = verified or facts
        winners = _resolve_task_tie(_select_latest(candidates))
    else:
        ranked_origins = _rank_origins(key, authority)
        top_origin = min((fact.origin for fact in facts), key=ranked_origins.index)
        candidates = [fact for fact in facts if fact.origin == top_origin]
        winners = _select_latest(candidates)

    seen: set[_Identity] = set()
    current, *conflicts = _select_unseen(winners, seen)
    replaced = _select_unseen(candidates, seen)
    outranked = _select_unseen(facts, seen)
    return FactState(
        key=key,
        current=current,
        conflicts=conflicts,
        replaced=replaced,
        outranked=outranked,
        expired=current.expires_at is not None and current.expires_at <= now,
    )


def _get_effective_status(fact: Fact) -> str:
    """Return `fact.status`, with "done" from the user or the assistant demoted to "pending"."""
    if fact.status == "done" and fact.origin not in ("application", "tool"):
        return "pending"
    return fact.status


def _resolve_task_tie(tasks: list[Fact]) -> list[Fact]:
    """Return the winners among tied `tasks`. "done" wins, unless the versions have no order."""
    tasks = sorted(tasks, key=lambda task: _get_effective_status(task) == "done")
    if _has_unordered_versions(tasks):
        return tasks
    return [min(tasks, key=lambda task: _get_effective_status(task) != "done")]


def _select_latest(facts: list[Fact]) -> list[Fact]:
    """Return the `facts` that no other fact is known to be later than.

    A fact that lacks `version`, `time` or `position` is not excluded by that field, so the next
    one applies. The order of arrival never decides between two versions.
    """
    facts = select_newest(facts, attrgetter("version"))
    if all(fact.version is not None for fact in facts):
        if _has_unordered_versions(facts) and all(fact.time for fact in facts):
            return _select_by_maximum(facts, "time")
        return facts
    latest = _select_by_maximum(facts, "time")
    if all(fact.time for fact in facts):
        return latest
    winners = _select_by_maximum(latest, "position")
    # A versioned winner does not exclude the versions that have no order with its own.
    return [fact for fact in latest if fact in winners or _has_unordered_versions([fact, *winners])]


def _select_by_maximum(facts: list[Fact], field_name: str) -> list[Fact]:
    """Return the `facts` whose field `field_name` is None or has the highest value."""
    values = [getattr(fact, field_name) for fact in facts]
    maximum = max((value for value in values if value is not None), default=None)
    return [fact for fact, value in zip(facts, values, strict=True) if value in (None, maximum)]


def _has_unordered_versions(facts: Iterable[Fact]) -> bool:
    """Return whether the first version among `facts` has no order with another of them."""
    versions = [fact.version for fact in facts if fact.version is not None]
    return any(compare_versions(versions[0], version) is None for version in versions[1:])


def _sort_latest_first(facts: list[Fact]) -> list[Fact]:
    """Return `facts` by descending version, and by `_compute_recency_key` where that is a tie."""

    def compare_by_version(first: Fact, second: Fact) -> int:
        if first.version is None or second.version is None:
            return (first.version is not None) - (second.version is not None)
        return compare_versions(first.version, second.version) or 0

    facts = sorted(facts, key=_compute_recency_key, reverse=True)
    return sorted(facts, key=cmp_to_key(compare_by_version), reverse=True)


def _compute_recency_key(fact: Fact) -> tuple[Any, ...]:
    """Return a sort key by recency. The final JSON makes the order independent of the input's."""
    comparable_values = [(value is not None, value) for value in (fact.time, fact.position)]
    expires_at = fact.expires_at or datetime.max.replace(tzinfo=UTC)
    return *comparable_values, expires_at, fact.model_dump_json()


def _rank_origins(key: str, authority: Authority) -> list[Origin]:
    """Return the origins from most to least trusted, by the first pattern that matches `key`."""
    matches = (origins for pattern, origins in authority.items() if fnmatchcase(key, pattern))
    origins = [*next(matches, ()), *_ORIGINS]
    # The assistant's facts are unconfirmed, so they rank last regardless of `authority`.
    return [*(origin for origin in origins if origin != "assistant"), "assistant"]


def _select_unseen(facts: Iterable[Fact], seen: set[_Identity]) -> list[Fact]:
    """Return the `facts` whose identity is not in `seen`, adding each identity to `seen`."""
    unseen = []
    for fact in facts:
        value = fact.text.strip().casefold() if fact.status == "fact" else ""
        identity = (_get_effective_status(fact), value)
        if identity not in seen:
            seen.add(identity)
            unseen.append(fact)
    return unseen
