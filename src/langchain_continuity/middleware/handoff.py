"""Exposes subagents as tools. Each receives a task and a packet, and returns a bounded result."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Unpack

from langchain.tools import ToolRuntime
from langchain_core.messages import AnyMessage, HumanMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import patch_config
from langgraph.pregel import Pregel
from pydantic import BaseModel

from langchain_continuity import providers
from langchain_continuity.compaction.records import PageSize
from langchain_continuity.errors import BudgetExceededError, SetupError
from langchain_continuity.facts.repository import open_thread
from langchain_continuity.handoff.child_result import build_child_result
from langchain_continuity.handoff.child_run import run_child
from langchain_continuity.handoff.context import build_thread_packet
from langchain_continuity.io import IO
from langchain_continuity.messages.attachments import SOURCES_KEY, Sources
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY, get_attached_data
from langchain_continuity.messages.sources import build_result_sources, find_cited_indexes
from langchain_continuity.middleware.attribution import AttributingMiddleware
from langchain_continuity.middleware.delegation import mark_as_task
from langchain_continuity.middleware.options import Options
from langchain_continuity.recall.tool import EVIDENCE_CONFIG_KEY
from langchain_continuity.request.builtin_tools import make_tool
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import enable_tools
from langchain_continuity.state.scope import get_scope
from langchain_continuity.text.markup import RECALL
from langchain_continuity.text.serialization import compute_digest
from langchain_continuity.text.tokens import TokenCounter, get_token_counter

logger = logging.getLogger("langchain_continuity")

_MAX_DEFAULT_RESULT_TOKENS = 2_000
_REF_PREFIX_DIGITS = 12
"""Among 1,000 calls in one thread, two share a prefix with a probability of 5e-7."""


class Subagent(NamedTuple):
    """A compiled agent, with the tool name and description that the parent's model sees."""

    name: str
    description: str
    agent: Pregel[Any, Any, Any, Any]


class TaskArgs(BaseModel):
    task: str


class _Handoff(NamedTuple):
    message: HumanMessage
    """The packet of the parent's thread, as the subagent's first message."""
    evidence: dict[str, str]
    """The text of each message that the packet cites, by ref."""
    sources: Sources
    """The parent's messages that the subagent can read, and its result may repeat."""
    max_result_tokens: int
    counter: TokenCounter


