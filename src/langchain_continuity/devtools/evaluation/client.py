"""Makes the model calls of an evaluation, with a reply cache and a token cap."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from langchain_core.exceptions import ModelError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage, SystemMessage
from pydantic import BaseModel, ValidationError

from langchain_continuity.devtools.console import format_count
from langchain_continuity.devtools.input_cost import count_tool_tokens
from langchain_continuity.recall.tool import recall
from langchain_continuity.text.markup import RECALL
from langchain_continuity.text.serialization import replace_surrogates
from langchain_continuity.text.tokens import TokenCounter

_MAX_ATTEMPTS = 2


class TokenCapError(ModelError, ValueError):
    """An evaluation needs more tokens than `max_tokens` allows.

    It is a `ModelError` so that `SummarizationMiddleware` does not retry the call.
    """


class InvalidReplyError(ValueError):
    """A reply is not in the format that its prompt specifies."""


class ModelReply(BaseModel):
    """The provider-independent part of a response. The cache stores it as JSON."""

    text: str = ""
    recall_calls: list[dict[str, Any]] = []
    """The arguments of each call of `recall`."""


class Prompt(NamedTuple):
    """The input of one model call."""

    instructions: str
    """The system message. It is omitted if empty."""
    text: str
    placeholder: ModelReply
    """A reply of typical size, which a dry run uses if the cache has none."""
    offers_recall: bool = False


@dataclass
class Usage:
    """The model calls that were made, or that a dry run would have made."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_replies: int = 0
    """The replies of an earlier evaluation that were reused. No other field includes them."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __str__(self) -> str:
        text = (
            f"{self.input_tokens:,} input and {self.output_tokens:,} output tokens in "
            f"{format_count(self.calls, 'model call')}"
        )
        return (
            f"{text}, plus {self.cached_replies:,} from the cache" if self.cached_replies else text
        )


class ReplyCache:
    """A directory with one file for each reply. If `directory` is `None`, nothing is stored."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    def create_directory(self) -> None:
        """Create the directory. Replies quote the log, so other users and Git are excluded."""
        if self._directory and not self._directory.is_dir():
            self._directory.mkdir(mode=0o700, parents=True)
            (self._directory / ".gitignore").write_text("*\n", encoding="utf-8")

    def read_reply(self, key: str) -> ModelReply | None:
        """Return the reply for `key`, or `None` if its file is missing or was partly written."""
        if self._directory:
            with suppress(FileNotFoundError, ValidationError):
                return ModelReply.model_validate_json(
                    (self._directory / f"{key}.json").read_bytes()
                )
        return None

    def write_reply(self, key: str, reply: ModelReply) -> None:
        if self._directory:
            (self._directory / f"{key}.json").write_text(reply.model_dump_json(), encoding="utf-8")


class ModelClient:
    """Returns one reply for each distinct prompt. It is thread-safe.

    Args:
        model: The model to call, or `None` for a dry run, which only counts the tokens.
        model_name: Part of each cache key.
        counter: Counts the tokens that the provider does not report.
        cache: The replies of earlier evaluations.
        max_tokens: No call starts whose expected tokens would take `usage` above it.
        on_call: Called after each model call.
    """

    def __init__(
        self,
        model: BaseChatModel | None,
        model_name: str,
        counter: TokenCounter,
        cache: ReplyCache,
        max_tokens: int = 0,
        on_call: Callable[[], object] = lambda: None,
    ) -> None:
        self.usage = Usage()
        self._model = model
        self._model_name = model_name
        self._counter = counter
        self._cache = cache
        self._max_tokens = max_tokens
        self._on_call = on_call
        self._replies: dict[str, ModelReply] = {}
        self._locks_by_key: dict[str, Lock] = {}
        self._usage_lock = Lock()

    def reject_further_calls(self) -> None:
        """Make each later model call raise `TokenCapError`, which ends the worker threads."""
        self._max_tokens = 0

    def request_reply[T](self, prompt: Prompt, parse_reply: Callable[[ModelReply], T]) -> T:
        """Return the result of `parse_reply` for the reply to `prompt`.

        Raises:
            InvalidReplyError: `parse_reply` raised it for each attempt. No such reply is cached.
            TokenCapError: The call would exceed `max_tokens`.
        """
        key_fields = [self._model_name, prompt.instructions, prompt.text, prompt.offers_recall]
        key = sha256(json.dumps(key_fields).encode()).hexdigest()
        with self._locks_by_key.setdefault(key, Lock()):
            if key not in self._replies:
                self._replies[key] = self._fetch_reply(key, prompt, parse_reply)
        return parse_reply(self._replies[key])

    def _fetch_reply(
        self, key: str, prompt: Prompt, parse_reply: Callable[[ModelReply], object]
    ) -> ModelReply:
        if reply := self._cache.read_reply(key):
            with self._usage_lock:
                self.usage.cached_replies += 1
            return reply
        remaining_attempts = _MAX_ATTEMPTS
        while True:
            reply = self._call_model(prompt)
            remaining_attempts -= 1
            try:
                parse_reply(reply)
                break
            except InvalidReplyError:
                if not remaining_attempts:
                    raise
        if self._model:
            self._cache.write_reply(key, reply)
        return reply

    def _call_model(self, prompt: Prompt) -> ModelReply:
        tools = [recall] if prompt.offers_recall else []
        input_tokens = count_tool_tokens(tools, self._counter)
        input_tokens += self._counter(prompt.instructions) + self._counter(prompt.text)
        expected_output_tokens = self._count_reply_tokens(prompt.placeholder)
        # The expected tokens are reserved first, so that concurrent calls observe the cap.
        with self._usage_lock:
            total_tokens = self.usage.total_tokens + input_tokens + expected_output_tokens
            if self._model and total_tokens > self._max_tokens:
                raise TokenCapError(
                    f"Stopped at the cap of {self._max_tokens:,} tokens, after {self.usage}. "
                    "Run it again to resume from the cached replies."
                )
            self.usage.calls += 1
            self.usage.input_tokens += input_tokens
            self.usage.output_tokens += expected_output_tokens
        if self._model is None:
            return prompt.placeholder

        system_messages = [SystemMessage(prompt.instructions)] if prompt.instructions else []
        bound_model = self._model.bind_tools(tools) if tools else self._model
        response = bound_model.invoke([*system_messages, HumanMessage(prompt.text)])
        reply = ModelReply(
            text=replace_surrogates(str(response.text)).strip(),
            recall_calls=[
                call["args"] for call in response.tool_calls if tools and call["name"] == RECALL
            ],
        )
        reported = response.usage_metadata
        output_tokens = reported["output_tokens"] if reported else self._count_reply_tokens(reply)
        with self._usage_lock:
            self.usage.input_tokens += reported["input_tokens"] - input_tokens if reported else 0
            self.usage.output_tokens += output_tokens - expected_output_tokens
            self._on_call()
        return reply

    def _count_reply_tokens(self, reply: ModelReply) -> int:
        return sum(map(self._counter, [reply.text, *map(json.dumps, reply.recall_calls)]))


def create_placeholder_text(token_count: int) -> str:
    """Return a text of about `token_count` tokens."""
    return " ".join(["text"] * token_count)
