"""The source of the current time, which an application can replace with the `clock` option."""

from collections.abc import Callable
from datetime import UTC, datetime

type Clock = Callable[[], datetime]
"""Returns the current time as a timezone-aware `datetime`."""


def get_utc_now() -> datetime:
    """Return the current time in UTC. This is the default clock."""
    return datetime.now(UTC)


def build_validated_clock(clock: Clock) -> Clock:
    """Return a clock that calls `clock` and raises unless the result is an aware `datetime`.

    Raises:
        TypeError: If `clock` is not callable.
    """
    if not callable(clock):
        raise TypeError(
            f"clock must be a function such as `lambda: datetime.now(UTC)`, not {clock!r}"
        )

    def get_validated_time() -> datetime:
        now = clock()
        if not isinstance(now, datetime):
            raise TypeError(f"clock must return a datetime, not {now!r}")
        if now.utcoffset() is None:
            raise ValueError(f"clock must return a datetime with a time zone, not {now!r}")
        return now

    return get_validated_time
