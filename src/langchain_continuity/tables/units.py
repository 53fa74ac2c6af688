"""Parses quantities with a unit, such as 1h 30m or 2.5 GB, and clock values, such as 9:05."""

import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import NamedTuple

from langchain_continuity.text.languages import get_phrases


def _parse_factors(definitions: str) -> frozendict[str, Decimal]:
    """Return the conversion factor of each unit in `definitions`, such as "g 1, kg 1e3"."""
    pairs = map(str.split, definitions.split(","))
    return frozendict({unit: Decimal(factor) for unit, factor in pairs})


SECONDS_PER_UNIT = _parse_factors(
    "ns 1e-9, us 1e-6, μs 1e-6, ms 1e-3, s 1, m 60, min 60, h 3600, d 86400, w 604800, y 31536000"
)
_BYTES_PER_UNIT = _parse_factors("b 1, kb 1e3, mb 1e6, gb 1e9, tb 1e12, pb 1e15") | {
    prefix + suffix: Decimal(1024**power)
    for power, prefix in enumerate("kmgtp", 1)
    for suffix in ("ib", "i")
}
_FACTORS_BY_BASE_UNIT = frozendict(
    s=SECONDS_PER_UNIT,
    b=_BYTES_PER_UNIT,
    g=_parse_factors("mg 1e-3, g 1, kg 1e3, t 1e6, oz 28.349523125, lb 453.59237"),
    m=_parse_factors("mm 1e-3, cm 1e-2, m 1, km 1e3, in 0.0254, ft 0.3048, mi 1609.344"),
    l=_parse_factors("ml 1e-3, cl 1e-2, l 1"),
)
_SYMBOLS_BY_NAME = frozendict(
    {name: names[0] for names in map(str.split, get_phrases("units")) for name in names}
)

_AMOUNT_AND_UNIT = re.compile(
    r"([0-9]++(?:[.,'\u00a0\u202f ][0-9]++)*+)\s?((?:[^\W\d_]|°)[^\s\d,]{0,15}+)"
)
_QUANTITY = re.compile(rf"[-+]?(?:{_AMOUNT_AND_UNIT.pattern},?\s?){{1,5}}")
_ISO_DURATION = re.compile(r"p(?:([0-9]+[dw])|(?=t))(?:t((?:[0-9.]+[hms])+))?")
_TRAILING_HMS = re.compile(r"(?<![0-9:])([0-9]+):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?)$")
_CLOCK = re.compile(
    r"([0-9]{1,4})(?=:|\s?[ap]\.?m)(?::([0-5][0-9])(?::([0-5][0-9]))?(\.[0-9]{1,9})?)?"
    r"\s?(?:([ap])\.?m\.?)?"
)


def parse_quantity(text: str) -> list[tuple[str, str]]:
    """Return the `(amount, unit symbol)` terms of `text`, or an empty list if it is no quantity.

    Each amount has the quantity's sign, and keeps its decimal and thousands separators.
    """
    text = text[:80].casefold()
    if iso_duration := _ISO_DURATION.fullmatch(text):
        text = "".join(iso_duration.groups(""))
    elif ":" in text:
        text = _TRAILING_HMS.sub(r"\1h \2min \3s", text)
    if not _QUANTITY.fullmatch(text):
        return []
    sign = "-" if text.startswith("-") else ""
    terms = [
        (sign + re.sub(r"^0+(?=[0-9])", "", amount), _SYMBOLS_BY_NAME.get(unit, unit))
        for amount, unit in _AMOUNT_AND_UNIT.findall(text)
    ]
    return terms if len(terms) == 1 or find_unit_scale({unit for _, unit in terms}) else []


def find_unit_scale(units: Collection[str]) -> tuple[str, Mapping[str, Decimal]] | None:
    """Return the base unit and the conversion factors, or None if `units` differ in dimension."""
    for base_unit, factors in _FACTORS_BY_BASE_UNIT.items():
        if all(unit in factors for unit in units):
            return base_unit, factors
    return None


class ClockValue(NamedTuple):
    """A time of day or a duration, such as 9:05 PM or 1:02:03."""

    parts: tuple[Decimal, ...]
    has_meridiem: bool
    """Whether it has AM or PM."""

    @property
    def is_minutes(self) -> bool:
        """Whether it has two parts that are not valid as hours and minutes."""
        return len(self.parts) == 2 and (self.parts[0] > 24 or self.parts[1] % 1 > 0)

    def to_seconds(self, minutes_first: bool) -> Decimal:
        """Return the value in seconds. Two parts are m:ss if `minutes_first`, and else h:mm."""
        factors = (60, 1) if minutes_first and len(self.parts) == 2 else (3600, 60, 1)
        products = (part * factor for part, factor in zip(self.parts, factors, strict=False))
        return sum(products, Decimal())


def parse_clock(text: str) -> ClockValue | None:
    """Return the clock value that `text` spells, or None."""
    match = _CLOCK.fullmatch(text.casefold())
    if not match:
        return None
    hours, minutes, seconds, fraction, meridiem = match.groups("")
    first_part = int(hours)
    if meridiem:
        if first_part > 12:
            return None
        first_part = first_part % 12 + (12 if meridiem == "p" else 0)
    other_parts = [minutes, seconds + fraction] if seconds else [(minutes or "0") + fraction]
    return ClockValue((Decimal(first_part), *map(Decimal, other_parts)), bool(meridiem))
