"""The agent's memory tools: `remember`, `forget` and `search_memories`."""

from collections.abc import Awaitable, Callable, Sequence
from copy import replace
from typing import Any, Literal

from langchain.tools import ToolRuntime
from langchain_core.tools import BaseTool, ToolException
from langgraph.store.base import BaseStore
from pydantic import BaseModel, NonNegativeInt, create_model

from langchain_continuity.io import IO
from langchain_continuity.memory import operations
from langchain_continuity.memory.authority import (
    CONFIRMATION_PREFIX,
    contains_phrase,
    is_deletion_confirmed,
    is_dialogue_only,
    is_quote,
    normalize_quote,
)
from langchain_continuity.memory.authors import UserTexts, identify_user, split_user_texts
from langchain_continuity.memory.catalogue import MemoryCatalogue
from langchain_continuity.memory.catalogue_cache import CatalogueCache
from langchain_continuity.memory.store import Memory, MemoryNamespace
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.builtin_tools import make_tool
from langchain_continuity.request.search_calls import find_turn_calls
from langchain_continuity.state.thread import load_state

REMEMBER = "remember"
FORGET = "forget"
SEARCH_MEMORIES = "search_memories"
MEMORY_TOOL_NAMES = (REMEMBER, FORGET, SEARCH_MEMORIES)

type NamespaceResolver = Callable[[IO, BaseStore | None, Any], MemoryNamespace]
"""Returns the user's namespace, given the I/O interface, the Store and the runtime context."""

_MAX_VERIFIED_MATCHES = 100
"""The most matches from a cached catalogue that are verified against the Store."""

# No tool result repeats a memory's text, which would stay in the transcript after its erasure.
_SEARCH_REPLY = "Searched. What was found is among the memories shown."
_CONFIRMATION_REQUEST = (
    "This conversation holds outside text, so only the user can remove that memory. If they want "
    f'it gone, ask them to reply "{CONFIRMATION_PREFIX} " and words from it, then call again.'
)


class MemorySearchArgs(BaseModel):
    query: str = ""
    page: NonNegativeInt = 0
    """If not 0, the page of all memories to list instead of the matches of `query`."""


def find_searches(transcript: Transcript, start_index: int) -> list[MemorySearchArgs]:
    """Return this turn's `search_memories` calls from `start_index` on, latest first."""
    searches = find_turn_calls(transcript, SEARCH_MEMORIES, MemorySearchArgs, start_index)
    return list(reversed(searches.values()))


