"""Appends a question to a thread, and records the requests that the middlewares produce for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import ModelProfile
from langchain_core.messages import HumanMessage, SystemMessage
from langgraph.store.base import BaseStore

from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.request.prefix import Tool, get_tool_name
from langchain_continuity.state.record_store import FORMAT_VERSION, merge_patch
from langchain_continuity.state.thread import ThreadRecord, get_state_values
from langchain_continuity.testing.model import RecordedRequest, Reply, ScriptedChatModel


@dataclass(frozen=True, kw_only=True)
class ProbeRunner:
    """An agent's configuration and one of its threads. No question modifies the thread."""

    state: Any
    """The thread's state values, or a snapshot from `agent.get_state`."""
    middleware: Sequence[AgentMiddleware[Any, Any, Any]] = ()
    model_name: str
    profile: ModelProfile | None
    tools: Sequence[Tool] = ()
    system_prompt: str | SystemMessage | None = None
    context: Any = None
    store: BaseStore | None = None

    def run_question(self, question: str, reply: Reply = "Done.") -> list[RecordedRequest]:
        """Run one turn of the agent, and return its requests.

        Args:
            question: The user message.
            reply: The model's reply to each request. The agent runs any tool that it calls.
        """
        recorder = ScriptedChatModel(
            default=reply, model_name=self.model_name, profile=self.profile
        )
        # The recorded agent may have had the same middlewares, and therefore their tools.
        stack_tool_names = {
            tool.name for item in self.middleware for tool in getattr(item, "tools", ())
        }
        agent = create_agent(
            recorder,
            [tool for tool in self.tools if get_tool_name(tool) not in stack_tool_names],
            system_prompt=self.system_prompt,
            middleware=self.middleware,
            store=self.store,
        )
        state_values = get_state_values(self.state)
        # Removing the thread record lets the question run under any tenant's `context`.
        removal_patch = {"format": FORMAT_VERSION, ThreadRecord.family: {"": None}}
        agent_input: Any = {
            "messages": [*state_values["messages"], HumanMessage(question)],
            CONTINUITY_KEY: merge_patch(state_values.get(CONTINUITY_KEY), removal_patch),
        }
        agent.invoke(agent_input, context=self.context)
        return recorder.requests
