"""Synchronizes tests with the auxiliary model's background tasks."""

import asyncio
import threading

from langchain_continuity.facts import extraction
from langchain_continuity.request import auxiliary_task

TIMEOUT_SECONDS = 120
"""Ends a wait that would otherwise hang. No passing test reaches it."""
DEFAULT_GRACE_SECONDS = extraction._GRACE_SECONDS
TASK_THREAD_NAME = "continuity auxiliary task"


def set_grace_period(monkeypatch, seconds):
    """Make a model call wait up to `seconds` for the fact extraction that it started."""
    monkeypatch.setattr(extraction, "_GRACE_SECONDS", seconds)


def _list_pending_futures(thread_id):
    tasks = list(auxiliary_task._TASKS.values())
    futures = [task._future for task in tasks if task.thread_id == str(thread_id)]
    return [future for future in futures if future and not future.done()]


def wait_for_tasks(thread_id):
    """Block until each task of `thread_id` has returned, raised or been cancelled."""
    for future in _list_pending_futures(thread_id):
        done = threading.Event()
        future.add_done_callback(lambda _, done=done: done.set())
        assert done.wait(TIMEOUT_SECONDS), f"A task of thread {thread_id!r} did not finish."


async def await_tasks(thread_id):
    """The async form of `wait_for_tasks`."""
    if _list_pending_futures(thread_id):
        await asyncio.to_thread(wait_for_tasks, thread_id)


def join_task_threads():
    """Block until every thread that runs a task, discarded or not, has exited."""
    for thread in threading.enumerate():
        if thread.name == TASK_THREAD_NAME:
            thread.join(TIMEOUT_SECONDS)
            assert not thread.is_alive(), "The thread of a task did not exit."


def discard_all_tasks():
    for task in list(auxiliary_task._TASKS.values()):
        task.discard()
    join_task_threads()