class HandoffMiddleware(AttributingMiddleware):
    """Gives the agent one tool for each subagent.

    A subagent with its own `context_stack` can `recall` the messages that its packet cites.

    Example:
        ```python
        HandoffMiddleware(agents=[Subagent("review", "Reviews a flagged payment.", reviewer)])
        ```

    Args:
        agents: The subagents.
        packet_tokens: The maximum size of the packet that a subagent receives.
        result_tokens: The maximum size of the result that the parent receives. Defaults to a size
            that the parent sends without truncation.
        **options: See `Options`.
    """

    has_recall_tool = True

    def __init__(
        self,
        *,
        agents: Sequence[Subagent],
        packet_tokens: int = 1_500,
        result_tokens: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        for subagent in agents:
            if not isinstance(subagent, Subagent):
                raise TypeError("agents takes a list such as [Subagent(name, description, agent)]")
            if subagent.agent.checkpointer is True:
                raise SetupError(
                    f"Subagent {subagent.name!r} has checkpointer=True, so its calls would share "
                    "one history. Leave its checkpointer unset."
                )
        self._subagents = tuple(agents)
        super().__init__(**options)
        self.packet_tokens = packet_tokens
        self.result_tokens = result_tokens

    def _set_options(self, options: Options) -> None:
        super()._set_options(options)
        # The tools are bound to `self`, so a stack's copy needs its own to use the stack's options.
        subagent_tools = [
            make_tool(agent.name, agent.description, TaskArgs, partial(self._run_subagent, agent))
            for agent in self._subagents
        ]
        self.tools = [*subagent_tools, *self.tools]

    async def prepare(self, call: Call) -> None:
        new_messages = call.transcript.messages[call.sent_count :]
        if any(
            message.type == "tool" and get_attached_data(message).get("evidence")
            for message in new_messages
        ):
            enable_tools(call, RECALL)

    def _build_handoff(self, runtime: ToolRuntime[Any, Any]) -> _Handoff:
        transcript, record_store = open_thread(runtime.state)
        page_size = record_store.get(PageSize) or PageSize()
        counter = get_token_counter(
            providers.get_encoding_name(page_size.model), self.options.get("token_counter")
        )
        stop_index = transcript.find_last_index("assistant")
        scope = get_scope(runtime.context)
        try:
            packet = build_thread_packet(
                transcript, record_store, stop_index, self.packet_tokens, counter, scope
            )
        except BudgetExceededError as error:
            advice = (
                f"A subagent receives every pin. Raise HandoffMiddleware(packet_tokens="
                f"{self.packet_tokens}), or shorten the pins."
            )
            raise BudgetExceededError(error.parts, error.limit, advice) from None

        # If this agent is itself a subagent, it forwards the evidence that it received.
        parent_evidence = dict(runtime.config.get("configurable", {}).get(EVIDENCE_CONFIG_KEY, {}))
        for message in transcript.messages[: transcript.preamble_count]:
            parent_evidence |= get_attached_data(message).get("evidence", {})
        forwarded_evidence = {f"p{ref}": text for ref, text in parent_evidence.items()}
        evidence = packet.collect_evidence(transcript.messages) | forwarded_evidence

        cited_text = "\n".join(line.render() for line in packet.lines if line.section != "gaps")
        source_indexes = [
            *range(transcript.preamble_count),
            *find_cited_indexes(transcript, cited_text),
        ]

        default_result_tokens = min(page_size.tokens * 2 // 3, _MAX_DEFAULT_RESULT_TOKENS)
        return _Handoff(
            message=packet.build_handoff_message(set(evidence), {}, {}),
            evidence=evidence,
            sources=build_result_sources(transcript, source_indexes),
            max_result_tokens=self.result_tokens or default_result_tokens,
            counter=counter,
        )

    async def _run_subagent(
        self, subagent: Subagent, io: IO, runtime: ToolRuntime[Any, Any], task: str
    ) -> tuple[ToolMessage, None]:
        """Run `subagent` on `task`, and return the tool result, which holds its own artifact."""
        handoff = await io.work(self._build_handoff, runtime)
        # Unlike the state, the config is not copied into each of the subagent's checkpoints.
        config: RunnableConfig = patch_config(
            runtime.config, configurable={EVIDENCE_CONFIG_KEY: handoff.evidence}
        )
        # Otherwise the subagent's reports and streamed events have the parent's name.
        config["metadata"] = {**config.get("metadata", {}), "lc_agent_name": subagent.name}
        messages: list[AnyMessage] = [handoff.message, mark_as_task(HumanMessage(task))]
        run = await run_child(io, subagent.agent, messages, config, runtime.context)
        if run.error is not None:
            logger.error("Subagent %s failed", subagent.name, exc_info=run.error)
        result = await io.work(
            build_child_result,
            ToolCall(name=subagent.name, args={"task": task}, id=runtime.tool_call_id),
            _compute_ref_prefix(runtime),
            run,
            handoff.max_result_tokens,
            handoff.counter,
        )
        result.artifact[CONTINUITY_KEY][SOURCES_KEY] = handoff.sources
        return result, None


def _compute_ref_prefix(runtime: ToolRuntime[Any, Any]) -> str:
    """Return the prefix of the refs in one subagent's result.

    Some providers reuse call IDs, so it also depends on the ID of the last message. Decimal digits
    take fewer tokens than hexadecimal ones.
    """
    digest = compute_digest([runtime.tool_call_id, runtime.state["messages"][-1].id])
    return f"s{int(digest, 16) % 10**_REF_PREFIX_DIGITS}."
