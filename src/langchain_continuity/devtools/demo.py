"""Runs the reference support case, and asks the same question before and after compaction."""

from collections.abc import Callable, Sequence
from textwrap import fill, shorten
from typing import Any, NamedTuple

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage, HumanMessage, trim_messages
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver

from langchain_continuity.devtools.text_trace import trace_text
from langchain_continuity.handoff.context import read_packet
from langchain_continuity.middleware.stack import context_stack
from langchain_continuity.reports.report import ContextReport
from langchain_continuity.testing.model import RecordedRequest, ScriptedChatModel
from langchain_continuity.testing.support_case import SupportCase

_BUDGET = 4_000
_OPENING_TURN_COUNT = 2
_CASE = SupportCase()
_REQUIRED_PHRASES = frozendict(
    {
        "order 72": "the order is 72",
        "fraud": "fraud_alert",
        "exception": _CASE.exception,
        "enrolment": "check the enrolment",
    }
)
"""For each fact that the decision depends on, its column title and the phrase that shows it."""

type _ModelHandler = Callable[[ModelRequest[Any]], Any]


class _Outcome(NamedTuple):
    request: RecordedRequest
    answer: str


class _RequestRecorder(AgentMiddleware[Any, Any, Any]):
    """Records each request. As the last middleware, it sees what the model receives."""

    def __init__(self) -> None:
        self.requests: list[RecordedRequest] = []

    def wrap_model_call(self, request: ModelRequest[Any], handler: _ModelHandler) -> Any:
        self.requests.append(_build_recorded_request(request, request.messages))
        return handler(request)


class _TrimMessagesMiddleware(AgentMiddleware[Any, Any, Any]):
    """The conventional baseline: sends the latest messages that fit the budget."""

    def wrap_model_call(self, request: ModelRequest[Any], handler: _ModelHandler) -> Any:
        trimmed_messages: Any = trim_messages(
            request.messages,
            max_tokens=_BUDGET,
            token_counter=lambda messages: _build_recorded_request(request, messages).tokens,
            start_on="human",
        )
        return handler(request.override(messages=trimmed_messages))


def _build_recorded_request(
    request: ModelRequest[Any], messages: Sequence[AnyMessage]
) -> RecordedRequest:
    system_messages = [request.system_message] if request.system_message else []
    return RecordedRequest([*system_messages, *messages], request.tools)


class _DemoAgent:
    def __init__(self, model: BaseChatModel, middleware: Sequence[Any] = ()) -> None:
        self._model = model
        self._recorder = _RequestRecorder()
        self.graph: Any = create_agent(
            model,
            _CASE.tools(),
            system_prompt=_CASE.system_prompt,
            middleware=[*middleware, self._recorder],
            checkpointer=InMemorySaver(),
        )

    def run_turn(
        self, thread_id: str, messages: Sequence[Any], replies: Sequence[Any]
    ) -> list[AnyMessage]:
        """Send `messages` and return the thread's history. Only a scripted model uses `replies`."""
        if isinstance(self._model, ScriptedChatModel):
            self._model.replies = list(replies)
        self._recorder.requests.clear()
        state = self.graph.invoke({"messages": list(messages)}, _build_config(thread_id))
        return list(state["messages"])

    def ask_question(self, thread_id: str, history: Sequence[AnyMessage] = ()) -> _Outcome:
        """Send `history` and the case's question, and return the first request and the answer."""
        messages = [*history, HumanMessage(_CASE.question)]
        answer = self.run_turn(thread_id, messages, [_CASE.decide])[-1]
        return _Outcome(self._recorder.requests[0], " ".join(answer.text.split()))


def _build_config(thread_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id}}


