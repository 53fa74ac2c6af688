"""The base class of the middlewares: one body for sync and async, and one shared `Call`."""

import inspect
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Self, Unpack, cast

from langchain.agents.middleware import (
    AgentMiddleware,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    TracePolicy,
    omit_payload,
)
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp

from langchain_continuity.compaction.cutoff import PacketWriter
from langchain_continuity.errors import BudgetExceededError, SetupError
from langchain_continuity.excerpts.excerpt import Shrinker
from langchain_continuity.io import ASYNC, BLOCKING, IO, run_blocking
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.middleware.call_completion import (
    ReportContext,
    complete_call,
    publish_report,
)
from langchain_continuity.middleware.call_factory import create_call
from langchain_continuity.middleware.delegation import mark_task_messages
from langchain_continuity.middleware.options import Options, validate_options
from langchain_continuity.middleware.pipeline import ModelHandler
from langchain_continuity.middleware.pipeline_state import PipelineState
from langchain_continuity.middleware.tool_guard import remove_forbidden_tools
from langchain_continuity.providers.cache_binding import bind_cache_breakpoints
from langchain_continuity.recall.tool import create_recall_tool
from langchain_continuity.request.auxiliary_model import AuxiliaryModel
from langchain_continuity.request.budget import Budget
from langchain_continuity.request.builtin_tools import is_builtin_tool
from langchain_continuity.request.call import Call
from langchain_continuity.request.clock import Clock, build_validated_clock, get_utc_now
from langchain_continuity.request.custom_injections import set_custom_injection
from langchain_continuity.request.pin_eviction import evict_pinned_results
from langchain_continuity.request.prefix import get_tool_name
from langchain_continuity.search.embeddings import Embedder
from langchain_continuity.state.schema import ContinuityState

type Request = ModelRequest[Any]
type Response = ModelResponse[Any]
type Send = Callable[[], Awaitable[Response]]

# The values of `ContinuityMiddleware.order`. A middleware must not precede one of a lower order.
ORDER_INJECTION = 0
ORDER_TRIMMING = 1
ORDER_SUMMARIZATION = 2
ORDER_BUDGET_CHECK = 3

_PIPELINE_STATE_KEY = f"{CONTINUITY_KEY}_call"


def cache_signature[F: Callable[..., Any]](method: F) -> F:
    """Store `method`'s signature, which LangSmith otherwise computes on every call of a hook."""
    vars(method)["__signature__"] = inspect.signature(method)
    return method


@dataclass(frozen=True)
class StackSettings:
    """What the middlewares of one `context_stack` share. A middleware's own values override it."""

    options: Options
    auxiliary_model: AuxiliaryModel | None
    embedder: Embedder | None


@dataclass(frozen=True)
class FallbackSettings:
    """How `ContextBudgetMiddleware` reduces a request that reaches it over budget."""

    packet_writer: PacketWriter | None = None
    shrinkers: Mapping[str, Shrinker] = frozendict()


