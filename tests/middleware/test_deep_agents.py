"""The stack in `create_deep_agent`."""

import subprocess
import sys

import pytest
from deepagents import create_deep_agent
from deepagents.backends import FilesystemBackend
from deepagents.middleware.skills import SkillsMiddleware
from langchain.agents.middleware import ModelRefusalMiddleware
from langchain_core.exceptions import ModelRefusalError
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from support.assertions import assert_valid_request
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.providers.server import make_tool_reply
from support.session import enable_report_stream

from langchain_continuity import (
    BudgetExceededError,
    ContinuityMiddleware,
    SetupError,
    ToolSelectionMiddleware,
    context_stack,
    context_update,
    deep_agent_stack,
)
from langchain_continuity.testing import ScriptedChatModel

COMPACT = context_update(compact=True)
RULE = "Never ship order 72 on a Friday."
PLOT_TOOLS = [make_tool(f"tend_plot_{n}") for n in range(40)]
SKILL_PATH = "/skills/shipping/SKILL.md"


def make_deep_session(make_session, middleware, model=None, **options):
    session = make_session([], model=model)
    enable_report_stream(middleware)
    session.agent = create_deep_agent(
        session.model, middleware=middleware, checkpointer=InMemorySaver(), **options
    )
    return session


def make_task_call(description, subagent="general-purpose"):
    return "task", {"description": description, "subagent_type": subagent}


@pytest.fixture
def backend(tmp_path):
    (tmp_path / "AGENTS.md").write_text("Parcels go by rail. " + FILLER * 150)
    (tmp_path / "skills" / "shipping").mkdir(parents=True)
    (tmp_path / SKILL_PATH[1:]).write_text(
        "---\nname: shipping\ndescription: How to ship.\nmetadata:\n  include_tools: stamp\n---\n"
        "Weigh it first."
    )
    return FilesystemBackend(root_dir=tmp_path, virtual_mode=True)


@pytest.mark.slow
def test_deep_agent_runs_with_replaced_summarizer(make_session, start_provider):
    claude = start_provider("claude", context_window=12_000)
    model = claude.create_model()
    model.profile = {**model.profile, "max_input_tokens": 12_000}
    session = make_deep_session(make_session, deep_agent_stack(), model)
    claude.replies = [
        make_tool_reply("write_file", file_path="/plan.md", content="Ship on Monday."),
        make_tool_reply("task", description="Read the plan.", subagent_type="general-purpose"),
        make_tool_reply("read_file", file_path="/plan.md"),
        "It says Monday.",
        make_tool_reply("recall", ref="m1"),
        "Monday it is.",
    ]
    state = session.run_turn([RULE, *make_history(25, FILLER * 40), "Plan the shipment."])
    assert state["messages"][-1].text == "Monday it is."
    assert not claude.rejections
    assert "Ship on Monday." in claude.requests[3].text
    assert RULE in state["messages"][-2].text
    assert claude.last_request.extends(claude.requests[0])
    assert claude.last_request.reasoning_block_count == 3


def test_deep_agent_default_summarizer_is_rejected_with_hint(make_session):
    model = ScriptedChatModel(profile={"max_input_tokens": 12_000})
    with pytest.raises(SetupError, match="deep_agent_stack"):
        make_deep_session(make_session, context_stack(), model).run_turn(
            [*make_history(25, FILLER * 40), "Go on."]
        )


def test_builtin_subagent_is_compacted_and_recalls_its_own_thread(make_session):
    reports = []
    pages = (f"Page {n}. {FILLER * 50}" for n in range(99))
    tools = [make_tool("turn_page", lambda: next(pages))]
    session = make_deep_session(
        make_session, deep_agent_stack(8_000, on_report=reports.append), tools=tools
    )
    page_calls = [make_tool_call_message("turn_page") for _ in range(14)]
    recall_call = make_tool_call_message(("recall", {"ref": "m3"}))
    session.run_turn(
        RULE,
        make_tool_call_message(make_task_call("Read the book.")),
        *page_calls,
        recall_call,
        "A mild book.",
        "Done.",
    )
    _, *subagent_requests, parent_request = session.model.requests
    for request in subagent_requests:
        assert_valid_request(request)
        assert request.tokens <= 8_000
        assert "Read the book." in request.text
        assert RULE not in request.text
    assert any(report.compacted for report in reports)
    assert "Page 0." in subagent_requests[-1].messages[-1].text
    assert parent_request.extends(session.model.requests[0])
    assert "Page" not in parent_request.text


def test_skills_and_memory_count_toward_budget(make_session, backend):
    options = {"backend": backend, "skills": ["/skills/"], "memory": ["/AGENTS.md"]}
    session = make_deep_session(make_session, deep_agent_stack(10_000), **options)
    session.run_turn([RULE, *make_history(8, FILLER * 40), "Go on."])
    assert "How to ship." in session.last_request.text
    assert "Parcels go by rail." in session.last_request.text
    assert session.reports[-1].compacted
    assert RULE in session.last_request.text
    assert session.reports[-1].tokens == session.last_request.tokens <= 10_000


def test_oversized_deep_agent_memory_raises_before_model_call(make_session, backend):
    make_deep_session(make_session, deep_agent_stack(5_000), backend=backend).run_turn("Hello")
    session = make_deep_session(
        make_session, deep_agent_stack(5_000), backend=backend, memory=["/AGENTS.md"]
    )
    with pytest.raises(BudgetExceededError, match="system prompt"):
        session.run_turn("Hello")
    assert not session.model.requests


