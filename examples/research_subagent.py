"""A subagent reads the long sources; the parent gets its findings. Needs OPENAI_API_KEY."""

from langchain.agents import create_agent

from langchain_continuity import HandoffMiddleware, Subagent, context_stack

MODEL = "openai:gpt-5.4-mini"


def read_minutes(year: int) -> str:
    """Read the board's minutes of a year."""
    entries = [f"Meeting {number}: the accounts were approved." for number in range(1, 2_000)]
    return "\n".join([*entries[:900], f"In {year} the board moved to Lisbon.", *entries[900:]])


researcher = create_agent(MODEL, [read_minutes], middleware=context_stack(budget=8_000))
handoff = HandoffMiddleware(agents=[Subagent("research", "Finds things in archives.", researcher)])
agent = create_agent(MODEL, middleware=context_stack(budget=8_000, use=[handoff]))

question = "Always cite your source. Where did the board move in 2019?"
for message in agent.invoke({"messages": [question]})["messages"]:
    message.pretty_print()
