"""The default retention policy: one selector, applied to each kind of unit in priority order."""

from collections.abc import Iterable

from langchain_continuity.compaction.action_log import Action
from langchain_continuity.compaction.file_blocks import rank_file_blocks
from langchain_continuity.compaction.history_units import HistoryUnits
from langchain_continuity.compaction.packet import Line
from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.paths import is_path
from langchain_continuity.compaction.strategy import (
    CompactionInput,
    CompactionStrategy,
    RetainedLine,
)
from langchain_continuity.compaction.text_units import is_lead_in
from langchain_continuity.compaction.timeline import render_timeline
from langchain_continuity.compaction.units import Passage, UnitKey
from langchain_continuity.text.cue_words import is_question


class DefaultCompactionStrategy(CompactionStrategy):
    """Retains the user's messages, the action log, the working set, then the best other units."""

    def select_lines(self, history: CompactionInput) -> list[RetainedLine]:
        units = HistoryUnits(history)
        selection = Selection(units)
        selection.select_user_messages()
        selection.select_accepted_offer()
        selection.select_required_results()
        selection.select_whole_dialogue()
        selection.select_file_blocks()
        selection.select_named_files()
        selection.select_file_paths()
        selection.select_remaining_units()
        return render_timeline(units)


def select_action_lines(history: CompactionInput, ref_tokens: int) -> list[Line]:
    """Return the action log alone, in order. Reads get the tokens that other calls leave.

    Args:
        history: The thread and the size limit.
        ref_tokens: The tokens that the caller adds to each ref.
    """
    units = HistoryUnits(history)
    selector = units.create_selector()
    for action in units.actions:
        action.call.overhead_tokens += ref_tokens * (1 + len(action.earlier_indexes))
    max_tokens = history.max_tokens - PARAMETERS.notice_tokens
    for is_read in (False, True):
        keys = _list_keys(
            action.call for action in units.actions if action.invocation.is_read == is_read
        )
        selector.select_best(keys, max_tokens - selector.used_tokens)
    return [retained.line for retained in render_timeline(units)]


