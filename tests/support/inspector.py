"""Recorded runs for the inspector, and browser actions on its page."""

from langchain.agents import create_agent

from langchain_continuity import (
    CompactionStrategy,
    Inspector,
    ProvenanceSummarizationMiddleware,
    context_stack,
)
from langchain_continuity.testing import ScriptedChatModel
from support.builders import FILLER, make_tool, make_tool_call_message
from support.session import AgentSession

LINES = [f"Line {n}: {FILLER}\n" for n in range(300)]
LONG_RESULT = "".join(LINES) + "Closing words."
NEEDLE = LINES[152].strip()
"""A line that scores like the adjacent lines, so it is omitted when they do not all fit."""


class EmptyStrategy(CompactionStrategy):
    def select_lines(self, history):
        return []


OMIT_HISTORY = ProvenanceSummarizationMiddleware(strategy=EmptyStrategy())
"""Makes every compaction omit the old messages entirely."""


def make_recording_session(tools=(), budget=4_000, *, make_session=AgentSession, **options):
    return make_session(context_stack(budget, record_requests=True, **options), tools)


def compact_needle(session):
    """Add a long answer that contains `NEEDLE`, then run `session` through two compactions."""
    for _ in range(2):
        session.run_turn("And how was the day?", FILLER * 15)
    session.run_turn("And how was the day?", "".join(LINES[140:285]))
    session.run_until_compacted(2)
    return session


def record_subagent_runs(*, name="researcher", parent=None, make_session=AgentSession, **options):
    """Return the `Inspector` of an agent that runs a subagent twice, with long results in all."""
    inspector = Inspector()

    def build_stack():
        return context_stack(4_000, on_report=inspector, record_requests=True)

    def research(topic):
        model = ScriptedChatModel(replies=[make_tool_call_message("get"), "Found."])
        tools = [make_tool("get", f"About {topic}.\n{LONG_RESULT}")]
        subagent = create_agent(model, tools, middleware=build_stack(), name=name)
        subagent.invoke({"messages": [topic]})
        return f"The parent's result.\n{LONG_RESULT}"

    session = make_session(build_stack(), [make_tool("research", research)], name=parent, **options)
    session.thread_id = "t1"
    call_messages = [
        make_tool_call_message(("research", {"topic": topic})) for topic in ("ferries", "tides")
    ]
    session.run_turn("Find out.", *call_messages, "Done.")
    return inspector


def select_call(page, call_number):
    page.fill("#number", str(call_number))
    page.press("#number", "Enter")


def read_source_dialog(page, link):
    """Click `link`, and return the original message and the text that was sent for it."""
    link.first.click()
    texts = page.text_content("#original"), page.text_content("#as-seen")
    page.click("#close")
    return texts


def search_for(page, text):
    """Type `text` in the search field, and wait until the debounced search has run."""
    page.fill("#query", text)
    page.wait_for_function("() => viewState.query === getElement('query').value")


def resize_viewport(page, width, height):
    """Resize `page`, and wait for the next frame, before which its `resize` handler runs."""
    page.set_viewport_size({"width": width, "height": height})
    page.wait_for_function("([x, y]) => innerWidth === x && innerHeight === y", arg=[width, height])
    page.evaluate("() => new Promise(requestAnimationFrame)")


def get_marked_calls(page, marker_class):
    """Return the call numbers that the chart marks with `marker_class`, by clicking each marker."""
    path = page.locator(f"#chart path.{marker_class}")
    if not path.count():
        return []
    call_numbers = []
    for block in path.get_attribute("d").split("M")[1:]:
        x, y = map(float, block.partition("h")[0].split())
        page.click("#chart", position={"x": x + 1.5, "y": y + 5})
        call_numbers.append(int(page.input_value("#number")))
    return call_numbers
