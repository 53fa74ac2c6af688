"""The exceptions that the library raises."""

from langchain_core.exceptions import ContextOverflowError

from langchain_continuity.reports.report import ContextReport

_BUDGET_ADVICE = (
    "Raise the budget or shorten them. To have an oversized user message shrunk instead, use "
    "ContextBudgetMiddleware(shrink_requests=True)."
)


class BudgetExceededError(ContextOverflowError):
    """The required content of a request exceeds the token budget.

    Args:
        parts: The token count of each part of the required content, by name.
        limit: The token limit that their sum exceeds.
        advice: The end of the message, which names the option that sets `limit`.
    """

    report: ContextReport | None = None
    """The report of the rejected model call, if a middleware raised the error."""

    def __init__(self, parts: dict[str, int], limit: int, advice: str = _BUDGET_ADVICE) -> None:
        self.parts = parts
        self.limit = limit
        self.advice = advice
        breakdown = ", ".join(f"{name} {tokens:,}" for name, tokens in parts.items())
        super().__init__(
            f"The essentials need {sum(parts.values()):,} tokens ({breakdown}), but the budget "
            f"allows {limit:,}. {advice}"
        )

    def __reduce__(self) -> tuple[object, ...]:
        # By default, unpickling would pass the formatted message to `__init__`.
        return type(self), (self.parts, self.limit, self.advice), self.__dict__


class SetupError(ValueError):
    """The agent's configuration is invalid."""


class ScopeError(ValueError):
    """The runtime context identifies no user or tenant, or not the one that owns the data."""


class TrustError(ValueError):
    """Data that only the application may write arrived unsigned or with an invalid signature."""


class FormatError(ValueError):
    """Stored data has a format version that only a newer release can read."""


def check_format(description: str, stored_version: int, max_version: int) -> None:
    """Raise `FormatError` if `stored_version` exceeds `max_version`.

    Args:
        description: A noun that names the stored data in the error message.
        stored_version: The format version of the stored data.
        max_version: The latest format version that this release reads.
    """
    if stored_version > max_version:
        raise FormatError(
            f"This {description} has format version {stored_version}, and this release reads "
            f"versions up to {max_version}. Upgrade langchain-continuity."
        )
