"""Counts tokens with tiktoken, or overestimates them if its encoding cannot be loaded."""

import logging
import math
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Lock, Thread

from langchain_continuity.cache import Cache, get_text_key

logger = logging.getLogger("langchain_continuity")

DEFAULT_ENCODING = "o200k_base"
_CHUNK_CHARS = 16_000
_MAX_CACHED_COUNTS = 100_000
_LOAD_TIMEOUT_SECONDS = 4
# The tokenizer never merges a letter with the next space, so a split there changes no count.
_LAST_WORD_END = re.compile(r".*[^\W\d_](?= )", re.DOTALL)
_ESTIMATED_TOKEN = re.compile(
    r"(?<![^\s\"(_])[A-Z]?[a-z]{2,4}|(?<=[a-z]{4})[a-z]{1,3}|[0-9]{1,3}|[\x00-\x1f!-\x7f]"
    r"| (?![A-Za-z ])| {2,8}"
)


class TokenCounter:
    """Counts tokens and caches the counts.

    A long text is counted in chunks, so that counting can stop early.

    Args:
        count_tokens: Returns the number of tokens in a text.
        is_exact: False if `count_tokens` only estimates.
    """

    def __init__(self, count_tokens: Callable[[str], int], *, is_exact: bool = True) -> None:
        self.is_exact = is_exact
        self._count_tokens = count_tokens
        self._counts_by_text: Cache[int] = Cache(max_entries=_MAX_CACHED_COUNTS)
        self.counts_by_digest: Cache[int] = Cache(max_entries=_MAX_CACHED_COUNTS)
        """The token counts of whole messages, by message digest."""

    def __call__(self, text: str, max_tokens: float = math.inf) -> int:
        """Return the number of tokens in `text`. Past `max_tokens`, the rest is extrapolated."""
        if len(text) <= _CHUNK_CHARS:
            return self._count_chunk(text)
        token_count = 0
        counted_chars = 0
        for chunk, ends_at_word_boundary in _split_into_chunks(text):
            token_count += self._count_chunk(chunk)
            if not ends_at_word_boundary:
                token_count += 1
            counted_chars += len(chunk)
            if token_count > max_tokens:
                break
        return token_count * len(text) // counted_chars

    def _count_chunk(self, chunk: str) -> int:
        key = get_text_key(chunk)
        token_count = self._counts_by_text.get(key)
        if token_count is None:
            token_count = self._counts_by_text.put(key, self._count_tokens(chunk), 0)
        return token_count


def _split_into_chunks(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each chunk of `text` and whether it ends at a word boundary."""
    start = 0
    while len(text) - start > _CHUNK_CHARS:
        word_end = _LAST_WORD_END.match(text, start + _CHUNK_CHARS // 2, start + _CHUNK_CHARS)
        end = word_end.end() if word_end else start + _CHUNK_CHARS
        yield text[start:end], word_end is not None
        start = end
    yield text[start:], True


def estimate_tokens(text: str) -> int:
    """Estimate the tokens in `text`: one for every few letters, and one for any other character."""
    continuation_bytes = len(text.encode(errors="replace")) - len(text)
    return len(_ESTIMATED_TOKEN.findall(text)) + math.ceil(continuation_bytes * 0.75)


_ESTIMATING_COUNTER = TokenCounter(estimate_tokens, is_exact=False)


class _EncodingLoader:
    """Loads an encoding in a background thread, because tiktoken's download has no timeout.

    `counter` estimates until the encoding is loaded.
    """

    def __init__(self, encoding_name: str) -> None:
        self.counter = _ESTIMATING_COUNTER
        self.is_wait_over = False
        self._encoding_name = encoding_name
        self._wait_lock = Lock()
        self._warning_lock = Lock()

    def wait_for_counter(self) -> TokenCounter:
        """Return `counter`. The first call starts the load and waits `_LOAD_TIMEOUT_SECONDS`."""
        with self._wait_lock:
            if not self.is_wait_over:
                thread = Thread(target=self._load_encoding, daemon=True)
                thread.start()
                thread.join(_LOAD_TIMEOUT_SECONDS)
                self.is_wait_over = True
                if not self.counter.is_exact:
                    self._warn_once(f"still loading after {_LOAD_TIMEOUT_SECONDS} seconds")
        return self.counter

    def _load_encoding(self) -> None:
        import tiktoken

        try:
            encode = tiktoken.get_encoding(self._encoding_name).encode_ordinary
        except Exception as error:
            self._warn_once(type(error).__name__)
        else:
            self.counter = TokenCounter(lambda text: len(encode(text)))

    def _warn_once(self, cause: str) -> None:
        # The lock is never released, so a timeout that is followed by an error warns only once.
        if self._warning_lock.acquire(blocking=False):
            logger.warning(
                "Token counts are estimates: tiktoken has not loaded %s (%s). "
                "Set TIKTOKEN_CACHE_DIR to a directory that contains this encoding.",
                self._encoding_name,
                cause,
            )


_LOADERS_BY_ENCODING: dict[str, _EncodingLoader] = {}


@dataclass(frozen=True)
class _CounterKey:
    """A cache key for any callable. It references the callable, so that its `id` is not reused."""

    identity: Hashable
    count_tokens: Callable[[str], int] = field(compare=False)


@lru_cache(maxsize=16)
def _get_custom_counter(key: _CounterKey) -> TokenCounter:
    return TokenCounter(key.count_tokens)


def is_encoding_loaded() -> bool:
    """Return whether `get_token_counter` has completed its slow first call."""
    return any(loader.is_wait_over for loader in list(_LOADERS_BY_ENCODING.values()))


def get_token_counter(
    encoding_name: str = DEFAULT_ENCODING, custom_counter: Callable[[str], int] | None = None
) -> TokenCounter:
    """Return the shared counter for `custom_counter` if given, or else for `encoding_name`."""
    if custom_counter is not None:
        try:
            hash(custom_counter)
        except TypeError:  # For example, an instance of a dataclass.
            return _get_custom_counter(_CounterKey(id(custom_counter), custom_counter))
        return _get_custom_counter(_CounterKey(custom_counter, custom_counter))
    if encoding_name not in _LOADERS_BY_ENCODING:
        # `setdefault` is atomic, so concurrent first calls share one loader.
        _LOADERS_BY_ENCODING.setdefault(encoding_name, _EncodingLoader(encoding_name))
    return _LOADERS_BY_ENCODING[encoding_name].wait_for_counter()
