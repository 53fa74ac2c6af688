"""The history before a cutoff as weighted passages: dialogue, actions and file copies."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from langchain_continuity.compaction.action_log import Action, build_action
from langchain_continuity.compaction.dialogue import (
    USER_ROLES,
    RevisionIndex,
    find_question,
    is_short_reply,
    list_lasting_indexes,
    split_message,
)
from langchain_continuity.compaction.file_copies import (
    FileCopy,
    build_file_copies,
    get_content_argument,
    get_edits,
    get_read_text,
    is_accepted,
)
from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.paths import PathAbbreviator
from langchain_continuity.compaction.records import Summary
from langchain_continuity.compaction.selector import Selector, compute_term_weights
from langchain_continuity.compaction.strategy import CompactionInput
from langchain_continuity.compaction.text_units import nest_under_headings, split_fragments
from langchain_continuity.compaction.units import Passage, UnitKey, extract_unit_terms
from langchain_continuity.messages.parsed_message import ParsedMessage
from langchain_continuity.messages.speakers import get_speaker_name
from langchain_continuity.text.serialization import dump_compact_json
from langchain_continuity.tool_results.invocations import (
    ToolInvocation,
    get_operation,
    get_tool_rules,
    list_invocations,
)


class FilePassage(NamedTuple):
    copy: FileCopy
    passage: Passage


class HistoryUnits:
    """The candidates for one selection.

    Args:
        history: The messages to choose from.
        is_in_place: Whether each result stays in its own message, after its call. Calls then
            cost nothing, and a file's reads and edits are not merged into one copy.
    """

    def __init__(self, history: CompactionInput, *, is_in_place: bool = False) -> None:
        self.history = history
        self.transcript = history.transcript
        self.rules = get_tool_rules(history.records)
        self._summarized_count = history.records.get_message_count(Summary)
        # A line of a few words is the least that a message can take in the packet.
        window_size = max(
            PARAMETERS.window_messages, history.target_tokens // (2 * PARAMETERS.line_tokens)
        )
        window_start = max(history.cutoff_index - window_size, 0)

        self.dialogue = self._build_dialogue(window_start)
        self._last_mention_indexes = {
            term: index
            for index, passage in self.dialogue.items()
            for unit in passage.units
            for term in unit.terms
        }
        self.all_invocations = list_invocations(
            self.transcript, self.rules, self._list_call_indexes(window_start)
        )
        """The calls before and after the cutoff."""
        self._last_use_indexes = {
            call.resource_id: call.message_index for call in self.all_invocations
        }
        self.invocations = [
            call for call in self.all_invocations if call.message_index < history.cutoff_index
        ]
        self.paths = PathAbbreviator(self.invocations)
        # A copy needs every edit since its read, so it is built from the window alone.
        window_invocations = [
            call for call in self.invocations if call.message_index >= window_start
        ]
        copies = {} if is_in_place else build_file_copies(window_invocations, self.rules.reads)
        self.files = list(map(self._build_file, copies.values()))
        superseded_indexes = _find_superseded_indexes(self.all_invocations, self.rules.changes)
        self.actions = self._build_actions(copies, superseded_indexes)
        if is_in_place:
            for action in self.actions:
                action.exclude_call()

    @cached_property
    def passages(self) -> list[Passage]:
        """All passages, in the order of their messages."""
        passages = [*self.dialogue.values(), *(file.passage for file in self.files)]
        passages += [*action.passages for action in self.actions]
        return sorted(passages, key=lambda passage: passage.message_index)

    @cached_property
    def user_passages(self) -> list[Passage]:
        messages = self.transcript.parsed_messages
        return [
            passage
            for index, passage in self.dialogue.items()
            if messages[index].role in USER_ROLES
        ]

    def create_selector(self) -> Selector:
        """Return a selector for which the terms of the visible text are already covered."""
        call_terms = {*action.call.units[0].terms for action in self.actions}
        term_weights = compute_term_weights(
            self.passages, call_terms | self._last_mention_indexes.keys()
        )
        user_passages = set(self.user_passages)
        other_passages = [
            passage for passage in self.dialogue.values() if passage not in user_passages
        ]
        user_index = RevisionIndex(self.user_passages, term_weights, is_user=True)
        other_index = RevisionIndex(other_passages, term_weights, is_user=False)

        def find_revisions(key: UnitKey) -> Iterable[UnitKey]:
            return (user_index if key[0] in user_passages else other_index).find_revisions(key)

        selector = Selector(dict(term_weights), self.history.count_tokens, find_revisions)
        # What the current request names is needed, not redundant.
        request_terms = extract_unit_terms(self.transcript.last_user_text)
        selector.cover_terms(
            set(extract_unit_terms(self.history.visible_text)).difference(request_terms)
        )
        return selector

    def collect_selected_terms(self) -> set[str]:
        """Return the terms of the selected units, and of the selected files' paths."""
        paths = (file.copy.path for file in self.files if file.passage.selected_indexes)
        return {
            *passage.units[index].terms
            for passage in self.passages
            for index in passage.selected_indexes
        }.union(*map(extract_unit_terms, paths))

    def compute_recency(self, message_index: int) -> float:
        """Return 1 for the latest message, and less for an older one."""
        age = len(self.transcript) - message_index
        return PARAMETERS.recency_messages / (PARAMETERS.recency_messages + age)

    def is_named_by_request(self, resource_id: str) -> bool:
        """Return whether the last user message or the system prompt names a file or record."""
        name = resource_id.rstrip("/").rpartition("/")[2]
        is_in_message = bool(name) and name in self.transcript.last_user_text
        return is_in_message or resource_id in self.history.system_prompt

    def _compute_resource_recency(self, resource_id: str) -> float:
        """Return the recency of the last message that names a file or record."""
        if self.is_named_by_request(resource_id):
            return 1
        mention_index = self._last_mention_indexes.get(resource_id.lower(), -1)
        return self.compute_recency(max(self._last_use_indexes[resource_id], mention_index))

    def _set_weight(self, passage: Passage, weight: float, resource_id: str = "") -> None:
        """Set the passage's weight: `weight`, less if it is long, more if its subject is recent."""
        if resource_id:
            recency = self._compute_resource_recency(resource_id)
            if resource_id.lower() in self._last_mention_indexes:
                weight *= PARAMETERS.mention_weight
        else:
            recency = self.compute_recency(passage.message_index)
            if passage.message_index < self._summarized_count:
                weight *= PARAMETERS.summarized_weight
        length_penalty = max(len(passage.units), 1) ** PARAMETERS.length_exponent
        passage.weight = weight * (1 + PARAMETERS.recency_weight * recency) / length_penalty

    def _build_dialogue(self, window_start: int) -> dict[int, Passage]:
        messages = self.transcript.parsed_messages
        passages: dict[int, Passage] = {}
        for index in self._iter_dialogue_indexes(window_start):
            message = messages[index]
            passage = Passage(index, split_message(message), PARAMETERS.line_tokens)
            name = get_speaker_name(self.transcript, index)
            if name:
                passage.overhead_tokens += self.history.count_tokens(f' "{name}"')
            if message.role not in USER_ROLES:
                self._set_weight(passage, _get_assistant_weight(message, messages[index - 1]))
            else:
                self._set_weight(passage, PARAMETERS.user_weight)
                if name:  # The same words from another speaker are new information.
                    passage.units = [
                        unit._replace(
                            terms=(*unit.terms, *(f"{name} {term}" for term in unit.terms))
                        )
                        for unit in passage.units
                    ]
                if index - 1 in passages and is_short_reply(message, messages[index - 1]):
                    passage.prerequisites.append(find_question(passages[index - 1]))
            passages[index] = passage
        return passages

    def _iter_dialogue_indexes(self, window_start: int) -> Iterator[int]:
        older_indexes = list_lasting_indexes(
            self.transcript, window_start, self.history.user_tokens
        )
        for index in (*older_indexes, *range(window_start, self.history.cutoff_index)):
            message = self.transcript.parsed_messages[index]
            if message.tool_call or message.role in ("system", "packet"):
                continue
            has_content = message.text.strip() or message.media_tokens
            if has_content and index not in self.history.visible_indexes:
                yield index

    def _list_call_indexes(self, window_start: int) -> list[int]:
        """Return the window's indexes, after those of each tool's last few calls before it."""
        indexes_by_tool = defaultdict[str, list[int]](list)
        for index, message in enumerate(self.transcript.parsed_messages[:window_start]):
            for call in message.tool_calls:
                indexes_by_tool[call["name"]].append(index)
        older_indexes = {
            *(indexes if name in self.rules.exempt else indexes[-PARAMETERS.max_list_length :])
            for name, indexes in indexes_by_tool.items()
        }
        return [*sorted(older_indexes), *range(window_start, len(self.transcript))]

    def _build_file(self, copy: FileCopy) -> FilePassage:
        heading_tokens = self.history.count_tokens(copy.path) + PARAMETERS.notice_tokens
        blocks = split_fragments(copy.fragments)
        if copy.path.lower().endswith(".md"):
            blocks = nest_under_headings(blocks)
        passage = Passage(copy.last_index, blocks, heading_tokens)
        self._set_weight(passage, PARAMETERS.action_weight, copy.path)
        return FilePassage(copy, passage)

    def _build_actions(
        self, copies: dict[str, FileCopy], superseded_indexes: Collection[int]
    ) -> list[Action]:
        """Return an action for each call, or for each group of calls that one line stands for."""
        edit_indexes = {edit.message_index for copy in copies.values() for edit in copy.edits}
        groups = self._group_invocations(copies)
        operation_counts = Counter(get_operation(group[-1].call) for group in groups)
        known_fields = defaultdict[str, set[str]](set)
        actions = []
        for *earlier, invocation in groups:
            resource_id = invocation.resource_id
            is_copied = resource_id in copies and invocation.has_succeeded
            is_edit = _is_file_edit(invocation, copies)
            is_write = is_copied and bool(get_content_argument(invocation))
            is_file_read = is_copied and get_read_text(invocation, self.rules.reads) is not None
            action = build_action(
                invocation,
                [other.message_index for other in earlier],
                self.paths,
                is_applied=is_edit or (is_write and is_accepted(invocation)),
                is_superseded=is_file_read or invocation.message_index in superseded_indexes,
                known_fields=known_fields[resource_id],
            )
            if resource_id:
                known_fields[resource_id].update(unit.text for unit in action.result.units)
            for passage in action.passages:
                is_minor = not action.is_json if passage is action.result else invocation.is_read
                self._set_weight(
                    passage,
                    PARAMETERS.result_weight if is_minor else PARAMETERS.action_weight,
                    resource_id,
                )
            # Routine calls must not displace a call that ran once.
            action.call.weight /= (
                operation_counts[get_operation(invocation.call)] ** PARAMETERS.length_exponent
            )
            if is_edit:
                edits = [*earlier, invocation]
                action.call.weight *= len(edits)  # The line logs all of them.
                action.add_earlier_texts(
                    edit for edit in edits if edit.message_index not in edit_indexes
                )
            actions.append(action)
        return actions

    def _group_invocations(self, copies: dict[str, FileCopy]) -> list[list[ToolInvocation]]:
        """Group equal calls with equal results, and the accepted edits and the reads of a file."""
        groups: dict[tuple[object, ...], list[ToolInvocation]] = {}
        for invocation in self.invocations:
            if invocation.message_index in self.history.visible_indexes:
                continue
            key: tuple[object, ...]
            if _is_file_edit(invocation, copies):
                key = ("edit", invocation.tool_name, invocation.resource_id)
            elif invocation.resource_id in copies and get_read_text(invocation, self.rules.reads):
                key = ("read", invocation.tool_name, invocation.resource_id)
            else:
                key = (_get_request_key(invocation), invocation.result and invocation.result.digest)
            # Reinserting the key orders the groups by their last call.
            group = groups[key] = groups.pop(key, [])
            group.append(invocation)
        return list(groups.values())


