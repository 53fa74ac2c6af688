"""Stores that simulate the behaviour of real backends, and user IDs that are prone to collide."""

import re
from uuid import UUID

from langgraph.store.base import SearchOp
from langgraph.store.memory import InMemoryStore

USER_IDS = [
    *(0, 1, 10, UUID(int=7), "john-doe", "john_doe", "John-Doe", "johnxdoe", "%", "_", "~", "*"),
    *("ana@example.com", "ana@example~2e~com", "ana@examplexcom", "langgraph", "张伟", "{user_id}"),
]
CONTEXTS = [
    *({"user_id": user_id} for user_id in USER_IDS),
    *({"user_id": 1, "tenant_id": tenant} for tenant in ("acme", "acme-corp", "Acme", "~", "a.b")),
    {"user_id": "acme"},
]


class LikeMatchingStore(InMemoryStore):
    """Matches a namespace prefix with SQL's LIKE, as older SQL stores do."""

    def batch(self, ops):
        results = []
        for op in ops:
            if isinstance(op, SearchOp):
                results.append(self._search_with_like(op))
            else:
                results += super().batch([op])
        return results

    async def abatch(self, ops):
        return self.batch(ops)

    def _search_with_like(self, op):
        pattern = re.escape(".".join(op.namespace_prefix)).replace("%", ".*").replace("_", ".")
        [items] = super().batch([SearchOp((), limit=10**6)])
        matches = [
            item for item in items if re.match(pattern, ".".join(item.namespace), re.IGNORECASE)
        ]
        return matches[op.offset : op.offset + op.limit]


class PageLimitedStore(InMemoryStore):
    """Returns at most 10 items for each search, regardless of `limit`."""

    def batch(self, ops):
        return super().batch(
            [op._replace(limit=min(op.limit, 10)) if isinstance(op, SearchOp) else op for op in ops]
        )

    async def abatch(self, ops):
        return self.batch(ops)


class AsyncOnlyStore(InMemoryStore):
    def batch(self, ops):
        raise NotImplementedError


class FlakySearchStore(InMemoryStore):
    """Fails every other search, as `InMemoryStore` can when another thread writes to it."""

    search_count = 0

    def batch(self, ops):
        if isinstance(ops[0], SearchOp):
            self.search_count += 1
            if self.search_count % 2:
                raise RuntimeError("dictionary changed size during iteration")
        return super().batch(ops)

    async def abatch(self, ops):
        return self.batch(ops)


class RecordingStore(InMemoryStore):
    """Records its operations in `ops`, and counts the items that its searches return."""

    def __init__(self):
        super().__init__()
        self.ops = []
        self.returned_item_count = 0

    def batch(self, ops):
        self.ops += ops
        results = super().batch(ops)
        search_results = [result for result in results if isinstance(result, list)]
        self.returned_item_count += sum(map(len, search_results))
        return results

    async def abatch(self, ops):
        return self.batch(ops)
