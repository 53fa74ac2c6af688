"""Parses dates in common formats. It never guesses the order of day and month."""

import re
from calendar import monthrange
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import NamedTuple

from langchain_continuity.text.languages import get_phrases

_MONTH_NAME = r"(?P<month>[^\W\d_]{3,12})\.?"
_DAY = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th|er|º)?"
_YEAR = r"(?P<year>[0-9]{4}|[0-9]{2})(?![0-9:])"
_FULL_YEAR = "(?P<year>[0-9]{4})"
_WEEKDAY = r"(?:[^\W\d_]{2,12}\.?,? )?"
_SEPARATOR = r"[ .,/-]+(?:[a-z]{2,3} )?"  # with an optional preposition, such as "of" or "de"
# Either the day or the month comes first, as in 03/04/2026.
_LOCALE_DEPENDENT_DATE = re.compile(
    rf"(?P<first>[0-9]{{1,2}})([/.-])(?P<second>[0-9]{{1,2}})\2{_YEAR}(?!\.[0-9])"
)
_DATE_PATTERNS = (
    re.compile(rf"{_FULL_YEAR}[/.年-](?P<month>[0-9]{{1,2}})[/.月-]{_DAY}(?![0-9])日?"),
    _LOCALE_DEPENDENT_DATE,
    re.compile(rf"{_WEEKDAY}{_DAY}{_SEPARATOR}{_MONTH_NAME}{_SEPARATOR}{_YEAR}"),
    re.compile(rf"{_WEEKDAY}{_MONTH_NAME} {_DAY},? {_YEAR}"),
    re.compile(rf"{_FULL_YEAR}[/年-](?P<month>0?[1-9]|1[0-2])月?$"),
    re.compile(rf"(?P<month>0?[1-9]|1[0-2])/{_FULL_YEAR}$"),
    re.compile(rf"{_MONTH_NAME}{_SEPARATOR}{_FULL_YEAR}$"),
    re.compile(rf"{_FULL_YEAR}[ -]?q(?P<quarter>[1-4])$"),
    re.compile(rf"q(?P<quarter>[1-4])[ /-]{_FULL_YEAR}$"),
)
ISO_DATETIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:")
_TIME = re.compile(
    r"(?:[t, ]+(?:at )?|:)([0-9]{1,2})(?=:|\s?[ap]\.?m)"
    r"(?::([0-9]{2})(?::([0-9]{2}(?:\.[0-9]+)?))?)?"
    r"\s?(?:([ap])\.?m\b\.?)?\s?(z|(?:utc|gmt)?[-+][0-9]{2}:?(?:[0-9]{2})?|utc|gmt)?"
)


def _build_month_numbers() -> frozendict[str, int]:
    """Return the month number of each prefix of a month name that is unambiguous."""
    numbers_by_prefix: dict[str, set[int]] = {}
    for number, *names in map(str.split, get_phrases("months")):
        for name in names:
            for length in range(3, len(name) + 1):
                numbers_by_prefix.setdefault(name[:length], set()).add(int(number))
    return frozendict(
        {
            prefix: numbers.pop()
            for prefix, numbers in numbers_by_prefix.items()
            if len(numbers) == 1
        }
    )


MONTH_NUMBERS = _build_month_numbers()


class Period(NamedTuple):
    """The first and the last instant of a year, month or day. For a timestamp they are equal."""

    first: datetime
    last: datetime


def _match_date(text: str) -> re.Match[str] | None:
    text = text.strip().casefold()
    for pattern in _DATE_PATTERNS:
        if match := pattern.match(text):
            month = match.groupdict().get("month") or "1"
            if month.isdigit() or month in MONTH_NUMBERS:
                return match
    return None


def is_date(text: str) -> bool:
    """Return whether `text` starts with a date, or is a month or a quarter with its year."""
    return _match_date(text) is not None


def is_full_date(text: str) -> bool:
    """Return whether `text` is a date with a day. A month or a quarter may be a column name."""
    match = _match_date(text)
    if match is None:
        return False
    return match.re is _LOCALE_DEPENDENT_DATE or "day" in match.re.groupindex


def detect_day_first(texts: Iterable[str]) -> bool | None:
    """Return whether dates such as 03/04/2026 start with the day, or None if `texts` do not say."""
    matches = list(filter(None, map(_LOCALE_DEPENDENT_DATE.match, texts)))
    is_first_day = any(int(match["first"]) > 12 for match in matches)
    is_second_day = any(int(match["second"]) > 12 for match in matches)
    return None if is_first_day == is_second_day else is_first_day


def parse_period(text: str, day_first: bool | None) -> tuple[Period, str]:
    """Return the period that `text` starts with, and the remaining text, such as a zone name.

    Args:
        text: A date, optionally with a time.
        day_first: Whether dates such as 03/04/2026 start with the day. None if unknown.

    Raises:
        ValueError: `text` is not a date, or it needs `day_first` and that is None.
    """
    if ISO_DATETIME.match(text):
        with suppress(ValueError):  # much faster than the patterns, where it applies
            instant = datetime.fromisoformat(text)
            return Period(instant, instant), ""
    match = _match_date(text)
    if not match:
        raise ValueError("`text` is not a date")
    parts = match.groupdict()
    if match.re is _LOCALE_DEPENDENT_DATE:
        if day_first is None:
            raise ValueError("`text` is ambiguous and `day_first` is None")
        parts["day"] = match["first" if day_first else "second"]
        parts["month"] = match["second" if day_first else "first"]

    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year += 1900 if year > 68 else 2000
    if quarter := parts.get("quarter"):
        return build_month_period(year, 3 * int(quarter) - 2, 3 * int(quarter)), ""
    month = MONTH_NUMBERS.get(parts["month"]) or int(parts["month"])
    if "day" not in parts:
        return build_month_period(year, month, month), ""

    midnight = datetime(year, month, int(parts["day"]))
    time_match = _TIME.match(match.string, match.end())
    if not time_match:
        whole_day = Period(midnight, datetime.combine(midnight, time.max))
        return whole_day, match.string[match.end() :].strip()
    instant = _add_time(midnight, time_match)
    return Period(instant, instant), match.string[time_match.end() :].strip()


def _add_time(midnight: datetime, time_match: re.Match[str]) -> datetime:
    hours, minutes, seconds, meridiem, zone = time_match.groups("")
    hour = int(hours)
    if meridiem:
        hour = hour % 12 + (12 if meridiem == "p" else 0)
    instant = midnight.replace(hour=hour, minute=int(minutes or 0), tzinfo=_parse_zone(zone))
    return instant + timedelta(seconds=float(seconds or 0))


def _parse_zone(text: str) -> tzinfo | None:
    if not text:
        return None
    offset = text.lstrip("zutcgm")
    return time.fromisoformat(f"00:00{offset}").tzinfo if offset else UTC


def build_month_period(year: int, first_month: int, last_month: int) -> Period:
    """Return the period from the start of `first_month` to the end of `last_month` in `year`."""
    last_day = date(year, last_month, monthrange(year, last_month)[1])
    return Period(datetime(year, first_month, 1), datetime.combine(last_day, time.max))


def convert_to_zone(period: Period, zone: tzinfo) -> Period:
    """Return `period` as naive local time in `zone`. A naive `period` is returned unchanged."""
    if period.first.tzinfo is None:
        return period
    instant = period.first.astimezone(zone).replace(tzinfo=None)
    return Period(instant, instant)