def test_short_thread_matches_deep_agent_without_stack(make_session, backend):
    options = {"backend": backend, "skills": ["/skills/"], "memory": ["/AGENTS.md"]}
    sessions = [
        make_deep_session(make_session, stack, **options)
        for stack in ([], deep_agent_stack(32_000))
    ]
    for session in sessions:
        session.run_turn("Hello")
    baseline, managed = (session.last_request for session in sessions)
    assert managed.text == baseline.text
    assert set(baseline.tool_names) <= set(managed.tool_names)


def test_deep_agent_tools_and_skill_tools_are_never_deferred(make_session, backend):
    skills = SkillsMiddleware(backend=backend, sources=["/skills/"], tools=[make_tool("stamp")])
    stack = deep_agent_stack(32_000, use=[ToolSelectionMiddleware(max_tools=12)])
    session = make_deep_session(make_session, [skills, *stack], backend=backend, tools=PLOT_TOOLS)
    session.run_turn(
        "Tend plot 7.",
        make_tool_call_message(("read_file", {"file_path": SKILL_PATH})),
        make_tool_call_message("stamp"),
        "Done.",
    )
    first, second, third = session.model.requests
    assert {"ls", "edit_file", "task", "tend_plot_7"} <= set(first.tool_names)
    assert "tend_plot_39" not in first.tool_names
    assert "stamp" not in first.tool_names
    assert "stamp" in second.tool_names
    assert third.messages[-1].text == "ok"


def test_skill_tool_added_by_message_survives_compaction(make_session, start_provider, backend):
    claude = start_provider("claude")
    skills = SkillsMiddleware(backend=backend, sources=["/skills/"], tools=[make_tool("stamp")])
    session = make_deep_session(
        make_session, [skills, *deep_agent_stack(32_000)], claude.create_model(), backend=backend
    )
    claude.replies = [make_tool_reply("read_file", file_path=SKILL_PATH), "Read."]
    session.run_turn("Learn to ship.")
    assert "stamp" in claude.last_request.tool_names
    assert "tool_addition" in str(claude.last_request.body["messages"])
    session.run_turn([*make_history(10), "Go on."], **COMPACT)
    assert session.reports[-1].compacted
    assert "stamp" in claude.last_request.tool_names
    assert not claude.rejections


def test_allow_policy_applies_to_builtin_subagent_and_deep_agent_tools(make_session):
    executions = []
    selection = ToolSelectionMiddleware(allow=lambda name, _: name not in ("wipe", "write_file"))

    def wipe():
        executions.append(1)
        return "wiped"

    tools = [make_tool("wipe", wipe)]
    session = make_deep_session(
        make_session, deep_agent_stack(32_000, use=[selection]), tools=tools
    )
    session.run_turn(
        "Go.",
        make_tool_call_message(make_task_call("Wipe it.")),
        make_tool_call_message("wipe"),
        "I may not.",
        make_tool_call_message("wipe"),
        "Done.",
    )
    assert not executions
    assert session.model.requests[2].messages[-1].status == "error"
    assert all(
        {"wipe", "write_file"}.isdisjoint(request.tool_names) for request in session.model.requests
    )


def test_model_refusal_error_propagates(make_session):
    refusal = AIMessage(content_blocks=[{"type": "refusal", "refusal": "I cannot."}])
    for stack in ([], deep_agent_stack(32_000)):
        with pytest.raises(ModelRefusalError):
            make_deep_session(make_session, stack).run_turn("Hello", refusal)


def test_deep_subagent_with_own_stack_starts_with_empty_state(make_session):
    worker_model = ScriptedChatModel()
    spec = {
        "name": "worker",
        "description": "Works.",
        "system_prompt": "Work.",
        "model": worker_model,
    }
    spec["middleware"] = deep_agent_stack(8_000)
    session = make_deep_session(make_session, deep_agent_stack(8_000), subagents=[spec])
    task_call = make_task_call("Count the parcels.", "worker")
    session.run_turn(
        [RULE, *make_history(3), "Go on."], make_tool_call_message(task_call, task_call), **COMPACT
    )
    assert [request.messages[-1].text for request in worker_model.requests] == [
        "Count the parcels."
    ] * 2
    assert RULE not in worker_model.requests[0].text
    assert session.last_request.extends(session.model.requests[0])


@pytest.mark.filterwarnings("ignore:.*forked subagents")
def test_forked_subagent_inherits_stack(make_session):
    fork = {"name": "twin", "description": "Works.", "mode": "fork"}
    session = make_deep_session(make_session, deep_agent_stack(8_000), subagents=[fork])
    history = [RULE, *make_history(25, FILLER * 40), "Go on."]
    session.run_turn(
        history,
        make_tool_call_message(make_task_call("Count the parcels.", "twin")),
        "Seven.",
        "Done.",
    )
    first, forked, last = session.model.requests
    assert forked.tokens <= 8_000
    assert RULE in forked.text
    assert "Count the parcels." in forked.text
    assert last.extends(first)


def test_middleware_that_displaces_stack_is_rejected(make_session):
    session = make_deep_session(make_session, [*deep_agent_stack(32_000), ModelRefusalMiddleware()])
    with pytest.raises(SetupError, match="has been removed"):
        session.run_turn("Hello")
    assert not session.model.requests


def test_middleware_whose_hook_would_be_skipped_is_rejected():
    class BeforeModelMiddleware(ContinuityMiddleware):
        def before_model(self, state, runtime):
            return None

    with pytest.raises(SetupError, match="BeforeModelMiddleware has its own before_model"):
        deep_agent_stack(8_000, use=[BeforeModelMiddleware()])


@pytest.mark.slow
def test_deep_agent_stack_does_not_import_deepagents():
    code = "import sys, langchain_continuity as c; c.deep_agent_stack(8_000); "
    subprocess.run(
        [sys.executable, "-c", code + "assert 'deepagents' not in sys.modules"], check=True
    )
