"""Runs the auxiliary model's work in the background, beside the agent's own model calls.

A task never writes to the state. The call that starts it stores a `TaskRecord`, and a later call
in the same process collects its result and stores that. If the process ends first, the record
expires and the work is done again.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any

from langchain_continuity.io import BLOCKING, IO, run_blocking
from langchain_continuity.reports.auxiliary_usage import AuxiliaryUsage
from langchain_continuity.request.auxiliary_model import AuxiliaryClient, AuxiliaryModel
from langchain_continuity.request.call import Call
from langchain_continuity.state.erasure_listeners import add_erasure_listener
from langchain_continuity.state.record_store import ChecksummedRecord, PrefixChecksum
from langchain_continuity.state.scope import get_scope
from langchain_continuity.text.serialization import compute_digest

type Work[T] = Callable[[AuxiliaryClient], Coroutine[Any, Any, T]]

EXPIRY_CALLS = 6
"""The agent's model calls after which a task that another process started is presumed lost."""
_MAX_TASKS = 2_000
"""The size of the registry, above which the oldest task is discarded."""

_TASKS: dict[str, AuxiliaryTask[Any]] = {}
_TASKS_LOCK = threading.Lock()


class TaskRecord(ChecksummedRecord):
    """A task that has started. `prefix_checksum` covers every message that it reads."""

    task_id: str

    def count_elapsed_calls(self, call: Call) -> int:
        """Return the number of the agent's model calls that have ended since the task started."""
        return call.transcript.count_messages("assistant", self.message_count)


class AuxiliaryTask[T]:
    """Runs `work` in a daemon thread under `invoke`, or on the event loop under `ainvoke`."""

    def __init__(
        self, task_id: str, thread_id: str | None, client: AuxiliaryClient, work: Work[T]
    ) -> None:
        self.task_id = task_id
        self.thread_id = thread_id
        self.started_at = time.perf_counter()
        self._client = client
        self._work: Work[T] | None = work
        self._future: Future[T] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.RLock()

    def ensure_running(self, io: IO) -> Future[T] | None:
        """Start the task, or restart it if it was cancelled or its event loop has stopped.

        A task whose event loop has stopped restarts in a thread. If each run has its own loop, as
        with `asyncio.run`, every later run would otherwise cancel and repeat the same request.

        Returns:
            The future of the result, or `None` if the task was discarded.
        """
        with self._lock:
            if self._client.is_closed:
                return None
            if self._work and not self._can_finish(io):
                self.cancel()
                if self._loop and not self._loop.is_running():
                    io = BLOCKING
                self._client.io = io
                self._loop = None if io.is_blocking else asyncio.get_running_loop()
                coroutine = self._work(self._client)
                if self._loop:
                    self._future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
                else:
                    self._future = _run_in_thread(coroutine)
                self._future.add_done_callback(self._release_work)
            return self._future

    def _can_finish(self, io: IO) -> bool:
        if self._future is None or self._future.cancelled():
            return False
        if self._loop is None or self._future.done():
            return True
        with suppress(RuntimeError):
            if io.is_blocking and asyncio.get_running_loop() is self._loop:
                return False  # A blocking wait would deadlock the loop.
        return self._loop.is_running()

    def _release_work(self, future: Future[T]) -> None:
        """Release the transcript and the prompts, unless a restart may need them."""
        if not future.cancelled():
            self._work = None
            self._client.reply_cache.clear()

    def cancel(self) -> None:
        """Cancel the task if it runs on an event loop. `ensure_running` restarts it."""
        with self._lock:
            if self._future and self._loop and not self._loop.is_closed():
                self._future.cancel()

    def discard(self) -> None:
        """Unregister the task, drop its result and prevent its further model calls."""
        with _TASKS_LOCK:
            _TASKS.pop(self.task_id, None)
        with self._lock:
            self._client.is_closed = True
            self.cancel()
            if self._future and self._loop is None:
                self._future.cancel()
            self._future = self._work = None
            self._client.reply_cache.clear()

    async def collect_result(self, call: Call, timeout: float | None) -> T | None:
        """Return the result, or `None` if there is none within `timeout` seconds.

        Adds the task's usage to the report of `call`, and with a result also its events. An
        exception in the task is raised once.
        """
        while future := self.ensure_running(call.io):
            if not future.done() and (timeout is None or timeout > 0):
                wait_started_at = time.perf_counter()
                await call.io.call(_wait_blocking, _wait_async, future, timeout)
                wait_ms = 1000 * (time.perf_counter() - wait_started_at)
                call.log.auxiliary_usage += AuxiliaryUsage(wait_ms=wait_ms)
            if not future.cancelled():
                break
        has_result = future is not None and future.done() and not future.cancelled()
        with suppress(IndexError):
            while True:
                call.log.auxiliary_usage += self._client.unreported_usage.popleft()
        if future is None or not has_result:
            return None
        if future.exception():
            self.discard()
        call.log.events += self._client.events
        return future.result()


