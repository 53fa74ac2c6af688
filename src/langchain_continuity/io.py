"""An I/O interface that lets one `async def` implement both a sync and an async hook."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future, wait
from contextvars import copy_context
from dataclasses import dataclass
from threading import Thread
from typing import Any

from langgraph.store.base import BaseStore, Op


@dataclass(frozen=True)
class IO:
    """Dispatches each operation to its sync or its async implementation.

    Args:
        is_blocking: Whether to use the sync implementations. No method suspends in that case, so
            `run_blocking` can run the calling coroutine without an event loop.
    """

    is_blocking: bool

    async def call[**P, T](
        self,
        sync_function: Callable[P, T],
        async_function: Callable[P, Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call `sync_function` in blocking mode and `async_function` otherwise."""
        if self.is_blocking:
            return sync_function(*args, **kwargs)
        return await async_function(*args, **kwargs)

    async def work[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call a CPU-bound `function`, in a worker thread if it would block the event loop."""
        if self.is_blocking:
            return function(*args, **kwargs)
        return await asyncio.to_thread(function, *args, **kwargs)

    async def resolve_awaitable[T](self, value: T | Awaitable[T]) -> T:
        """Return `value`, the result of a sync or async user callback, awaiting it if necessary.

        Raises:
            TypeError: `value` is awaitable and the mode is blocking.
        """
        if not inspect.isawaitable(value):
            return value
        if self.is_blocking:
            if inspect.iscoroutine(value):
                value.close()  # Suppresses the "never awaited" warning.
            raise TypeError("An async callback requires ainvoke or astream.")
        return await value

    async def gather[T](
        self, coroutines: Sequence[Coroutine[Any, Any, T]], timeout: float | None
    ) -> list[T | BaseException]:
        """Run `coroutines` concurrently, and return the result or the exception of each.

        One that exceeds `timeout` seconds gives a `TimeoutError`. In blocking mode it continues in
        a daemon thread, since a thread cannot be cancelled.
        """
        if not self.is_blocking:
            tasks = (asyncio.wait_for(coroutine, timeout) for coroutine in coroutines)
            return await asyncio.gather(*tasks, return_exceptions=True)
        futures: list[Future[T]] = [Future() for _ in coroutines]
        for coroutine, future in zip(coroutines, futures, strict=True):
            if timeout is None:
                _resolve_future(future, coroutine)
            else:
                arguments = (_resolve_future, future, coroutine)
                Thread(target=copy_context().run, args=arguments, daemon=True).start()
        done_futures = wait(futures, timeout).done
        return [
            (future.exception() or future.result()) if future in done_futures else TimeoutError()
            for future in futures
        ]

    async def run_store_batch(self, store: BaseStore, operations: Sequence[Op]) -> list[Any]:
        """Run `operations` on `store` as one batch and return their results."""
        try:
            return await self.call(store.batch, store.abatch, operations)
        except NotImplementedError:
            if self.is_blocking:
                raise
            # `SqliteStore` does not implement `abatch`.
            return await self.work(store.batch, operations)


BLOCKING = IO(is_blocking=True)
ASYNC = IO(is_blocking=False)


def _resolve_future[T](future: Future[T], coroutine: Coroutine[Any, Any, T]) -> None:
    try:
        future.set_result(run_blocking(coroutine))
    except Exception as error:
        future.set_exception(error)


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` to completion without an event loop. It must use the `BLOCKING` I/O.

    Raises:
        RuntimeError: `coroutine` suspended.
    """
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("A coroutine tried to suspend in a blocking call. Use ainvoke or astream.")