def _is_file_edit(invocation: ToolInvocation, paths: Collection[str]) -> bool:
    """Return whether the call is an accepted exact-match edit of one of `paths`."""
    is_copied = invocation.resource_id in paths and invocation.has_succeeded
    return is_copied and bool(get_edits(invocation)) and is_accepted(invocation)


def _get_assistant_weight(message: ParsedMessage, previous: ParsedMessage) -> float:
    if message.tool_calls:
        return PARAMETERS.action_weight
    return PARAMETERS.finding_weight if previous.role == "tool" else 1


def _get_request_key(invocation: ToolInvocation) -> tuple[str, str]:
    return invocation.tool_name, dump_compact_json(invocation.call["args"])


def _find_superseded_indexes(
    invocations: list[ToolInvocation], declared_changes: Collection[str]
) -> set[int]:
    """Return the indexes of the calls whose result, or whose list, a later call replaced."""
    superseded_indexes = set()
    later_requests = set()
    changed_resources = set()
    later_list_terms: dict[str, set[str]] = {}
    for invocation in reversed(invocations):
        request = _get_request_key(invocation)
        values = list(invocation.call["args"].values())
        if invocation.is_read:
            if request in later_requests or invocation.resource_id in changed_resources:
                superseded_indexes.add(invocation.message_index)
        elif len(values) == 1 and isinstance(values[0], list):
            # A tool that takes one list, such as a todo list, is sent new versions of that list.
            terms = set(extract_unit_terms(request[1]))
            if 2 * len(terms & later_list_terms.get(invocation.tool_name, set())) > len(terms):
                superseded_indexes.add(invocation.message_index)
            later_list_terms[invocation.tool_name] = terms
        if invocation.has_succeeded:
            later_requests.add(request)
            if invocation.tool_name in declared_changes:
                changed_resources.add(invocation.resource_id)
    return superseded_indexes