def run_demo(model_name: str | None, *, full: bool = False) -> list[ContextReport]:
    """Print the demo's results, and return the reports of the customer's thread.

    Args:
        model_name: A model name for `init_chat_model`, or `None` for the scripted model.
        full: Whether to also print every call, the last request and the handoff context.
    """
    model: Any = init_chat_model(model_name) if model_name else ScriptedChatModel()
    reports: list[ContextReport] = []
    stack = context_stack(_BUDGET, on_report=reports.append, record_requests=True)
    agent = _DemoAgent(model, stack)
    agent.run_turn("other", [_CASE.other_thread], [])

    turns = _CASE.turns()[:-1]
    histories = [agent.run_turn("support", [text], replies) for text, replies in turns]
    # Each question goes to a copy of the thread, so that no answer leaks into a later request.
    early_outcome = agent.ask_question("early", histories[_OPENING_TURN_COUNT - 1])
    trimming_agent = _DemoAgent(model, [_TrimMessagesMiddleware()])
    late_outcomes = {
        "no middleware": _DemoAgent(model).ask_question("late", histories[-1]),
        "trim_messages": trimming_agent.ask_question("late", histories[-1]),
        "context_stack": agent.ask_question("support"),
    }
    support_reports = [report for report in reports if report.thread_id == "support"]
    if full:
        _print_calls(support_reports)
        _print_last_request(support_reports[-1])
        handoff_context = read_packet(agent.graph.get_state(_build_config("support")))
        print(f"\nThe packet that a handoff would carry:\n\n{handoff_context}\n")
    _print_outcomes(early_outcome, late_outcomes, len(turns) - _OPENING_TURN_COUNT)
    _print_summary(support_reports, late_outcomes["context_stack"].answer)
    if not model_name:
        print("The model is scripted, and goes only by its request. --model takes a real one.")
    print("--full prints every call, and --html demo.html writes a page to explore them.")
    return support_reports


def _print_outcomes(
    early_outcome: _Outcome, late_outcomes: dict[str, _Outcome], later_turn_count: int
) -> None:
    introduction = (
        "A customer has paid and has no access. They correct their order from 27 to 72. A tool "
        "flags it for fraud, the policy has an exception for that, and the enrolment is still "
        f"to be checked. The right answer is a manual review. The budget is {_BUDGET:,} tokens."
    )
    print(fill(introduction, 80))
    print(f'\nThe customer asks: "{_CASE.question}"\n')
    print(f"{'':<15}{'tokens':>7}  {'  '.join(_REQUIRED_PHRASES)}  answer")
    print("Right away")
    print(_format_outcome("context_stack", early_outcome))
    print(f"After {later_turn_count} more turns on other things")
    for name, outcome in late_outcomes.items():
        print(_format_outcome(name, outcome))
    if any(outcome.request.tokens > _BUDGET for outcome in late_outcomes.values()):
        print(f"{'':<22}* over the budget")


def _format_outcome(name: str, outcome: _Outcome) -> str:
    request = outcome.request
    cells = [
        ("yes" if phrase in request.text else "NO").ljust(len(title))
        for title, phrase in _REQUIRED_PHRASES.items()
    ]
    overflow_marker = "*" if request.tokens > _BUDGET else " "
    answer = shorten(outcome.answer, 40, placeholder="...")
    return f"  {name}{request.tokens:>7,}{overflow_marker} {'  '.join(cells)}  {answer}"


def _print_summary(reports: list[ContextReport], answer: str) -> None:
    spans = trace_text(reports, _REQUIRED_PHRASES["order 72"])
    seen_count = sum(span.last - span.first + 1 for span in spans if span.seen)
    compaction_count = sum(report.compacted for report in reports)
    print(
        f"\nThrough {compaction_count} compactions, context_stack kept the correction in view on "
        f"{seen_count} calls.\nThe agent's answer: {answer}\n"
    )


def _print_calls(reports: list[ContextReport]) -> None:
    print(f"call  {'user':<32} tokens cached unmanaged  what the model saw")
    for number, report in enumerate(reports, 1):
        last_message = (report.request or [])[-1]
        user_text = ""
        if last_message["role"] == "user":
            user_text = shorten(last_message["text"], 32, placeholder="...")
        sections = ", ".join(f"{name} {tokens}" for name, tokens in report.sections.items())
        compaction_marker = "  << compacted" if report.compacted else ""
        print(
            f"{number:>4}  {user_text:<32} {report.tokens:>6} {report.reused_tokens:>6} "
            f"{report.unmanaged_tokens:>9}  {sections}{compaction_marker}"
        )


def _print_last_request(report: ContextReport) -> None:
    print("\nThe last request:\n")
    for message in report.request or ():
        text = message["text"]
        if message["section"] == "history":
            text = shorten(text, 90, placeholder="...")
        print(f"[{message['role']}] {text}")
