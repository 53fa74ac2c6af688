"""The explanations that a report gives. Each value is the text that the report shows."""

from enum import StrEnum


class ChangeReason(StrEnum):
    """Why the renderer changed a message."""

    EMPTY_CONTENT = "empty content"
    RESERVED_TAG_ESCAPED = "imitated marker escaped"
    SURROGATES_REPLACED = "lone surrogates replaced"
    SYSTEM_SENT_AS_USER = "system message sent as the user's"
    REASONING_STRIPPED = "thinking no longer valid"
    REASONING_PREPENDED = "given the thinking that opened its turn"
    MEDIA_OMITTED = "image or file beyond the provider's limits"
    BROKEN_CALL_REMOVED = "server tool call without its counterpart removed"
    COMPACTION_REMOVED = "provider's summary no longer valid"


class ExclusionReason(StrEnum):
    """Why content is omitted from a request."""

    COMPACTED = "folded into the packet"
    OVER_BUDGET = "no room in the budget"


class PrefixBreak(StrEnum):
    """What changed since the previous request, and so invalidated the prompt cache."""

    MODEL = "another model"
    TOOLS = "the tools"
    SYSTEM_PROMPT = "the system prompt"
    COMPACTION = "compaction"
    EARLIER_MESSAGES = "a change in earlier messages"
