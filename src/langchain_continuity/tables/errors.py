"""The errors of parsing and querying. Their messages are shown to the model."""


class MalformedError(ValueError):
    """The text resembles structured data but is invalid or truncated. The message says where."""


class LimitError(ValueError):
    """The text exceeds a parser limit. The message names the limit."""


class TooDeepError(LimitError):
    """The data exceeds the maximum nesting depth."""

    def __init__(self) -> None:
        super().__init__("nested too deep")


class QueryError(ValueError):
    """The query cannot be answered. The message says how to correct it."""
