"""The `Fact` model: a value for one key, with its provenance."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

from langchain_continuity.messages.parsed_message import Origin
from langchain_continuity.text.serialization import dump_compact_json

# Not a `type` alias, which pydantic would emit as a `$ref` in the schema of `note_fact`.
Status = Literal["fact", "pending", "done"]

MAX_KEY_CHARS = 200


class Fact(BaseModel):
    """A known value or a task in a thread.

    Example:
        ```python
        Fact(key="payment", value="confirmed", version=3)
        Fact(key="check the enrolment", status="pending")
        ```
    """

    model_config = ConfigDict(defer_build=True, frozen=True, extra="forbid", allow_inf_nan=False)

    key: str = Field(min_length=1, max_length=MAX_KEY_CHARS)
    value: JsonValue = None
    status: Status = "fact"
    version: int | float | str | None = None
    """Compared only with other versions of the same key."""
    origin: Origin = "application"
    source: str | None = None
    """The ID of the source message, or a label that the application chooses."""
    time: datetime | None = None
    """When the value was true, according to its source. A naive datetime is taken as UTC."""
    expires_at: datetime | None = None
    position: int | None = None
    """Set by the library: the message index that orders facts with no `version` or `time`."""
    recorded_at: datetime | None = None
    """Set by the library: when the fact was first recorded."""

    @field_validator("time", "expires_at")
    @classmethod
    def _apply_default_timezone(cls, time: datetime | None) -> datetime | None:
        if time and time.tzinfo is None:
            return time.replace(tzinfo=UTC)
        return time

    @property
    def text(self) -> str:
        """`value` if it is a string, else its compact JSON."""
        return self.value if isinstance(self.value, str) else dump_compact_json(self.value)
