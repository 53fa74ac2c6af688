"""Injects a user's memories from any of their threads, and provides tools that update them."""

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any, Unpack

from langchain_core.embeddings import Embeddings
from langgraph.store.base import BaseStore

from langchain_continuity.errors import ScopeError
from langchain_continuity.io import ASYNC, BLOCKING, IO, run_blocking
from langchain_continuity.memory import operations
from langchain_continuity.memory.authority import flag_untrusted_text
from langchain_continuity.memory.authors import identify_user, record_author
from langchain_continuity.memory.catalogue_cache import CatalogueCache
from langchain_continuity.memory.injections import MemoryInjection
from langchain_continuity.memory.selector import MemoryPolicy, inject_memories
from langchain_continuity.memory.store import Memory, MemoryNamespace
from langchain_continuity.memory.tools import MemoryTools
from langchain_continuity.middleware.attribution import AttributingMiddleware
from langchain_continuity.middleware.base import Response, Send, StackSettings
from langchain_continuity.middleware.options import Options, validate_names
from langchain_continuity.request.call import Call
from langchain_continuity.search.embeddings import Embedder
from langchain_continuity.state.scope import (
    escape_namespace_label,
    get_context_field,
    resolve_namespace,
    validate_namespace_template,
)

_NO_TENANT_LABEL = "~"
"""`escape_namespace_label` never returns this label, so it cannot collide with a tenant's."""


