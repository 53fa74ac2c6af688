"""The tuned values of the summary."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SummaryParameters:
    """Sizes and fractions. A span is the messages that one summary request reads."""

    min_packet_fraction: float = 0.4
    """The summary's maximum fraction of the target size, in a thread of only tool calls."""
    max_packet_fraction: float = 0.75
    """The same in a thread of only dialogue, which needs no action log and no working set."""
    stored_factor: float = 2.0
    """The maximum size of the stored claims, as a multiple of what a packet can hold."""

    thread_fraction: float = 0.2
    """The unsummarized fraction of the thread at which a task starts, within the next limit."""
    max_backlog_factor: float = 2.0
    """The unsummarized tokens at which a task always starts, as a multiple of those available."""
    max_span_tokens: int = 40_000
    max_spans: int = 12
    """The maximum number of spans in one task."""

    dialogue_tokens: int = 2_500
    """The maximum size of one message of the user or the assistant in a span."""
    tool_call_tokens: int = 380
    """The maximum size of one tool call's arguments and result together."""
    argument_tokens: int = 200
    earlier_claims_fraction: float = 0.08
    """The size of the earlier claims in a request, as a fraction of the span's tokens."""
    min_earlier_claims_tokens: int = 300

    min_output_ratio: float = 0.08
    """The lower bound of the requested size of the new claims, relative to the span's tokens."""
    max_output_ratio: float = 0.2
    min_output_tokens: int = 150
    words_per_token: float = 0.55
    """The words of a claim per token of its line, which includes refs."""
    max_claim_chars: int = 600
    max_claims: int = 200
    """The maximum number of claims that are read from one reply."""


SUMMARY_PARAMETERS = SummaryParameters()
