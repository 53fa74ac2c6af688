"""The state of one model call, shared by the middlewares that prepare it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool

from langchain_continuity.io import IO
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.request.budget import Budget
from langchain_continuity.request.call_injections import InjectionMixin
from langchain_continuity.request.call_log import CallLog
from langchain_continuity.request.call_tokens import TokenAccountingMixin
from langchain_continuity.request.clock import Clock, get_utc_now
from langchain_continuity.state.record_store import (
    ChecksummedRecord,
    RecordStore,
    compute_prefix_checksum,
)


class TurnRecord(ChecksummedRecord):
    """The last user turn in which a once-per-turn job ran. `key` is the job's name."""

    family = "turn"


@dataclass(repr=False, eq=False)
class Call(TokenAccountingMixin, InjectionMixin):
    """One model call. A middleware changes its messages by writing records to `ledger`.

    Every property reflects the current fields and records.

    Args:
        request: LangChain's request. Its `messages` are replaced when it is sent.
        transcript: The thread's messages.
        ledger: The thread's records.
        io: Runs blocking or asynchronous functions, to match `invoke` or `ainvoke`.
        budget: The configured budget. `None` infers it from the model.
        custom_counter: Counts the tokens of a text, in place of tiktoken.
        fidelity: The tradeoff between cost (0) and retention (1).
        prices: The configured cache prices. `None` uses those of the model's provider.
        deferred_tools: The library's tools that are not needed yet, and are not in `request`.
        log: The entries for this call's report.
        clock: Returns the current time as an aware `datetime`.
        message_updates: Removals and replacements of erased or refused messages, to persist.
    """

    request: ModelRequest[Any]
    transcript: Transcript
    ledger: RecordStore
    io: IO
    budget: Budget | None = None
    custom_counter: Callable[[str], int] | None = None
    fidelity: float = 0.5
    prices: CachePrices | None = None
    deferred_tools: Sequence[BaseTool] = ()
    log: CallLog = field(default_factory=CallLog)
    clock: Clock = get_utc_now
    message_updates: Sequence[BaseMessage] = ()

    def __post_init__(self) -> None:
        self._original_request = self.request
        self._memo = {}

    @property
    def context(self) -> Any:
        """The runtime context."""
        return self.request.runtime.context

    @property
    def thread_id(self) -> str | None:
        """The thread's id, or `None` in a run without one."""
        info = self.request.runtime.execution_info
        return None if info is None or info.thread_id is None else str(info.thread_id)

    def first_in_turn(self, job: str) -> bool:
        """Return `True` once per user message, for work that a tool loop should not repeat.

        Args:
            job: The name of the work. Each name is tracked separately.
        """
        message_count = self.transcript.last_user_index + 1
        if not message_count or self.ledger.get_message_count(TurnRecord, job) == message_count:
            return False
        checksum = compute_prefix_checksum(self.transcript, message_count)
        self.ledger.put(TurnRecord(key=job, prefix_checksum=checksum))
        return True