def start_task[T](
    call: Call, model: AuxiliaryModel, name: str, checksum: PrefixChecksum, work: Work[T]
) -> AuxiliaryTask[T]:
    """Start `work`, or return the equal task that a failed attempt at `call` started.

    Args:
        call: The agent's model call.
        model: The model that `work` calls.
        name: Distinguishes the tasks that read the same messages.
        checksum: The checksum of the messages that `work` reads.
        work: Computes the result, which must not be `None`. It must not use `call`.
    """
    task_id = compute_digest(
        [model.instance_id, call.thread_id, get_scope(call.context), name, checksum]
    )
    new_task = AuxiliaryTask(task_id, call.thread_id, AuxiliaryClient(model, call), work)
    with _TASKS_LOCK:
        task = _TASKS.setdefault(task_id, new_task)
        oldest_task = next(iter(_TASKS.values())) if len(_TASKS) > _MAX_TASKS else None
    if oldest_task:
        oldest_task.discard()
    task.ensure_running(call.io)
    return task


def find_task(call: Call, record: TaskRecord) -> AuxiliaryTask[Any] | None:
    """Return the task of `record`, or `None` if this process does not run it for this thread."""
    task = _TASKS.get(record.task_id)
    return task if task and task.thread_id == call.thread_id else None


@contextmanager
def cancel_task_with_run(call: Call, record_type: type[TaskRecord]) -> Iterator[None]:
    """Cancel the task of the `record_type` record if the enclosed block is cancelled."""
    try:
        yield
    except asyncio.CancelledError:
        if (record := call.ledger.get(record_type)) and (task := find_task(call, record)):
            task.cancel()
        raise


@add_erasure_listener
def discard_thread_tasks(thread_id: str) -> None:
    """Discard every task of `thread_id`, running or finished."""
    with _TASKS_LOCK:
        tasks = [task for task in _TASKS.values() if task.thread_id == thread_id]
    for task in tasks:
        task.discard()


def _run_in_thread[T](coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Run `coroutine` in a daemon thread, because an executor's would delay the process's exit."""
    future = Future[T]()

    def run_coroutine() -> None:
        # A discarded task's future is cancelled, and accepts no outcome.
        with suppress(InvalidStateError):
            try:
                future.set_result(run_blocking(coroutine))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(
        target=run_coroutine, name="continuity auxiliary task", daemon=True, context=copy_context()
    ).start()
    return future


def _wait_blocking(future: Future[Any], timeout: float | None) -> None:
    # `concurrent.futures.wait` does not return for a future that is cancelled without an executor.
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    done.wait(timeout)


async def _wait_async(future: Future[Any], timeout: float | None) -> None:
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def notify_loop(_: Future[Any]) -> None:
        with suppress(RuntimeError):  # The loop may close after the timeout.
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(notify_loop)
    with suppress(TimeoutError):
        await asyncio.wait_for(done.wait(), timeout)
