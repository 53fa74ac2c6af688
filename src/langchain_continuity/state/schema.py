"""The agent state schemas that include the library's records."""

from collections.abc import Sequence
from typing import Annotated, Any, NotRequired, Required
from uuid import NAMESPACE_OID, uuid5

from langchain.agents.middleware.types import AgentState, OmitFromOutput
from langchain_core.messages import (
    AnyMessage,
    BaseMessage,
    convert_to_messages,
    message_chunk_to_message,
)
from langgraph.channels import DeltaChannel
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from langchain_continuity.state.channels import DeltaRecordChannel, RecordChannel
from langchain_continuity.text.serialization import replace_surrogates

_ROLE_NAMES = ("user", "human", "assistant", "ai", "system", "developer")


class ContinuityState(AgentState[Any]):
    """LangChain's `AgentState`, plus the `continuity` key that holds the library's records."""

    # The key is accepted as input so that a `context_update` can accompany a user message.
    continuity: NotRequired[Annotated[dict[str, Any], OmitFromOutput, RecordChannel]]


def _reduce_messages(messages: Any, writes: Sequence[Any]) -> list[BaseMessage]:
    """Apply `writes` to `messages` like `add_messages`, but safely for replay on every read.

    Generated IDs are deterministic. Removing an unknown ID is ignored, because an exception would
    make the thread permanently unreadable.
    """
    message_by_id: dict[str, BaseMessage] = {}
    for write in (messages, *writes):
        is_message_list = isinstance(write, list) and not _is_role_content_pair(write)
        items = write if is_message_list else [write]
        removed_ids: set[str] = set()
        for item in items:
            message = item if isinstance(item, BaseMessage) else convert_to_messages([item])[0]
            message_id = message.id or _generate_message_id(message_by_id, message)
            message.id = message_id
            if message_id == REMOVE_ALL_MESSAGES:
                message_by_id.clear()
            elif message.type == "remove":
                removed_ids.add(message_id)
            else:
                message_by_id[message_id] = message_chunk_to_message(message)
                removed_ids.discard(message_id)
        for message_id in removed_ids:
            message_by_id.pop(message_id, None)
    return list(message_by_id.values())


def _is_role_content_pair(write: list[Any]) -> bool:
    """Return whether `write` is one message like `("user", "Hi")`, deserialized as a list."""
    return len(write) == 2 and isinstance(write[0], str) and write[0] in _ROLE_NAMES


def _generate_message_id(message_by_id: dict[str, BaseMessage], message: BaseMessage) -> str:
    """Derive an unused ID from the last ID in `message_by_id` and the text of `message`.

    LangGraph persists a message that was given as a string or a pair without an ID.
    """
    previous_id = next(reversed(message_by_id), "")
    message_id = str(uuid5(NAMESPACE_OID, f"{previous_id}:{replace_surrogates(message.text)}"))
    while message_id in message_by_id:
        message_id = str(uuid5(NAMESPACE_OID, message_id))
    return message_id


class DeltaState(AgentState[Any]):
    """A state schema whose checkpoints store each step's writes instead of the whole thread.

    Example:
        ```python
        create_agent(model, middleware=context_stack(), state_schema=DeltaState, checkpointer=saver)
        ```
    """

    messages: Required[Annotated[list[AnyMessage], DeltaChannel(_reduce_messages)]]
    continuity: NotRequired[Annotated[dict[str, Any], OmitFromOutput, DeltaRecordChannel()]]
