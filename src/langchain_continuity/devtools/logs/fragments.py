"""Merges log records into runs.

Many logs store the complete request of each call, so consecutive records repeat the same history.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from langchain_core.messages import AnyMessage

from langchain_continuity.devtools.logs.run import Run


class RunFragment(NamedTuple):
    """The part of a conversation that one log record contains."""

    run: Run
    thread_id: str = ""
    trace_id: str = ""
    """Groups fragments that have no `thread_id`."""
    start_time: str = ""
    """A timestamp whose lexicographic order is chronological."""
    response_id: str = ""
    previous_response_id: str = ""
    failed: bool = False
    """Whether the call failed, so that every assistant message in `run` is from its request."""
    span_id: str = ""
    """Identifies the record within its trace, since exports may overlap."""
    is_final_state: bool = False
    """Whether it is the output of a whole trace, which is used only if no model call is logged."""


class _ResponsePosition(NamedTuple):
    """The position of an assistant message in a merged run."""

    run: Run
    message_index: int
    message: AnyMessage

    @property
    def is_valid(self) -> bool:
        """Whether the message is still in the run. A regenerated response truncates the run."""
        messages = self.run.messages
        return self.message_index < len(messages) and messages[self.message_index] is self.message


def merge_fragments(fragments: Sequence[RunFragment]) -> list[Run]:
    """Return the runs that `fragments` form, in order of `start_time`.

    A fragment continues the run that contains one of its assistant messages, and appends the
    messages that follow it. Within a thread, that message alone identifies the run, so a history
    that the agent trimmed or summarized is restored in full. Without a thread or trace ID, all
    the preceding messages must match too.
    """
    merger = _FragmentMerger()
    for fragment in sorted(_drop_duplicates(fragments), key=lambda fragment: fragment.start_time):
        merger.add_fragment(fragment)
    return merger.runs


def _drop_duplicates(fragments: Sequence[RunFragment]) -> Iterator[RunFragment]:
    """Yield each span once, and one final state for each trace that has no model call."""
    traced_ids = {fragment.trace_id for fragment in fragments if not fragment.is_final_state}
    seen_spans = set()
    for fragment in fragments:
        span_key = (fragment.trace_id, fragment.span_id)
        if fragment.span_id and span_key in seen_spans:
            continue
        seen_spans.add(span_key)
        if not fragment.is_final_state:
            yield fragment
        elif fragment.trace_id not in traced_ids:
            traced_ids.add(fragment.trace_id)
            yield fragment


def _get_message_key(message: AnyMessage) -> Hashable:
    """Return the parts of `message` that are identical in every request that repeats it."""
    tool_calls = tuple(
        (call["id"], call["name"], json.dumps(call["args"], sort_keys=True, default=str))
        for call in getattr(message, "tool_calls", ())
    )
    return message.type, message.text.strip(), tool_calls


def _add_skipped_items(run: Run, continuation: Run, *, repeats_history: bool) -> None:
    """Add the skipped items of `continuation` to those of `run`, counting a repeated item once."""
    counts = run.skipped_items
    assert isinstance(counts, Counter)
    if repeats_history:
        counts |= Counter(continuation.skipped_items)
    else:
        counts.update(continuation.skipped_items)


class _FragmentMerger:
    def __init__(self) -> None:
        self.runs: list[Run] = []
        self._by_message_key: dict[Hashable, _ResponsePosition] = {}
        self._by_response_id: dict[str, _ResponsePosition] = {}
        self._by_prefix_hash: dict[int, list[_ResponsePosition]] = defaultdict(list)
        """The last response of each fragment, by the hash of the messages up to it."""

    def add_fragment(self, fragment: RunFragment) -> None:
        messages = fragment.run.messages
        response_indexes = [index for index, message in enumerate(messages) if message.type == "ai"]
        if not response_indexes:
            return
        group_id = fragment.thread_id or fragment.trace_id
        keys = [_get_message_key(message) for message in messages]
        # `prefix_hashes[n]` is the hash of the first `n` messages.
        prefix_hashes = list(
            accumulate(keys, lambda *pair: hash(pair), initial=hash(fragment.thread_id))
        )

        # Find the response that this fragment continues. The first `overlap` messages precede it.
        anchor = self._by_response_id.get(fragment.previous_response_id)
        overlap = 0
        if anchor is None:
            repeated_indexes = response_indexes if fragment.failed else response_indexes[:-1]
            for index in reversed(repeated_indexes):
                anchor = self._by_message_key.get((group_id, keys[index]))
                if anchor is None:
                    anchor = self._pop_run_end(prefix_hashes[index + 1])
                if anchor and anchor.is_valid:
                    overlap = index + 1
                    break

        if anchor and anchor.is_valid:
            run = anchor.run
            # Any later messages belong to a response that was regenerated.
            del run.messages[anchor.message_index + 1 :]
        else:
            run = fragment.run._replace(messages=[], skipped_items=Counter())
            self.runs.append(run)
        _add_skipped_items(run, fragment.run, repeats_history=overlap > 0)
        offset = len(run.messages) - overlap
        run.messages.extend(messages[overlap:])

        last_index = response_indexes[-1]
        last_response = _ResponsePosition(
            run, last_index + offset, run.messages[last_index + offset]
        )
        self._by_prefix_hash[prefix_hashes[last_index + 1]].append(last_response)
        if fragment.response_id:
            self._by_response_id[fragment.response_id] = last_response
        if not group_id:
            return
        for index in response_indexes:
            if index >= overlap:
                position = _ResponsePosition(run, index + offset, messages[index])
                self._by_message_key[group_id, keys[index]] = position

    def _pop_run_end(self, prefix_hash: int) -> _ResponsePosition | None:
        """Remove and return a response with `prefix_hash` that is still the last of its run."""
        while self._by_prefix_hash.get(prefix_hash):
            position = self._by_prefix_hash[prefix_hash].pop()
            later_messages = position.run.messages[position.message_index + 1 :]
            if all(message.type != "ai" for message in later_messages):
                return position
        return None
