"""Notifies background work that messages of a thread are being erased."""

from collections.abc import Callable

type ErasureListener = Callable[[str], object]

_LISTENERS: list[ErasureListener] = []


def add_erasure_listener[F: ErasureListener](listener: F) -> F:
    """Call `listener(thread_id)` on each erasure in this process. Usable as a decorator.

    `listener` may be called from any thread, and must not block.
    """
    _LISTENERS.append(listener)
    return listener


def notify_erasure_listeners(thread_id: str) -> None:
    """Call each listener with `thread_id`."""
    for listener in _LISTENERS:
        listener(thread_id)
