"""An agent on OpenAI whose requests stay within 16,000 tokens. Needs OPENAI_API_KEY."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from langchain_continuity import context_stack


def lookup_order(order_id: int) -> str:
    """Look up an order."""
    return f"Order {order_id} has shipped."


agent = create_agent(
    ChatOpenAI(model="gpt-5.4-mini"),
    [lookup_order],
    middleware=context_stack(budget=16_000, on_report=print),
    checkpointer=InMemorySaver(),
)
config = {"configurable": {"thread_id": "1"}}
for user_text in ("Where is order 27?", "Sorry, I meant 72."):
    print(agent.invoke({"messages": [user_text]}, config)["messages"][-1].text)
