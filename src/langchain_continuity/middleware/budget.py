"""The final budget check, and the retries after a provider rejects a request."""

from collections.abc import Sequence
from typing import Unpack

from langchain_continuity import providers
from langchain_continuity.compaction.fallback import (
    adopt_provider_compaction,
    check_required_content,
    fit_request,
    has_new_provider_compaction,
    truncate_user_message,
)
from langchain_continuity.errors import SetupError
from langchain_continuity.middleware.base import (
    ORDER_BUDGET_CHECK,
    ContinuityMiddleware,
    FallbackSettings,
    Response,
    Send,
)
from langchain_continuity.middleware.options import Options
from langchain_continuity.providers.request_limits import is_request_size_error
from langchain_continuity.request import usage
from langchain_continuity.request.budget import infer_budget
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import enable_tools
from langchain_continuity.request.media_limits import enforce_media_limits, handle_media_error
from langchain_continuity.request.pin_eviction import evict_pinned_results
from langchain_continuity.request.provider_compaction import record_provider_compaction
from langchain_continuity.request.records import ReasoningDroppedRecord
from langchain_continuity.state.record_store import compute_prefix_checksum
from langchain_continuity.text.markup import RECALL


class ContextBudgetMiddleware(ContinuityMiddleware):
    """Ensures that no request exceeds the budget. It must be the last middleware in the list.

    Example:
        ```python
        create_agent(model, tools, middleware=[ContextBudgetMiddleware(budget=16_000)])
        ```

    Args:
        shrink_requests: Whether to truncate a user message that does not fit, like a tool result,
            instead of raising `BudgetExceededError`.
        **options: See `Options`.
    """

    order = ORDER_BUDGET_CHECK
    has_recall_tool = True

    def __init__(self, *, shrink_requests: bool = False, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.shrink_requests = shrink_requests

    async def _run_around(
        self, call: Call, outer_middleware: Sequence[ContinuityMiddleware], send: Send
    ) -> Response:
        # Each error handler allows one retry.
        error_handlers = [handle_media_error, _handle_overflow_error, _handle_reasoning_error]
        if call.remaining_tokens < 0:
            usage.relax_blocking_calibration(call)
        while True:
            await self._enforce_budget(call, outer_middleware)
            try:
                response = await send()
            except Exception as error:
                for handle_error in error_handlers:
                    if handle_error(call, error):
                        error_handlers.remove(handle_error)
                        break
                else:
                    raise
            else:
                record_provider_compaction(call.transcript, call.ledger, response.result)
                return response

    async def _enforce_budget(
        self, call: Call, outer_middleware: Sequence[ContinuityMiddleware]
    ) -> None:
        """Reduce the request to `call.token_limit`, or raise `BudgetExceededError`."""
        if call.budget is None and infer_budget(call.request.model) is None:
            raise SetupError(
                f"{call.model_name} has no profile that gives its window. Pass a budget, as in "
                "context_stack(budget=16_000), or for Ollama set the model's num_ctx."
            )
        if has_new_provider_compaction(call):
            adopt_provider_compaction(call, None)
        if call.rendered.has_removed_calls:
            enable_tools(call, RECALL)
        if call.rendered.has_media:
            await call.io.work(enforce_media_limits, call)
        if call.remaining_tokens < 0:
            evict_pinned_results(call)  # A retry after an overflow has a lower limit.
        if call.remaining_tokens >= 0:
            return
        if call.available_tokens < 0 and self.shrink_requests:
            await call.io.work(truncate_user_message, call)
        if call.available_tokens >= 0:
            enable_tools(call, RECALL)
        check_required_content(call)
        settings = FallbackSettings()
        for middleware in outer_middleware:
            settings = await middleware.prepare_fallback(call, settings)
        await call.io.work(fit_request, call, settings.packet_writer, settings.shrinkers)


def _handle_overflow_error(call: Call, error: Exception) -> bool:
    """Lower `call.token_limit` if `error` is a context overflow, and return whether to retry."""
    has_too_much_text = not call.rendered.has_media and is_request_size_error(error)
    if not (has_too_much_text or providers.is_overflow_error(error)):
        return False
    rejected_tokens = usage.calibrate_from_overflow(call, error)
    call.log.events.append(
        f"the provider refused {rejected_tokens:,} tokens; retried within {call.token_limit:,}"
    )
    return True


def _handle_reasoning_error(call: Call, error: Exception) -> bool:
    """Drop earlier reasoning blocks if `error` rejects them, and return whether to retry.

    This covers a change that the prefix hashes do not detect, such as one by an inner middleware.
    """
    if not (call.rendered.has_reasoning and providers.is_invalid_reasoning_error(error)):
        return False
    call.ledger.put(
        ReasoningDroppedRecord(
            prefix_checksum=compute_prefix_checksum(call.transcript),
            message_index=call.transcript.persisted_count,
        )
    )
    call.log.events.append("the provider refused earlier thinking; retried without it")
    return True
