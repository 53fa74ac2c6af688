"""A multi-turn session with an agent that runs on a scripted model."""

import asyncio
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver

from langchain_continuity import ContextReport, ContinuityMiddleware
from langchain_continuity.testing import ScriptedChatModel
from support.auxiliary_tasks import await_tasks, wait_for_tasks
from support.builders import FILLER, make_tool_call_message

MAX_TURNS_PER_COMPACTION = 40


def enable_report_stream(middleware):
    """Set `stream_reports` on each `ContinuityMiddleware` in `middleware`, in place."""
    for item in middleware:
        if isinstance(item, ContinuityMiddleware):
            item.options["stream_reports"] = True
            enable_report_stream(getattr(item, "stack", ()))


class AgentSession:
    """One thread of a `create_agent` agent, run through its sync or async API according to `mode`.

    Extra keyword arguments go to `create_agent`. `reports` accumulates every `ContextReport`.
    """

    waits_for_tasks = True
    """Whether a run ends only after its background tasks, so that they race with no later step."""
    stream_options = frozendict()

    def __init__(self, middleware, tools=(), *, mode="sync", model=None, context=None, **options):
        self.model = model or ScriptedChatModel()
        options.setdefault("checkpointer", InMemorySaver())
        enable_report_stream(middleware)
        self.agent = create_agent(self.model, list(tools), middleware=middleware, **options)
        self.mode = mode
        self.context = context
        self.thread_id = uuid4().hex
        self.reports = []

    @property
    def config(self):
        return {"configurable": {"thread_id": self.thread_id}}

    @property
    def state(self):
        return self.agent.get_state(self.config)

    @property
    def last_request(self):
        return self.model.requests[-1]

    @property
    def compaction_count(self):
        return sum(report.compacted for report in self.reports)

    def collect_stream(self, agent_input, stream_mode):
        """Run the agent on `agent_input` and return the streamed items as a list."""
        options = {"context": self.context, "stream_mode": stream_mode, **self.stream_options}
        if self.mode == "async":
            return self.run_coroutine(self._collect_async_stream(agent_input, options))
        items = list(self.agent.stream(agent_input, self.config, **options))
        if self.waits_for_tasks:
            wait_for_tasks(self.thread_id)
        return items

    async def _collect_async_stream(self, agent_input, options):
        items = [item async for item in self.agent.astream(agent_input, self.config, **options)]
        if self.waits_for_tasks:
            await await_tasks(self.thread_id)
        return items

    def run_coroutine(self, coroutine):
        """Run `coroutine` on a new event loop, and return its result."""
        return asyncio.run(coroutine)

    def run_agent(self, agent_input):
        """Run the agent on `agent_input`, record its reports and return the final state."""
        items = self.collect_stream(agent_input, ["custom", "values"])
        self.reports += [item for _, item in items if isinstance(item, ContextReport)]
        states = [item for stream_mode, item in items if stream_mode == "values"]
        return states[-1]

    def run_turn(self, user_input, *replies, **state_update):
        """Send `user_input` (one message or a list), with `replies` as the model's script."""
        if replies:
            self.model.replies = list(replies)
        messages = user_input if isinstance(user_input, list) else [user_input]
        return self.run_agent({"messages": messages, **state_update})

    def run_until_compacted(self, times=1):
        """Run filler turns until `times` more compactions have been reported."""
        target_count = self.compaction_count + times
        for _ in range(MAX_TURNS_PER_COMPACTION * times):
            self.run_turn("And how was the day?", FILLER * 40)
            if self.compaction_count >= target_count:
                return
        raise AssertionError(f"Expected {target_count} compactions, got {self.compaction_count}.")

    def call_tool(self, name, /, **args):
        """Make the model call the tool `name`, and return its result from the next request."""
        self.run_turn("Go ahead.", make_tool_call_message((name, args)), "Done.")
        results = [m for m in self.last_request.messages if isinstance(m, ToolMessage)]
        return results[-1]
