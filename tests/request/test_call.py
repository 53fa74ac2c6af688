"""The lifetime of a `Call`."""

import gc
import weakref

from langchain_continuity import ContinuityMiddleware, context_stack


def test_call_is_freed_without_garbage_collection(make_session):
    class WeakReferenceMiddleware(ContinuityMiddleware):
        async def prepare(self, call):
            call_references.append(weakref.ref(call))

    call_references = []
    session = make_session(context_stack(2_000, use=[WeakReferenceMiddleware()]))
    gc.disable()
    try:
        session.run_turn("Hello.")
        assert [call() for call in call_references] == [None]
    finally:
        gc.enable()