class ContinuityMiddleware(AgentMiddleware[ContinuityState, Any, Any]):
    """The base class of the library's middlewares. Subclass it, and pass an instance to `use=`.

    Example:
        ```python
        class OpeningHours(ContinuityMiddleware):
            section = "hours"

            async def prepare(self, call):
                self.show(call, "The shop is open until 18:00.")
        ```

    Args:
        *tools: The tools that this middleware registers with the agent.
        **options: See `Options`.
    """

    section: ClassVar[str] = "notes"
    """The report section of the texts that `show` injects."""
    share: float = 0.1
    """The maximum total size of those texts, as a fraction of the input budget."""

    state_schema = ContinuityState
    # Otherwise each middleware sends the whole transcript to the tracer on every call.
    trace_policy = TracePolicy(process_inputs=omit_payload)
    order: ClassVar[int] = ORDER_INJECTION
    has_recall_tool: ClassVar[bool] = False

    def __init__(self, *tools: BaseTool, **options: Unpack[Options]) -> None:
        unknown_options = options.keys() - Options.__annotations__.keys()
        if unknown_options:
            raise TypeError(f"{type(self).__name__} has no option {min(unknown_options)!r}")
        self._constructor_tools = tools
        self._set_options(options)

    def copy_for_stack(self, settings: StackSettings) -> Self:
        """Return a shallow copy that uses `settings` where this middleware has no own value."""
        middleware = copy(self)
        middleware._set_options({**settings.options, **self.options})
        middleware._apply_stack_settings(settings)
        return middleware

    def _apply_stack_settings(self, settings: StackSettings) -> None:
        """Adopt the fields of `settings` that this class uses.

        `self` is a shallow copy: rebind its attributes, and do not mutate their values.
        """

    def _set_options(self, options: Options) -> None:
        validate_options(options)
        self.options = options
        budget = options.get("budget")
        self._budget = _intern_budget(budget) if isinstance(budget, int) else budget
        clock = options.get("clock")
        self.clock: Clock = get_utc_now if clock is None else build_validated_clock(clock)
        tools = list(self._constructor_tools)
        if self.has_recall_tool:
            tools.append(create_recall_tool(options.get("token_counter")))
        self.tools = tools

    async def prepare(self, call: Call) -> None:
        """Do this middleware's work before the model call.

        It also runs under `invoke`, without an event loop, so await only methods of `call.io`.
        """

    def show(self, call: Call, text: str, *, key: str = "") -> bool:
        """Inject `text` into the request, and return whether it fits in `share`.

        Call it on every model call. An unchanged text is injected once, and again after a
        compaction.

        Args:
            call: The current model call.
            text: Replaces the previous text under `key`. An empty text removes it.
            key: Distinguishes several texts of one middleware.
        """
        max_tokens = int(self.share * call.token_limit)
        return set_custom_injection(call, self.section, key, text, max_tokens)

    async def around(self, call: Call, send: Send) -> Response:
        """Run `prepare`, and return the result of `send`. Extend it to process the response."""
        await self.prepare(call)
        return await send()

    async def prepare_fallback(self, call: Call, settings: FallbackSettings) -> FallbackSettings:
        """Reduce the request if this class can, and return `settings` with its contribution.

        `ContextBudgetMiddleware` calls it on the preceding middlewares when the request is over
        budget, because they may have prepared it for a larger budget.
        """
        return settings

    @cache_signature
    def wrap_model_call(
        self, request: Request, handler: Callable[[Request], Response]
    ) -> Response | ExtendedModelResponse[Any]:
        async def call_handler(inner_request: Request) -> Response:
            return handler(inner_request)

        return run_blocking(self.handle_model_call(request, call_handler, BLOCKING))

    @cache_signature
    async def awrap_model_call(
        self, request: Request, handler: ModelHandler
    ) -> Response | ExtendedModelResponse[Any]:
        return await self.handle_model_call(request, handler, ASYNC)

    async def handle_model_call(
        self, request: Request, handler: ModelHandler, io: IO
    ) -> Response | ExtendedModelResponse[Any]:
        """Implement both `wrap_model_call` and `awrap_model_call`."""
        pipeline_state = cast(PipelineState | None, request.state.get(_PIPELINE_STATE_KEY))
        if pipeline_state is None:
            return await self._run_as_outermost(request, handler, io)
        report_context = pipeline_state.report_context
        report_context.sent_at = None
        self._check_order(pipeline_state.outer_middleware)
        pipeline_state.synchronize_call(request)
        return await self._process_call(
            pipeline_state.call, report_context, pipeline_state.outer_middleware, handler
        )

    async def _run_as_outermost(
        self, request: Request, handler: ModelHandler, io: IO
    ) -> ExtendedModelResponse[Any]:
        """Create the `Call`, process it, publish its report and return its state update."""
        request, task_messages = mark_task_messages(await remove_forbidden_tools(request, io))
        report_context = ReportContext(original_request=request)
        call = await create_call(request, io, self._budget, self.options.get("token_counter"))
        call.message_updates = [*task_messages, *call.message_updates]
        try:
            response = await self._process_call(call, report_context, (), handler)
        except BudgetExceededError as error:
            error.report = await publish_report(call, report_context, error=error)
            raise
        except Exception as error:
            # An error from one of the library's middlewares gets no report, because it may mean
            # that the caller has no access to this thread.
            if report_context.sent_at is not None and not isinstance(error, GraphBubbleUp):
                report_context.record_model_duration(report_context.sent_at)
                await publish_report(call, report_context, error=error)
            raise
        finally:
            # Break the reference cycle from the state to `call`, which would keep the call's
            # lists alive until a garbage collection.
            call.request = call.request.override(state=request.state)
        return await complete_call(call, report_context, response)

    async def _process_call(
        self,
        call: Call,
        report_context: ReportContext,
        outer_middleware: tuple[ContinuityMiddleware, ...],
        handler: ModelHandler,
    ) -> Response:
        if not outer_middleware or outer_middleware[-1].options != self.options:
            self._apply_options(call, report_context)
        if not call.sent_count:
            self._check_tool_names(call)
        if call.prices is None or call.prices.read < 1:
            call.request = bind_cache_breakpoints(call.request, call.provider)
        if self.order > ORDER_INJECTION:
            # The tools and the system prompt are final, and nothing has been reduced to fit yet.
            evict_pinned_results(call)

        async def send() -> Response:
            request_messages = call.merged_messages
            messages = [request_message.message for request_message in request_messages]
            pipeline_state = PipelineState(
                call=call,
                report_context=report_context,
                outer_middleware=(*outer_middleware, self),
                transcript=call.transcript,
                request_messages=request_messages,
                messages=messages,
            )
            state: Any = {**call.request.state, _PIPELINE_STATE_KEY: pipeline_state}
            sent_at = time.perf_counter()
            report_context.sent_at = sent_at
            request = call.request.override(
                messages=messages.copy(), state=state, model_settings=call.model_settings
            )
            response = await handler(request)
            report_context.record_model_duration(sent_at)
            return response

        return await self._run_around(call, outer_middleware, send)

    async def _run_around(
        self, call: Call, outer_middleware: Sequence[ContinuityMiddleware], send: Send
    ) -> Response:
        """Run `around`. A subclass that needs `outer_middleware` overrides this instead."""
        return await self.around(call, send)

    def _apply_options(self, call: Call, report_context: ReportContext) -> None:
        call.budget = self._budget or call.budget
        call.custom_counter = self.options.get("token_counter") or call.custom_counter
        call.prices = self.options.get("prices") or call.prices
        fidelity = self.options.get("fidelity")
        if fidelity is not None:
            call.fidelity = fidelity
        if self.options.get("clock") is not None:
            call.clock = self.clock
        if self.options.get("stream_reports"):
            report_context.stream_reports = True
        if self.options.get("record_requests"):
            report_context.record_requests = True
        callback = self.options.get("on_report")
        if callback and callback not in report_context.callbacks:
            report_context.callbacks.append(callback)

    def _check_order(self, outer_middleware: Sequence[ContinuityMiddleware]) -> None:
        previous = outer_middleware[-1]
        if previous.order <= self.order:
            return
        ordered = sorted((*outer_middleware, self), key=lambda middleware: middleware.order)
        class_names = ", ".join(type(middleware).__name__ for middleware in ordered)
        raise SetupError(
            f"{self.name} cannot come after {previous.name}. Use this order, or context_stack: "
            f"[{class_names}]"
        )

    def _check_tool_names(self, call: Call) -> None:
        """Raise on a name collision, which LangChain silently resolves to the user's tool."""
        reserved_names = {tool.name for tool in self.tools}
        if not reserved_names:
            return
        for tool in call.request.tools:
            tool_name = get_tool_name(tool)
            if tool_name in reserved_names and not is_builtin_tool(tool):
                raise SetupError(f"{self.name} has a tool {tool_name}. Rename yours.")


@lru_cache(maxsize=64)
def _intern_budget(window_tokens: int) -> Budget:
    """Return one `Budget` per size, because `Call` detects a budget change by identity."""
    return Budget(window=window_tokens)
