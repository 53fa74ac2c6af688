"""The properties of a `Call` that describe the request to send."""

from typing import Any

from langchain.agents.middleware import ModelRequest

from langchain_continuity import providers
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.providers.token_profile import ModelTokenProfile
from langchain_continuity.request.builtin_tools import is_builtin_tool
from langchain_continuity.request.calibration import get_calibration
from langchain_continuity.request.call_model import ModelMixin
from langchain_continuity.request.message_merge import merge_adjacent_messages
from langchain_continuity.request.prefix import RequestPrefix, measure_prefix
from langchain_continuity.request.reasoning import strip_stale_reasoning
from langchain_continuity.request.render_inputs import load_render_inputs
from langchain_continuity.request.renderer import RenderedRequest, render_request
from langchain_continuity.request.request_message import RequestMessage
from langchain_continuity.state.record_store import (
    RecordStore,
)


class RenderingMixin(ModelMixin):
    """Renders the request from the transcript and the records. `Call` defines the fields."""

    transcript: Transcript
    ledger: RecordStore
    _original_request: ModelRequest[Any]

    @property
    def prefix(self) -> RequestPrefix:
        """The sizes and digests of the tool schemas and the system prompt."""
        request = self.request
        inputs = (
            request.tools,
            request.system_message,
            request.response_format,
            request.model,
            self.custom_counter,
        )
        return self._memoize("prefix", inputs, lambda: measure_prefix(request, self.counter))

    @property
    def rendered(self) -> RenderedRequest:
        """The renderer's output for the current transcript and records."""
        ledger = self.ledger
        inputs = (
            self.transcript,
            ledger,
            ledger.revision,
            self.request.model,
            self.custom_counter,
            self._is_clearing_results,
        )
        return self._memoize("rendered", inputs, self._render)

    def _render(self) -> RenderedRequest:
        calibration = get_calibration(self.ledger, self.model_name)
        token_profile = ModelTokenProfile(
            self.counter,
            providers.get_media_rates(self.model_name),
            has_inline_system_support=self.provider.has_inline_system_support(self.request.model),
            counts_prior_reasoning=calibration.counts_prior_reasoning,
            provider=self.provider,
            is_clearing_results=self._is_clearing_results,
        )
        return render_request(load_render_inputs(self.transcript, self.ledger, token_profile))

    @property
    def request_messages(self) -> list[RequestMessage]:
        """The rendered messages, without the reasoning that the provider would reject."""
        rendered = self.rendered
        if not rendered.has_reasoning:
            return rendered.messages
        return self._memoize("request_messages", (rendered, self.prefix), self._strip_reasoning)

    def _strip_reasoning(self) -> list[RequestMessage]:
        tools = [tool for tool in self._original_request.tools if not is_builtin_tool(tool)]
        unmanaged = measure_prefix(self._original_request.override(tools=tools), self.counter)
        digest = self.prefix.digest
        return strip_stale_reasoning(
            self.rendered.messages, digest, is_prefix_unmodified=digest == unmanaged.digest
        )

    @property
    def merged_messages(self) -> list[RequestMessage]:
        """`request_messages` as they are sent, with each injection merged into a neighbor."""
        messages = self.request_messages
        can_extend_results = not self._is_clearing_results
        return self._memoize(
            "merged",
            (messages,),
            lambda: merge_adjacent_messages(messages, can_extend_results=can_extend_results),
        )

    @property
    def model_settings(self) -> dict[str, Any]:
        """The request's `model_settings`, with those that its compactions and pins require."""
        rendered = self.rendered
        messages = self.transcript.parsed_messages
        tool_names = {messages[index].tool_name for index in rendered.pinned_indexes} - {""}
        overrides = self.provider.get_setting_overrides(
            self._merged_settings, self.transcript.messages, rendered.tail_index, tool_names
        )
        return self.request.model_settings | overrides if overrides else self.request.model_settings
