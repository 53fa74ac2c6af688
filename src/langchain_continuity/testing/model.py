"""A chat model that returns scripted replies and records its requests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field, PrivateAttr, SkipValidation

from langchain_continuity.messages.parsed_message import TOKENS_PER_MESSAGE, parse_message
from langchain_continuity.providers.token_profile import ModelTokenProfile
from langchain_continuity.request.prefix import Tool, get_tool_name, serialize_tool_schema
from langchain_continuity.text.tokens import get_token_counter


@dataclass(frozen=True)
class RecordedRequest:
    """The input of one model call, as a provider would receive it."""

    messages: list[AnyMessage]
    tools: list[Tool]
    tool_choice: Any = None

    @property
    def tool_names(self) -> list[str]:
        """The names of `tools`, in order."""
        return list(map(get_tool_name, self.tools))

    @property
    def text(self) -> str:
        """The text of all messages, including tool calls."""
        return "\n".join(parse_message(message).serialized_text for message in self.messages)

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The digest and token count of the tool list, then of each message: prompt cache order."""
        counter = get_token_counter()
        schemas = tuple(map(serialize_tool_schema, self.tools))
        parts = [(hash(schemas), sum(map(counter, schemas)) + TOKENS_PER_MESSAGE)]
        token_profile = ModelTokenProfile(counter)
        for message in self.messages:
            parsed_message = token_profile.measure_media(message, parse_message(message))
            parts.append((parsed_message.digest, parsed_message.count_tokens(counter)))
        return parts

    @property
    def tokens(self) -> int:
        """The token count of the tools and the messages."""
        return sum(tokens for _, tokens in self.parts)

    def extends(self, earlier: RecordedRequest) -> bool:
        """Return whether `earlier` is a prefix of this request, as a prompt cache hit requires."""
        return self.parts[: len(earlier.messages) + 1] == earlier.parts


type Reply = str | AIMessage | Exception | Callable[[RecordedRequest], str | AIMessage]


def call_tool(name: str, /, **args: Any) -> AIMessage:
    """Return a reply that calls the tool `name` with the arguments `args`."""
    return AIMessage(
        "", tool_calls=[{"name": name, "args": args, "id": f"call_{uuid4().hex[:12]}"}]
    )


class _BoundTools:
    """An opaque wrapper. LangChain would serialize a plain list of tools on every call."""

    def __init__(self, tools: list[Tool]) -> None:
        self.tools = tools


class ScriptedChatModel(BaseChatModel):
    """Returns its `replies` in order, and then `default` on every call.

    A reply is a text, an `AIMessage`, an exception to raise, or a function of the request.

    Example:
        ```python
        model = ScriptedChatModel(replies=[call_tool("lookup", order=72), "It has shipped."])
        create_agent(model, [lookup], middleware=context_stack(budget=4_000)).invoke(question)
        assert "72" in model.requests[-1].text
        ```

    Args:
        replies: The replies to the next calls.
        default: The reply when `replies` is empty.
        model_name: The model name that the middlewares see.
    """

    replies: SkipValidation[list[Reply]] = Field(default_factory=list)
    """The remaining replies. It may be modified between calls."""
    default: SkipValidation[Reply] = "Done."
    requests: SkipValidation[list[RecordedRequest]] = Field(default_factory=list, repr=False)
    """The recorded requests, oldest first."""
    model_name: str = "scripted"
    _lock: Lock = PrivateAttr(default_factory=Lock)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any
    ) -> Runnable[Any, AIMessage]:
        converted_tools = [
            tool if isinstance(tool, BaseTool | dict) else convert_to_openai_tool(tool)
            for tool in tools
        ]
        return self.bind(bound_tools=_BoundTools(converted_tools), tool_choice=tool_choice)

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        request_messages: list[Any] = list(messages)
        tools = kwargs["bound_tools"].tools if "bound_tools" in kwargs else []
        request = RecordedRequest(request_messages, tools, kwargs.get("tool_choice"))
        with self._lock:
            self.requests.append(request)
            reply = self.replies.pop(0) if self.replies else self.default
        if isinstance(reply, Exception):
            raise reply
        answer = reply(request) if callable(reply) else reply
        # Without the copy, a reply that is used twice has one ID and replaces itself in the state.
        message = AIMessage(answer) if isinstance(answer, str) else answer.model_copy()
        return ChatResult(generations=[ChatGeneration(message=message)])
