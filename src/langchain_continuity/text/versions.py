"""The partial order of versions that pins, facts and documents share.

Two versions are ordered only within one scheme: numbers, dates, or PEP 440 versions after a common
label. Anything else, such as two commit hashes, has no order, and the caller shows both.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, timedelta
from typing import NamedTuple

from packaging.version import Version

from langchain_continuity.cache import memoize_by_text
from langchain_continuity.text.dates import Period, convert_to_zone, parse_period

type VersionValue = int | float | str

_MAX_VERSION_CHARS = 100
_MAX_ZONE_DIFFERENCE = timedelta(hours=26)
"""The difference between the extreme time zones, UTC-12 and UTC+14."""
_FULL_YEAR = re.compile(r"(?<![0-9])(?:19|20)[0-9]{2}(?![0-9])")
_THREE_PART_RELEASE = re.compile(r"[0-9]+\.[0-9]+\.[0-9]")
# PEP 440 would read the hash 12345a7 as the seventh alpha of release 12345.
_HEX_DIGEST = re.compile(r"(?=.*[a-f])[0-9a-f]{7,}")
_LABELED_VERSION = re.compile(r"(?P<label>[^0-9]*?)(?P<version>v?[0-9].*)")


class _Date(NamedTuple):
    period: Period
    """In naive time: UTC if the text has an offset, else its own local time."""
    zone: str
    """Dates with an equal `zone` have periods in the same time zone."""


class _ParsedVersion(NamedTuple):
    """A version's value in each scheme that it is valid in."""

    dates: dict[bool, _Date]
    """By `day_first`, the valid readings as a date."""
    label: str
    """The text before `release`, such as "rev" in "rev12"."""
    release: Version | None


def compare_versions(first: VersionValue, second: VersionValue) -> int | None:
    """Return -1, 0 or 1 if `first` is older than, equal to or newer than `second`, else None."""
    if first == second:
        return 0
    if not isinstance(first, str) and not isinstance(second, str):
        return _compare_values(first, second)
    parsed_first = _parse_version(str(first))
    parsed_second = _parse_version(str(second))
    if parsed_first.dates and parsed_second.dates:
        # 03/04/2026 has two readings, and an order must hold in both.
        return _get_common_order(
            _compare_dates(parsed_first.dates[day_first], parsed_second.dates[day_first])
            for day_first in parsed_first.dates.keys() & parsed_second.dates.keys()
        )
    if str(first).strip() == str(second).strip():
        return 0
    orders = [_compare_releases(parsed_first, parsed_second)]
    if isinstance(first, float) or isinstance(second, float):
        # 2.5 is above "2.25" as a number and below it as a release.
        with suppress(ValueError):
            if all(str(float(version)) == str(version) for version in (first, second)):
                orders.append(_compare_values(float(first), float(second)))
    return _get_common_order(orders)


def is_older_version(version: VersionValue | None, other: VersionValue | None) -> bool:
    """Return whether both versions are given and `version` is known to precede `other`."""
    return version is not None and other is not None and compare_versions(version, other) == -1


def select_newest[T](
    items: Iterable[T], get_version: Callable[[T], VersionValue | None]
) -> list[T]:
    """Return, in input order, the `items` whose version is not older than another item's.

    Items with equal, unordered or missing versions are all returned.
    """
    newest: list[T] = []
    for item in items:
        version = get_version(item)
        if not any(is_older_version(version, get_version(other)) for other in newest):
            newest = [
                other for other in newest if not is_older_version(get_version(other), version)
            ]
            newest.append(item)
    return newest


@memoize_by_text
def _parse_version(text: str) -> _ParsedVersion:
    text = text.strip()
    if len(text) > _MAX_VERSION_CHARS or _HEX_DIGEST.fullmatch(text.casefold()):
        return _ParsedVersion({}, "", None)
    dates = _parse_dates(text)
    match = _LABELED_VERSION.fullmatch(text.casefold())
    # PEP 440 would read the month 2026-03 as a post-release, but 2026.3.1 is also a release.
    if match and (not dates or _THREE_PART_RELEASE.match(text)):
        with suppress(ValueError):
            release = Version(match["version"])
            is_plain_date = release.public == release.base_version and len(release.release) == 3
            return _ParsedVersion(dates if is_plain_date else {}, match["label"].strip(), release)
    return _ParsedVersion(dates, "", None)


def _parse_dates(text: str) -> dict[bool, _Date]:
    """Return the readings of `text` as a date, by `day_first`."""
    if _THREE_PART_RELEASE.match(text) and not _FULL_YEAR.search(text):
        return {}  # 1.2.24 and 6.1.7601 are releases.
    dates = {}
    for day_first in (True, False):
        with suppress(ValueError, OverflowError):
            period, suffix = parse_period(text, day_first)
            zone = "utc" if period.first.tzinfo else ""
            dates[day_first] = _Date(convert_to_zone(period, UTC), zone + suffix)
    return dates


def _compare_dates(first: _Date, second: _Date) -> int | None:
    """Order two dates whose periods do not overlap, in any time zones that they may be in."""
    if first == second:
        return 0
    min_gap = timedelta(0) if first.zone == second.zone else _MAX_ZONE_DIFFERENCE
    if second.period.first - first.period.last > min_gap:
        return -1
    if first.period.first - second.period.last > min_gap:
        return 1
    return None


def _compare_releases(first: _ParsedVersion, second: _ParsedVersion) -> int | None:
    if first.release is None or second.release is None or first.label != second.label:
        return None
    if first.release == second.release:
        return 0
    if Version(first.release.public) == Version(second.release.public):
        return None  # They differ in build metadata only, which is often a commit hash.
    return -1 if first.release < second.release else 1


def _compare_values(first: float, second: float) -> int | None:
    if first == second:
        return 0
    if first < second:
        return -1
    return 1 if first > second else None  # NaN has no order.


def _get_common_order(orders: Iterable[int | None]) -> int | None:
    """Return the value of `orders` if it has exactly one distinct value, else None."""
    distinct_orders = set(orders)
    return distinct_orders.pop() if len(distinct_orders) == 1 else None