class MemoryTools:
    """Implements the memory tools. A handler's `ValueError` becomes an error result for the model.

    Args:
        purposes: The purposes whose memories the agent may write and erase.
        cache: Provides the catalogue in which a quoted memory is looked up.
        resolve_namespace: Returns the namespace of the user of a tool call.
    """

    def __init__(
        self,
        purposes: operations.Purposes,
        cache: CatalogueCache,
        resolve_namespace: NamespaceResolver,
    ) -> None:
        self._purposes = purposes
        self._cache = cache
        self._resolve_namespace = resolve_namespace

    def create_tools(self) -> list[BaseTool]:
        """Return the tools `remember`, `forget` and `search_memories`."""
        purpose_type: Any = Literal[tuple(self._purposes)]
        return [
            self._create_tool(
                REMEMBER,
                "Keep something for this user's later conversations. text: their whole sentence, "
                "word for word. replaces: the text of a memory that it outdates.",
                self._handle_remember,
                create_model(REMEMBER, text=str, purpose=purpose_type, replaces=(str, "")),
            ),
            self._create_tool(
                FORGET,
                "Erase a memory, if the user asks.",
                self._handle_forget,
                create_model(FORGET, text=str),
            ),
            self._create_tool(
                SEARCH_MEMORIES,
                "Find memories that are not shown. page (from 1) lists all, newest first.",
                self._handle_search,
                MemorySearchArgs,
            ),
        ]

    def _create_tool(
        self,
        name: str,
        description: str,
        handler: Callable[..., Awaitable[str]],
        schema: type[BaseModel],
    ) -> BaseTool:
        """Return a tool that runs `handler`, with the arguments that `schema` declares."""

        async def run_tool(io: IO, runtime: ToolRuntime[Any, Any], **args: Any) -> tuple[str, None]:
            try:
                namespace = self._resolve_namespace(io, runtime.store, runtime.context)
                return await handler(namespace, runtime, **args), None
            except ValueError as error:
                raise ToolException(f"Not done. {error}") from None

        return make_tool(name, description, schema, run_tool)

    async def _handle_search(
        self, namespace: MemoryNamespace, runtime: ToolRuntime[Any, Any], query: str, page: int
    ) -> str:
        """Validate the arguments. The next model call runs the search and injects the matches."""
        if not (query.strip() or page):
            raise ValueError("The query is empty.")
        return _SEARCH_REPLY

    async def _handle_forget(
        self, namespace: MemoryNamespace, runtime: ToolRuntime[Any, Any], text: str
    ) -> str:
        """Erase the memory that `text` quotes, if the agent is authorized to."""
        user_texts, is_trusted = _inspect_thread(namespace, runtime)
        memories = await self._resolve_quote(namespace, text)
        if not (is_trusted or _can_remove_all(user_texts, memories)):
            raise ValueError(_CONFIRMATION_REQUEST)
        await operations.erase_memories(namespace, [memory.key for memory in memories])
        return "Forgotten."

    async def _handle_remember(
        self,
        namespace: MemoryNamespace,
        runtime: ToolRuntime[Any, Any],
        text: str,
        purpose: str,
        replaces: str,
    ) -> str:
        """Save `text` under `purpose`, replacing the memory that `replaces` quotes, if any."""
        user_texts, is_trusted = _inspect_thread(namespace, runtime)
        thread_id = runtime.config.get("configurable", {}).get("thread_id")
        is_from_user = is_quote(text, user_texts.own)
        if not is_from_user and is_quote(text, user_texts.from_others):
            raise ValueError("Those words are not known to be the current user's.")
        memory = operations.create_memory(
            namespace,
            self._purposes,
            runtime.context,
            text,
            purpose,
            origin="user" if is_from_user else "assistant",
            thread_id=None if thread_id is None else str(thread_id),
            from_talk=is_trusted,
        )
        reply = "Saved." if is_from_user else "Saved, as your own unconfirmed note."

        replaced = await self._resolve_quote(namespace, replaces) if replaces.strip() else []
        if not is_from_user and any(old.origin != "assistant" for old in replaced):
            raise ValueError("Only a whole sentence of the user's can replace that memory.")
        if not (is_trusted or _can_remove_all(user_texts, replaced)):
            replaced = []
            reply = f"Saved beside the old memory, which stays. {_CONFIRMATION_REQUEST}"

        # A confirmed or replaced memory becomes the newest only if the user has just repeated it.
        if not is_quote(text, [user_texts.latest]):
            existing = await operations.get_current_memory(namespace, memory.key)
            if existing and existing.origin != "assistant":
                if not replaced:
                    return "That is already saved. Nothing was changed."
                memory = replace(existing, key=memory.key)
            elif not is_trusted and await self._is_in_history(namespace, text):
                raise ValueError(
                    "That has since been replaced, and the user has not said it again."
                )
        await operations.save_memory(namespace, memory, replaced)
        return reply

    async def _resolve_quote(self, namespace: MemoryNamespace, quote: str) -> list[Memory]:
        """Return the memories of declared purposes that equal `quote`, else those that contain it.

        Raises:
            ValueError: There is no match, or the matches have different texts.
        """
        phrase = normalize_quote(quote)

        def find_matches(catalogue: MemoryCatalogue) -> list[Memory]:
            matches = [
                memory
                for memory in catalogue.find_candidates(quote)
                if memory.purpose in self._purposes and contains_phrase(memory, phrase)
            ]
            exact_matches = [memory for memory in matches if normalize_quote(memory.text) == phrase]
            return exact_matches or matches

        memories = await self._query_catalogue(namespace, find_matches)
        text_count = len({normalize_quote(memory.text) for memory in memories})
        if text_count != 1:
            raise ValueError(
                f"{text_count or 'No'} memories that you may change hold those words. "
                "Give one memory's text as it is shown, without its label."
            )
        return memories

    async def _is_in_history(self, namespace: MemoryNamespace, text: str) -> bool:
        """Return whether `text` equals the text of a replaced memory."""
        normalized_text = normalize_quote(text)

        def find_matches(catalogue: MemoryCatalogue) -> list[Memory]:
            return [
                memory
                for memory in catalogue.by_key.values()
                if memory.replaced_at and normalize_quote(memory.text) == normalized_text
            ]

        return bool(await self._query_catalogue(namespace, find_matches))

    async def _query_catalogue(
        self, namespace: MemoryNamespace, find_matches: Callable[[MemoryCatalogue], list[Memory]]
    ) -> list[Memory]:
        """Return the result of `find_matches` on the catalogue, run off the event loop."""

        async def run_query(catalogue: MemoryCatalogue) -> tuple[list[Memory], list[Memory]]:
            matches = await namespace.io.work(find_matches, catalogue)
            return matches, matches[:_MAX_VERIFIED_MATCHES]

        return await self._cache.run_query(namespace, run_query)


def _inspect_thread(
    namespace: MemoryNamespace, runtime: ToolRuntime[Any, Any]
) -> tuple[UserTexts, bool]:
    """Return the users' texts, and whether the thread is free of third-party text."""
    transcript, record_store = load_state(runtime.state)
    user_key = identify_user(namespace.labels, runtime.context)
    user_texts = split_user_texts(transcript, record_store, user_key)
    is_trusted = is_dialogue_only(transcript, record_store, MEMORY_TOOL_NAMES)
    return user_texts, is_trusted and not user_texts.from_others


def _can_remove_all(user_texts: UserTexts, memories: Sequence[Memory]) -> bool:
    """Return whether each of `memories` is the assistant's, or the user confirmed its deletion."""
    return all(
        memory.origin == "assistant" or is_deletion_confirmed(user_texts.latest, memory)
        for memory in memories
    )