class Selection:
    """The steps of a selection. Each takes at most its fraction of the target size."""

    def __init__(self, units: HistoryUnits) -> None:
        self._units = units
        self._history = units.history
        self._selector = units.create_selector()

    def select_user_messages(self) -> None:
        """Select all of the user's messages, if their text is within `user_tokens`."""
        passages = self._units.user_passages
        remaining_tokens = self._history.user_tokens
        for passage in passages:
            text = self._history.transcript.parsed_messages[passage.message_index].text
            remaining_tokens -= self._history.count_tokens(text, remaining_tokens)
            if remaining_tokens < 0:
                return
        self._selector.select_all(_list_keys(passages), self._get_tokens_to_maximum())

    def select_accepted_offer(self) -> None:
        """Select the whole message that the current request answers in brief."""
        transcript = self._history.transcript
        offer = self._units.dialogue.get(transcript.last_user_index - 1)
        reply = transcript.last_user_text
        if offer and len(reply) <= PARAMETERS.max_unit_chars and not is_question(reply):
            self._selector.select_all(offer.keys, self._get_reserved_tokens())

    def select_required_results(self) -> None:
        """Select the calls and results that do not have to compete with the dialogue."""
        self._select_exempt_results()
        self._select_action_log()
        self._select_exception_clauses()
        self._select_latest_reads()
        self._select_current_turn()

    def select_whole_dialogue(self) -> None:
        keys = _list_keys(self._units.dialogue.values())
        self._selector.select_all(keys, self._get_share(PARAMETERS.major_fraction))

    def select_file_blocks(self) -> None:
        """Select the files and the blocks that the next edits are most likely to need."""
        token_limit = self._selector.used_tokens + self._get_share(PARAMETERS.file_fraction)
        for keys in rank_file_blocks(self._units):
            max_tokens = token_limit - self._selector.used_tokens
            if max_tokens < PARAMETERS.notice_tokens:
                break
            texts = (passage.units[index].text for passage, index in keys)
            if any(text not in self._history.visible_text for text in texts):
                self._selector.select_all(keys, max_tokens)

    def select_named_files(self) -> None:
        """Select the best blocks of the files that the request names and that are too large."""
        keys = _list_keys(
            passage
            for copy, passage in self._units.files
            if not passage.selected_indexes and self._units.is_named_by_request(copy.path)
        )
        self._selector.select_best(keys, self._get_share(PARAMETERS.minor_fraction))

    def select_file_paths(self) -> None:
        """Select a call or a line of a listing for each path not yet shown, the latest first."""
        token_limit = self._selector.used_tokens + self._get_share(PARAMETERS.path_fraction)
        actions = self._units.actions[::-1]
        shown_terms = self._units.collect_selected_terms()
        listing_keys = [
            (action.result, index)
            for action in actions
            for index, unit in enumerate(action.result.units)
            if len(unit.terms) == 1
        ]
        for passage, index in (*_list_keys(action.call for action in actions), *listing_keys):
            terms = passage.units[index].terms
            has_new_path = any(term not in shown_terms and is_path(term) for term in terms)
            max_tokens = token_limit - self._selector.used_tokens
            if has_new_path and self._selector.select_all([(passage, index)], max_tokens):
                shown_terms.update(terms)

    def select_remaining_units(self) -> None:
        """Fill the target size. No single result may fill it with rows that nothing refers to."""
        for action in self._units.actions:
            action.result.max_tokens = PARAMETERS.minor_fraction * self._history.target_tokens
        keys = [
            (passage, index)
            for passage, index in _list_keys(self._units.passages)
            if not is_lead_in(passage.units, index)
        ]
        self._selector.select_best(keys, self._get_share(1))

    def _select_exempt_results(self) -> None:
        exempt_names = self._units.rules.exempt
        for action in reversed(self._units.actions):
            if action.invocation.tool_name in exempt_names:
                self._selector.select_all(action.keys, self._get_tokens_to_maximum())
        for file in reversed(self._units.files):
            if any(source.tool_name in exempt_names for source in file.copy.sources):
                self._selector.select_all(file.passage.keys, self._get_tokens_to_maximum())

    def _select_action_log(self) -> None:
        """Select each call that may have changed something, or else the latest and the rarest."""
        keys = _list_keys(
            action.call for action in self._units.actions if not action.invocation.is_read
        )
        max_tokens = self._get_reserved_tokens()
        if self._selector.select_all(keys, max_tokens):
            return
        start_tokens = self._selector.used_tokens
        latest_limit = start_tokens + PARAMETERS.major_fraction * max_tokens
        for key in reversed(keys[-PARAMETERS.max_list_length :]):
            self._selector.select_all([key], latest_limit - self._selector.used_tokens)
        self._selector.select_best(keys, start_tokens + max_tokens - self._selector.used_tokens)

    def _select_latest_reads(self) -> None:
        """Select the last read of each tool with a short result, such as a status."""
        latest_reads = {
            action.invocation.tool_name: action.call
            for action in self._units.actions
            if action.invocation.is_read and action.call.prerequisites and not action.is_abridged
        }
        self._selector.select_best(
            _list_keys(latest_reads.values()), self._get_share(PARAMETERS.minor_fraction)
        )

    def _select_exception_clauses(self) -> None:
        keys = [
            (action.result, index)
            for action in self._units.actions
            for index, unit in enumerate(action.result.units)
            if unit.is_exception
        ]
        self._selector.select_best(keys, self._get_share(PARAMETERS.minor_fraction))

    def _select_current_turn(self) -> None:
        """Select the results of this turn, on which the model has yet to act.

        The latest call of each tool comes first and whole, which retains a todo list or a loaded
        skill. The latest results follow, whole if they all fit.
        """
        turn_start = self._history.transcript.last_user_index
        actions = [
            action for action in self._units.actions if action.invocation.message_index > turn_start
        ]
        latest_actions: dict[str, Action] = {
            action.invocation.tool_name: action for action in actions
        }
        token_limit = self._selector.used_tokens + self._get_share(PARAMETERS.minor_fraction)
        for action in sorted(latest_actions.values(), key=lambda action: len(action.keys)):
            self._selector.select_all(action.keys, token_limit - self._selector.used_tokens)
        keys = [*action.keys for action in actions[-PARAMETERS.max_list_length :]]
        max_tokens = self._get_share(PARAMETERS.minor_fraction)
        if not self._selector.select_all(keys, max_tokens):
            self._selector.select_best(keys, max_tokens)

    def _get_share(self, fraction: float) -> float:
        """Return `fraction` of the target size, or the tokens that remain of it if fewer."""
        target_tokens = min(self._history.target_tokens, self._history.max_tokens)
        return min(fraction * target_tokens, target_tokens - self._selector.used_tokens)

    def _get_reserved_tokens(self) -> float:
        """Return the tokens for content that may take the packet beyond its target size."""
        reserved_tokens = min(PARAMETERS.reserved_tokens, self._get_tokens_to_maximum() / 2)
        return max(self._get_share(PARAMETERS.minor_fraction), reserved_tokens)

    def _get_tokens_to_maximum(self) -> int:
        return self._history.max_tokens - self._selector.used_tokens


def _list_keys(passages: Iterable[Passage]) -> list[UnitKey]:
    return [*passage.keys for passage in passages]
