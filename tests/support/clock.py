"""Replaces the system time that the library's modules read."""

from datetime import UTC, datetime

FIXED_TIME = datetime(2030, 6, 12, 12, tzinfo=UTC)
"""The value of the default `clock` option in tests."""

_FACT_MODULES = ("consolidate", "injections", "pages", "repository", "thread")


class _DatetimeProxyType(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, datetime)


def patch_current_time(monkeypatch, module_name, get_time):
    """Make `datetime.now` return `get_time()` in the library's module `module_name`."""

    class PatchedDatetime(datetime, metaclass=_DatetimeProxyType):
        @classmethod
        def now(cls, tz=None):
            return get_time()

    monkeypatch.setattr(f"langchain_continuity.{module_name}.datetime", PatchedDatetime)


def set_fact_time(monkeypatch, current_time):
    """Make `current_time` the time that facts are recorded at and expire by."""
    for module_name in _FACT_MODULES:
        patch_current_time(monkeypatch, f"facts.{module_name}", lambda: current_time)