class LongTermMemoryMiddleware(AttributingMiddleware):
    """Injects a user's memories from the Store, and writes one only for a declared purpose.

    Example:
        ```python
        memory = LongTermMemoryMiddleware(purposes={"diet": timedelta(days=365)}, always=["diet"])
        memory.save(store, {"user_id": "ana"}, "Allergic to peanuts.", purpose="diet")
        memory.erase(store, {"user_id": "ana"})
        ```

    Args:
        purposes: Maps each permitted purpose to its retention period, or to None for the Store's
            `default_ttl`, if any. If it is not empty, the agent gets the tools `remember`, `forget`
            and `search_memories`.
        always: The purposes that have priority when not all memories fit.
        k: The number of top-ranked memories to inject per turn when not all fit, not counting
            their updates.
        namespace: The Store namespace. A placeholder such as `"{user_id}"` is filled from the
            runtime context. Defaults to `("memories", tenant_id, user_id)`.
        embeddings: Adds semantic similarity to the ranking, for a store without a vector index.
        **options: See `Options`.
    """

    def __init__(
        self,
        *,
        purposes: Mapping[str, timedelta | None] | None = None,
        always: Collection[str] = (),
        k: int = 3,
        namespace: Sequence[str] | None = None,
        embeddings: Embeddings | None = None,
        **options: Unpack[Options],
    ) -> None:
        if k < 1:
            raise ValueError(f"k must be 1 or more, not {k}")
        self.k = k
        self.purposes = dict(purposes or {})
        self.always = validate_names("always", always)
        self.namespace = None if namespace is None else _validate_namespace(namespace)
        _validate_purposes(self.purposes, self.always)
        self.embedder: Embedder | None = Embedder(embeddings) if embeddings else None
        self._catalogue_cache = CatalogueCache()
        memory_tools = MemoryTools(self.purposes, self._catalogue_cache, self._open_namespace)
        tools = memory_tools.create_tools() if self.purposes else ()
        super().__init__(*tools, **options)

    def _apply_stack_settings(self, settings: StackSettings) -> None:
        self.embedder = self.embedder or settings.embedder

    def save(
        self,
        store: BaseStore,
        context: Any,
        text: str,
        *,
        purpose: str,
        replaces: str | None = None,
    ) -> Memory:
        """Write and return a memory whose origin is the application.

        Args:
            store: The agent's Store.
            context: A runtime context that identifies the user.
            text: The content of the memory.
            purpose: A key of `purposes`.
            replaces: The key of a memory that this one supersedes.
        """
        return run_blocking(self._save_memory(BLOCKING, store, context, text, purpose, replaces))

    async def asave(
        self,
        store: BaseStore,
        context: Any,
        text: str,
        *,
        purpose: str,
        replaces: str | None = None,
    ) -> Memory:
        """The async form of `save`."""
        return await self._save_memory(ASYNC, store, context, text, purpose, replaces)

    def read(self, store: BaseStore, context: Any, *, history: bool = False) -> list[Memory]:
        """Return a user's unexpired memories, oldest first.

        Args:
            store: The agent's Store.
            context: A runtime context that identifies the user.
            history: Whether to include superseded memories.
        """
        namespace = self._open_namespace(BLOCKING, store, context)
        return run_blocking(operations.read_memories(namespace, history=history))

    async def aread(self, store: BaseStore, context: Any, *, history: bool = False) -> list[Memory]:
        """The async form of `read`."""
        namespace = self._open_namespace(ASYNC, store, context)
        return await operations.read_memories(namespace, history=history)

    def erase(self, store: BaseStore, context: Any, *, key: str | None = None) -> int:
        """Delete a user's memories, and return the number deleted.

        Args:
            store: The agent's Store.
            context: A runtime context that identifies the user.
            key: Deletes only this memory, current or replaced, and its history. By default all
                memories are deleted.
        """
        return run_blocking(self._erase_memories(BLOCKING, store, context, key))

    async def aerase(self, store: BaseStore, context: Any, *, key: str | None = None) -> int:
        """The async form of `erase`."""
        return await self._erase_memories(ASYNC, store, context, key)

    async def around(self, call: Call, send: Send) -> Response:
        response = await super().around(call, send)
        # This runs after `send`, because an inner middleware may have injected documents.
        flag_untrusted_text(call)
        return response

    async def prepare(self, call: Call) -> None:
        store = call.request.runtime.store
        labels = self._resolve_labels(call.context)
        record_author(call, identify_user(labels, call.context))
        if store is None or labels is None:
            call.remove_injections(call.ledger.all(MemoryInjection), "a change of user")
            return
        namespace = MemoryNamespace(call.io, store, labels)
        policy = MemoryPolicy(self.purposes, self.always, self.k, self.embedder)
        await inject_memories(call, self._catalogue_cache, namespace, policy)

    def _resolve_labels(self, context: Any) -> tuple[str, ...] | None:
        """Return the labels of the user's namespace, or None if `context` lacks a field of it."""
        if self.namespace is not None:
            return resolve_namespace(self.namespace, context)
        tenant_id = get_context_field(context, "tenant_id")
        tenant_label = escape_namespace_label(tenant_id) if tenant_id else _NO_TENANT_LABEL
        return resolve_namespace(("memories", tenant_label, "{user_id}"), context)

    def _open_namespace(self, io: IO, store: BaseStore | None, context: Any) -> MemoryNamespace:
        labels = self._resolve_labels(context)
        if store is None or labels is None:
            raise ScopeError("Memories need a store, and a runtime context that names the user.")
        return MemoryNamespace(io, store, labels)

    async def _save_memory(
        self, io: IO, store: BaseStore, context: Any, text: str, purpose: str, replaces: str | None
    ) -> Memory:
        namespace = self._open_namespace(io, store, context)
        memory = operations.create_memory(
            namespace, self.purposes, context, text, purpose, origin="application"
        )
        if replaces is None:
            return await operations.save_memory(namespace, memory)
        replaced_memory = await operations.get_current_memory(namespace, replaces)
        if replaced_memory is None:
            raise ValueError(f"replaces={replaces!r} is not the key of a memory that this user has")
        return await operations.save_memory(namespace, memory, [replaced_memory])

    async def _erase_memories(self, io: IO, store: BaseStore, context: Any, key: str | None) -> int:
        namespace = self._open_namespace(io, store, context)
        if key is None:
            return await operations.erase_all_memories(namespace)
        return await operations.erase_memories(namespace, [key])


def _validate_namespace(namespace: Sequence[str]) -> tuple[str, ...]:
    template = validate_namespace_template(namespace)
    if not any(label.startswith("{") for label in template):
        raise ValueError('namespace needs a label such as "{user_id}", or all users share it')
    return template


def _validate_purposes(purposes: Mapping[str, timedelta | None], always: Collection[str]) -> None:
    for purpose, retention in purposes.items():
        if retention is None:
            continue
        if not isinstance(retention, timedelta):
            raise TypeError(f"purposes[{purpose!r}] must be a timedelta or None")
        if retention <= timedelta(0):
            raise ValueError(f"purposes[{purpose!r}] must be above zero, not {retention}")
    undeclared_purposes = set(always) - purposes.keys()
    if purposes and undeclared_purposes:
        raise ValueError(
            f"always names {min(undeclared_purposes)!r}, which is not among the purposes"
        )
