"""Parses cells as dates, in the ISO notation of SQLite's date functions."""

from copy import replace
from datetime import UTC, datetime, timedelta

from langchain_continuity.tables.columns import Column, ColumnType, build_ambiguous_column
from langchain_continuity.tables.table import Table
from langchain_continuity.text.dates import (
    ISO_DATETIME,
    Period,
    convert_to_zone,
    detect_day_first,
    parse_period,
)

_DAY = timedelta(days=1)
_MONTH = timedelta(days=31)


def parse_date_column(table: Table, cells: list[str]) -> Column:
    """Parse `cells` as dates. Times with an offset are converted to UTC."""
    if column := _parse_iso_timestamps(cells):
        return column
    day_first = detect_day_first(set(cells))
    if day_first is not None:
        return _parse_dates(cells, day_first=day_first)
    column = _parse_dates(cells, day_first=None)
    unparsed_cells = {cell for cell, value in zip(cells, column.values, strict=True) if not value}
    for cell in sorted(unparsed_cells):
        if _try_parse_period(cell, day_first=True) or _try_parse_period(cell, day_first=False):
            return build_ambiguous_column(
                cells,
                f"dates such as {cell[:40]!r} do not show which part is the day",
                day_first=_parse_dates(cells, day_first=True),
                month_first=_parse_dates(cells, day_first=False),
            )
    return column


def _parse_iso_timestamps(cells: list[str]) -> Column | None:
    """Return `cells` if they are ISO timestamps, all with or all without an offset, or else None.

    This is the usual case, and is several times faster than `_parse_dates`.
    """
    texts = list(filter(None, cells))
    if not all(ISO_DATETIME.match(text) for text in texts):
        return None
    try:
        instants = list(map(datetime.fromisoformat, texts))
        has_offsets = {instant.tzinfo is not None for instant in instants}
        if has_offsets == {True}:
            instants = [instant.astimezone(UTC).replace(tzinfo=None) for instant in instants]
    except ValueError, OverflowError:
        return None
    if len(has_offsets) != 1:
        return None
    timestamps = (instant.isoformat(" ") for instant in instants)
    values = [next(timestamps) if cell else None for cell in cells]
    return Column(ColumnType.DATETIME, values, "UTC" if has_offsets.pop() else "")


def _try_parse_period(cell: str, *, day_first: bool | None) -> tuple[Period, str] | None:
    """Return `parse_period(cell, day_first)`, or None if it fails or overflows in UTC."""
    try:
        period, remainder = parse_period(cell, day_first)
        convert_to_zone(period, UTC)
    except ValueError, OverflowError:
        return None
    return period, remainder


def _parse_dates(cells: list[str], *, day_first: bool | None) -> Column:
    periods = {}
    zones = set()
    for cell in dict.fromkeys(cells):
        if parsed := _try_parse_period(cell, day_first=day_first):
            period, remainder = parsed
            if period.first == period.last:
                zones.add("UTC" if period.first.tzinfo else remainder.upper())
            periods[cell] = period

    if periods and all(period.last - period.first > _DAY for period in periods.values()):
        labels = {cell: _format_long_period(period) for cell, period in periods.items()}
        return Column(ColumnType.TEXT, list(map(labels.get, cells)))

    # A month among days is unreadable: any one day would be a guess.
    instants = {
        cell: convert_to_zone(period, UTC).first
        for cell, period in periods.items()
        if period.last - period.first < _DAY
    }
    if not zones:
        dates = {cell: instant.date().isoformat() for cell, instant in instants.items()}
        return Column(ColumnType.DATE, list(map(dates.get, cells)))
    timestamps = {cell: instant.isoformat(" ") for cell, instant in instants.items()}
    column = Column(ColumnType.DATETIME, list(map(timestamps.get, cells)))
    if len(zones) > 1:
        reason = "its times are in several zones, not all with an offset"
        return build_ambiguous_column(cells, reason, ignoring_zones=column)
    has_dates = any(period.first != period.last for period in periods.values())
    note = "a date without a time is taken as 00:00:00" if has_dates else ""
    return replace(column, unit=zones.pop()[:20], note=note)


def _format_long_period(period: Period) -> str:
    """Return a month as 2026-03, and a quarter as 2026-Q1."""
    start = period.first
    if period.last - start > _MONTH:
        return f"{start.year:04}-Q{(start.month + 2) // 3}"
    return f"{start.year:04}-{start.month:02}"
