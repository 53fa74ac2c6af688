"""One agent for many tenants, on PostgreSQL. Any worker can process any turn.

Needs OPENAI_API_KEY, DATABASE_URL and langgraph-checkpoint-postgres.
"""

import asyncio
import json
import os
from dataclasses import dataclass
from datetime import timedelta

from langchain.agents import create_agent
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.store.postgres.aio import AsyncPostgresStore

from langchain_continuity import (
    DeltaState,
    LongTermMemoryMiddleware,
    Pin,
    ToolSelectionMiddleware,
    context_stack,
    context_update,
)


@dataclass
class Caller:
    tenant_id: str
    user_id: str
    role: str


def refund(order_id: int) -> str:
    """Refund an order."""
    return f"Order {order_id} was refunded."


def is_tool_allowed(tool_name: str, caller: Caller) -> bool:
    return tool_name != "refund" or caller.role == "admin"


memory = LongTermMemoryMiddleware(purposes={"delivery": timedelta(days=180)})
policy = ToolSelectionMiddleware(allow=is_tool_allowed)


async def get_answer(agent, caller: Caller, conversation_id: str, user_text: str) -> str:
    # The stack rejects another tenant's thread. With the user in the thread ID, a caller also
    # cannot address another user's conversation, so no message is ever written to it.
    thread_id = json.dumps([caller.tenant_id, caller.user_id, conversation_id])
    config = {"configurable": {"thread_id": thread_id}}
    # Only the text comes from the client. The pin is created in Python, so it is trusted.
    update = context_update(pins=[Pin(name="desk", text=f"You answer for {caller.tenant_id}.")])
    state = await agent.ainvoke({"messages": [user_text], **update}, config, context=caller)
    return state["messages"][-1].text


async def main() -> None:
    async with (
        AsyncPostgresSaver.from_conn_string(os.environ["DATABASE_URL"]) as saver,
        AsyncPostgresStore.from_conn_string(os.environ["DATABASE_URL"]) as store,
    ):
        await saver.setup()
        await store.setup()
        agent = create_agent(
            "openai:gpt-5.4-mini",
            [refund],
            middleware=context_stack(budget=16_000, use=[memory, policy]),
            state_schema=DeltaState,
            context_schema=Caller,
            checkpointer=saver,
            store=store,
        )
        acme_user = Caller("acme", "ana", "admin")
        globex_user = Caller("globex", "ana", "guest")
        await memory.asave(store, acme_user, "Leave parcels at gate 4.", purpose="delivery")
        for caller in (acme_user, globex_user):
            print(caller.tenant_id, await get_answer(agent, caller, "1", "Where do my parcels go?"))


asyncio.run(main())
