"""A support chat in the terminal. A second run resumes the conversation.

Needs OPENAI_API_KEY and langgraph-checkpoint-sqlite. End it with Ctrl-D.
"""

import sys

from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver

from langchain_continuity import DeltaState, context_stack
from langchain_continuity.testing import SupportCase

case = SupportCase()
config = {"configurable": {"thread_id": "support"}}

with SqliteSaver.from_conn_string("support.sqlite") as saver:
    agent = create_agent(
        "openai:gpt-5.4-mini",
        case.tools(),
        system_prompt=case.system_prompt,
        middleware=context_stack(budget=8_000),
        state_schema=DeltaState,
        checkpointer=saver,
    )
    history = agent.get_state(config).values.get("messages", [])
    print(f"{len(history)} earlier messages.\nyou: ", end="", flush=True)
    for line in sys.stdin:
        answer = agent.invoke({"messages": [line.strip()]}, config)["messages"][-1]
        print(f"agent: {answer.text}\nyou: ", end="", flush=True)
