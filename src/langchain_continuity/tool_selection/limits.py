"""The limits on the number and the size of the tools in a request."""

from collections.abc import Collection, Iterable

from langchain_continuity.messages.parsed_message import parse_message
from langchain_continuity.request.call import Call
from langchain_continuity.request.prefix import Tool, serialize_tool_schema

DEFAULT_MAX_TOOLS = 12
MAX_SEARCH_RESULTS = 5
MAX_REQUEST_TOOLS = 128
"""The lowest limit of a provider on the tools of one request, that of OpenAI's chat API."""

_MAX_SHORT_CATALOGUE_TOOLS = 20
"""A catalogue of up to this many tools is offered in full if it fits the tools' share."""
# Fractions of the tools' share.
_SMALL_CATALOGUE_FRACTION = 0.25
"""A longer catalogue is offered in full if it fits this fraction."""
_DIRECTORY_FRACTION = 0.125
"""Reserved for the list of the withheld tools."""
_MAX_FREE_FRACTION = 0.5
"""The limit as a fraction of what the system prompt and pins leave, unless the share is higher."""


def is_small_catalogue(call: Call, candidates: Collection[Tool], other_tool_count: int) -> bool:
    """Return whether withholding any of `candidates` would save too little to risk a miss.

    Args:
        call: The model call.
        candidates: The tools that selection may withhold.
        other_tool_count: The number of tools that the request has besides.
    """
    if len(candidates) <= MAX_SEARCH_RESULTS:
        return True
    if len(candidates) <= _MAX_SHORT_CATALOGUE_TOOLS:
        return count_schema_tokens(call, candidates) <= _get_share_tokens(call)
    if len(candidates) + other_tool_count > MAX_REQUEST_TOOLS:
        return False
    max_tokens = min(
        _SMALL_CATALOGUE_FRACTION * _get_nominal_tokens(call), _compute_selection_tokens(call)
    )
    return count_schema_tokens(call, candidates) <= max_tokens


def get_max_schema_tokens(call: Call) -> float:
    """Return the limit on the schemas of the selected tools."""
    return (1 - _DIRECTORY_FRACTION) * _compute_selection_tokens(call)


def get_max_directory_tokens(call: Call) -> int:
    """Return the limit on the list of the withheld tools."""
    return int(_DIRECTORY_FRACTION * _get_nominal_tokens(call))


def compute_unused_tokens(call: Call, selected_tools: Iterable[Tool]) -> int:
    """Return the tokens of the tools' share that `selected_tools` leave."""
    return max(int(_compute_selection_tokens(call)) - count_schema_tokens(call, selected_tools), 0)


def count_schema_tokens(call: Call, tools: Iterable[Tool]) -> int:
    """Return the token count of the schemas of `tools`."""
    counter = call.counter
    return sum(counter(serialize_tool_schema(tool)) for tool in tools)


def _get_share_tokens(call: Call) -> float:
    return call.effective_budget.shares.tools * call.token_limit


def _compute_selection_tokens(call: Call) -> float:
    """Return the share, reduced so that optional tools cannot crowd out the conversation."""
    instructions = (m for m in call.rendered.required_messages if m.section != "request")
    instruction_tokens = call.count_tokens(instructions, call.token_limit)
    if call.request.system_message:
        instruction_tokens += parse_message(call.request.system_message).count_tokens(call.counter)
    free_tokens = call.token_limit - instruction_tokens
    max_fraction = max(_MAX_FREE_FRACTION, call.effective_budget.shares.tools)
    return min(_get_share_tokens(call), max_fraction * free_tokens)


def _get_nominal_tokens(call: Call) -> float:
    """Return the share before calibration, which varies by call and would change the tool list."""
    budget = call.effective_budget
    return budget.shares.tools * budget.input_tokens
