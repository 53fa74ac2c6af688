"""Every entry point runs the middlewares' hooks as `create_agent` does."""

import asyncio
import subprocess
import sys
from copy import replace

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import ExtendedModelResponse
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command

from langchain_continuity import (
    ContinuityMiddleware,
    ContinuityState,
    FactConsolidationMiddleware,
    LongTermMemoryMiddleware,
    ManagedModel,
    ProvenanceSummarizationMiddleware,
    SetupError,
    ToolResultTrimmingMiddleware,
    ToolSelectionMiddleware,
    apply_update,
    context_stack,
    deep_agent_stack,
)
from langchain_continuity.testing import ScriptedChatModel, call_tool

BUDGET = 32_000


def invoke_graph(graph, mode):
    graph_input = {"messages": ["Go ahead."]}
    if mode == "sync":
        return graph.invoke(graph_input)
    return asyncio.run(graph.ainvoke(graph_input))


def run_create_agent(model, tools, use, mode):
    return invoke_graph(create_agent(model, tools, middleware=context_stack(BUDGET, use=use)), mode)


def run_deep_agent(model, tools, use, mode):
    middleware = deep_agent_stack(BUDGET, use=use)
    return invoke_graph(create_deep_agent(model, tools, middleware=middleware), mode)


def run_custom_graph(model, tools, use, mode):
    managed = ManagedModel(model, tools, middleware=context_stack(BUDGET, use=use))
    builder = StateGraph(ContinuityState)
    builder.add_node("model", managed.invoke if mode == "sync" else managed.ainvoke)
    builder.add_node("tools", managed.tool_node)
    builder.add_edge(START, "model").add_edge("tools", "model")
    builder.add_conditional_edges("model", tools_condition)
    return invoke_graph(builder.compile(), mode)


def run_plain_loop(model, tools, use, mode):
    managed = ManagedModel(model, tools, middleware=context_stack(BUDGET, use=use))
    state = apply_update({}, {"messages": ["Go ahead."]})
    while True:
        update = managed.invoke(state) if mode == "sync" else asyncio.run(managed.ainvoke(state))
        state = apply_update(state, update)
        if not state["messages"][-1].tool_calls:
            return state
        state = (
            managed.run_tools(state) if mode == "sync" else asyncio.run(managed.arun_tools(state))
        )


@pytest.fixture(params=[run_create_agent, run_deep_agent, run_custom_graph, run_plain_loop])
def run_agent(request, mode):
    """Return a function that runs one turn through an entry point and returns the texts."""

    def run_turn(replies, tools, use):
        state = request.param(ScriptedChatModel(replies=replies), tools, use, mode)
        return [message.text for message in state["messages"]]

    return run_turn


def echo_text(text: str) -> str:
    """Return the text."""
    return text


class OuterToolHook(ContinuityMiddleware):
    """Appends `label` to the tool's argument and to its result."""

    label = "outer"

    def edit_request(self, request):
        arguments = {"text": f"{request.tool_call['args']['text']} >{self.label}"}
        return request.override(tool_call={**request.tool_call, "args": arguments})

    def edit_result(self, result):
        return replace(result, content=f"{result.text} <{self.label}")

    def wrap_tool_call(self, request, handler):
        return self.edit_result(handler(self.edit_request(request)))

    async def awrap_tool_call(self, request, handler):
        return self.edit_result(await handler(self.edit_request(request)))


class InnerToolHook(OuterToolHook):
    label = "inner"


class SyncOnlyDenial(ContinuityMiddleware):
    def wrap_tool_call(self, request, handler):
        return ToolMessage("Denied.", tool_call_id=request.tool_call["id"])


class RetryOnce(ContinuityMiddleware):
    def wrap_model_call(self, request, handler):
        handler(request)
        return handler(request)

    async def awrap_model_call(self, request, handler):
        await handler(request)
        return await handler(request)


class ExtraUpdate(ContinuityMiddleware):
    """Returns a command whose update is `build_update(response)`."""

    def __init__(self, build_update):
        super().__init__()
        self.build_update = build_update

    def wrap_model_call(self, request, handler):
        response = handler(request)
        return ExtendedModelResponse(response, Command(update=self.build_update(response)))

    async def awrap_model_call(self, request, handler):
        response = await handler(request)
        return ExtendedModelResponse(response, Command(update=self.build_update(response)))


class FixedAnswer(ContinuityMiddleware):
    def wrap_model_call(self, request, handler):
        return AIMessage("Fixed.")

    async def awrap_model_call(self, request, handler):
        return AIMessage("Fixed.")


def test_custom_tool_hooks_run_in_list_order(run_agent):
    replies = [call_tool("echo_text", text="start"), "Done."]
    texts = run_agent(replies, [echo_text], [OuterToolHook(), InnerToolHook()])
    assert texts == ["Go ahead.", "", "start >outer >inner <inner <outer", "Done."]


def test_sync_only_tool_hook_is_never_bypassed(run_agent, mode):
    executed_orders = []

    def refund_order(order_id: int) -> str:
        """Refund an order."""
        executed_orders.append(order_id)
        return "Refunded."

    replies = [call_tool("refund_order", order_id=72), "Done."]
    if mode == "sync":
        assert run_agent(replies, [refund_order], [SyncOnlyDenial()])[2] == "Denied."
    else:
        with pytest.raises(NotImplementedError, match="awrap_tool_call"):
            run_agent(replies, [refund_order], [SyncOnlyDenial()])
    assert executed_orders == []


def test_retry_applies_only_last_attempt_command(run_agent):
    audit = ExtraUpdate(
        lambda response: {"messages": [AIMessage(f"Saw {response.result[0].text}")]}
    )
    texts = run_agent(["First.", "Second."], [], [RetryOnce(), audit])
    assert texts == ["Go ahead.", "Second.", "Saw Second."]


def test_model_hook_may_return_bare_message(run_agent):
    assert run_agent(["Unused."], [], [FixedAnswer()]) == ["Go ahead.", "Fixed."]


@pytest.mark.parametrize(
    ("updates", "expected_error"),
    [([{"count": 1}, {"count": 2}], "state key 'count'"), ([[("count", 1)]], "to a dict")],
)
def test_managed_model_rejects_updates_that_it_cannot_merge(updates, expected_error):
    use = [ExtraUpdate(lambda response, update=update: update) for update in updates]
    with pytest.raises(SetupError, match=expected_error):
        run_plain_loop(ScriptedChatModel(), [], use, "sync")


def test_context_stack_does_not_modify_its_arguments():
    use = [
        ToolSelectionMiddleware(),
        FactConsolidationMiddleware(),
        LongTermMemoryMiddleware(),
        ToolResultTrimmingMiddleware(),
        ProvenanceSummarizationMiddleware(trigger_messages=6),
    ]

    def get_attributes():
        return [
            {
                **vars(middleware),
                "options": dict(middleware.options),
                "tools": list(middleware.tools),
            }
            for middleware in use
        ]

    expected_attributes = get_attributes()
    embeddings = DeterministicFakeEmbedding(size=4)
    context_stack(BUDGET, use=use, model=ScriptedChatModel(), embeddings=embeddings)
    assert get_attributes() == expected_attributes


def test_package_imports_devtools_only_on_first_use():
    program = (
        "import sys, langchain_continuity\n"
        "print('langchain_continuity.devtools' in sys.modules)\n"
        "from langchain_continuity import Inspector\n"
        "print(Inspector.__name__, 'langchain_continuity.devtools' in sys.modules)\n"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines() == ["False", "Inspector True"]
