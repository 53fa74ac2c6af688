"""The providers' prompt caches, modelled on their documentation. Entries never expire."""

from dataclasses import dataclass, field
from itertools import accumulate


@dataclass
class PromptCache:
    """A subclass defines `select_indexes`: the parts at which to look up and to write a prefix."""

    min_tokens: int = 1_024
    read_price: float = 0.1
    write_price: float = 1.25
    prefix_hashes: set = field(default_factory=set)

    def process_request(self, texts, token_counts, breakpoint_indexes):
        """Update the cache for a request's parts, and return the tokens read and written."""
        hashes = list(accumulate(texts, lambda prefix, text: hash((prefix, text)), initial=0))[1:]
        prefix_tokens = list(accumulate(token_counts))
        lookup_indexes, write_indexes = self.select_indexes(len(texts), breakpoint_indexes)

        hit_indexes = [index for index in lookup_indexes if hashes[index] in self.prefix_hashes]
        hit_tokens = max((prefix_tokens[index] for index in hit_indexes), default=0)
        read_tokens = self.round_read_tokens(hit_tokens)

        write_indexes = [
            index for index in write_indexes if prefix_tokens[index] >= self.min_tokens
        ]
        self.prefix_hashes.update(hashes[index] for index in write_indexes)
        cached_tokens = max((prefix_tokens[index] for index in write_indexes), default=0)
        return read_tokens, max(cached_tokens - read_tokens, 0)

    def round_read_tokens(self, tokens):
        return tokens

    def compute_cost(self, usage):
        """Return the input cost of `usage`, in units of one uncached token."""
        uncached = usage.input - usage.cache_read - usage.cache_write
        return uncached + self.read_price * usage.cache_read + self.write_price * usage.cache_write


class ClaudeCache(PromptCache):
    """Writes only at a breakpoint, and looks back 20 blocks from each."""

    def select_indexes(self, part_count, breakpoint_indexes):
        lookup_indexes = [*range(max(index - 19, 0), index + 1) for index in breakpoint_indexes]
        return lookup_indexes, breakpoint_indexes


class BreakpointCache(PromptCache):
    """GPT-5.6 and later write at the last message and at the last three breakpoints."""

    def select_indexes(self, part_count, breakpoint_indexes):
        lookup_indexes = [*breakpoint_indexes, *range(part_count)[-80:]]
        write_indexes = [*breakpoint_indexes[-3:], part_count - 1]
        return lookup_indexes, write_indexes


class AutomaticCache(PromptCache):
    """Earlier GPT models and Gemini read any previously sent prefix, in multiples of 128 tokens."""

    def select_indexes(self, part_count, breakpoint_indexes):
        return range(part_count), range(part_count)

    def round_read_tokens(self, tokens):
        return tokens // 128 * 128


def create_prompt_cache(model_name):
    if "haiku-4-5" in model_name:
        return ClaudeCache(min_tokens=4_096)
    if "claude" in model_name:
        return ClaudeCache(min_tokens=512, read_price=0.05 if "opus-5-5" in model_name else 0.1)
    if model_name.startswith(("gpt-5.6", "gpt-6")):
        return BreakpointCache()
    return AutomaticCache(min_tokens=4_096 if "gemini" in model_name else 1_024, write_price=1)
