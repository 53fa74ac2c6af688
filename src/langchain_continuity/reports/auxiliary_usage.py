"""The auxiliary model's calls, tokens and time."""

from typing import Self

from pydantic import BaseModel, ConfigDict


class AuxiliaryUsage(BaseModel):
    """The auxiliary model's calls that have ended since the thread's previous report."""

    model_config = ConfigDict(frozen=True)

    calls: int = 0
    input_tokens: int = 0
    """As the provider reported them, or else as the library counted them."""
    output_tokens: int = 0
    model_ms: float = 0.0
    """The total duration of those calls, which run in the background."""
    wait_ms: float = 0.0
    """The time for which the reported call waited for the auxiliary model."""

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in self})
