"""Runs two operations on one store in each of a set of deterministic interleavings."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Semaphore

from langgraph.store.base import BaseStore, PutOp


class SteppedStore(BaseStore):
    """Forwards to `store` for one operation, which pauses before each step until it may proceed.

    A step is a batch of reads, or a single write, since not every store applies a batch atomically.
    """

    def __init__(self, store, executor, operation):
        self.store = store
        self.supports_ttl = store.supports_ttl
        self.is_finished = False
        self._may_proceed = Semaphore(0)
        self._has_paused = Semaphore(0)
        self.future = executor.submit(self._run_operation, operation)
        self._has_paused.acquire()

    def run_steps(self, step_count):
        """Let the operation take up to `step_count` steps."""
        while step_count > 0 and not self.is_finished:
            self._may_proceed.release()
            self._has_paused.acquire()
            step_count -= 1

    def batch(self, ops):
        steps = [[op] for op in ops] if isinstance(ops[0], PutOp) else [ops]
        results = []
        for step in steps:
            self._has_paused.release()
            self._may_proceed.acquire()
            results += self.store.batch(step)
        return results

    async def abatch(self, ops):
        return self.batch(ops)

    def _run_operation(self, operation):
        try:
            return operation(self)
        finally:
            self.is_finished = True
            self._has_paused.release()


def run_interleavings(store, set_up):
    """Yield after each schedule: A takes i steps, B takes j, A finishes, B finishes.

    Every i and j is covered, with each operation as A.

    Args:
        store: The store that both operations use.
        set_up: Prepares `store` for one schedule, and returns two functions of a store.
    """
    with ThreadPoolExecutor(2) as executor:
        for direction in (1, -1):
            for first_step_count in count(1):
                for second_step_count in count(1):
                    operations = set_up()[::direction]
                    first, second = (SteppedStore(store, executor, item) for item in operations)
                    first.run_steps(first_step_count)
                    second.run_steps(second_step_count)
                    is_first_exhausted = first.is_finished
                    is_second_exhausted = second.is_finished
                    for stepped_store in (first, second):
                        stepped_store.run_steps(math.inf)
                    for stepped_store in (first, second):
                        stepped_store.future.result()
                    yield
                    if is_first_exhausted or is_second_exhausted:
                        break
                if is_first_exhausted:
                    break
