"""The tuned values of the default compaction strategy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SelectionParameters:
    """Sizes, weights and fractions. A weight multiplies a score."""

    short_chars: int = 120
    """A message, result or value of at most this many characters is one unit."""
    max_unit_chars: int = 240
    """A longer table row or list is split. A sentence or an argument may have twice as many."""
    max_block_chars: int = 1_200
    """A longer block of code is split into its nested blocks."""
    max_message_chars: int = 60_000
    """Of a longer text, only the start and the end are split into units."""
    window_messages: int = 1_200
    """The minimum number of latest messages that are candidates in full."""
    max_list_length: int = 10
    """The refs in one list, and the later uses of a term that a search for revisions reads."""
    max_heading_refs: int = 4
    """The refs in each list of a file's heading. The action log has the others."""
    max_error_lines: int = 3
    """The error lines that belong to a call's outcome."""
    max_rejections: int = 50
    """A selection ends after this many units that did not fit."""

    chars_per_token: int = 5
    """An upper estimate, which ranks a unit until its tokens are counted."""
    line_tokens: int = 6
    """The tokens of a line's ref and label."""
    notice_tokens: int = 30
    """The tokens of a file's heading, or of a notice that something is omitted."""
    heading_tokens: int = 70
    """The tokens of the packet's headings."""
    min_removed_tokens: int = 800
    """A shorter history is compacted on request even if the headings and tools take more."""

    coverage_decay: float = 0.25
    """What remains of a term's weight each time that a selected unit contains it."""
    min_term_weight: float = 0.01
    """A term whose weight falls below this adds nothing."""
    identifier_weight: float = 4
    """For a code, an amount, a path, an address or a symbol."""
    mention_weight: float = 2
    """For a term that the dialogue or a call contains, and a record that the dialogue names."""
    user_weight: float = 4
    """For the user's text. The assistant's answers have the weight 1."""
    finding_weight: float = 2
    """For an answer that directly follows a tool result, and so reports on it."""
    action_weight: float = 0.6
    """For a call that may have changed something, JSON data, a file, and text beside a call."""
    result_weight: float = 0.25
    """For other results, and reads."""
    summarized_weight: float = 0.3
    """For a message that the summary covers."""
    length_exponent: float = 0.25
    """A unit's weight is divided by its passage's unit count to this power."""
    recency_weight: float = 1.5
    """Added to a factor of 1 for a passage whose subject came up in the latest message."""
    recency_messages: int = 60
    """The age, in messages, at which half of `recency_weight` remains."""
    same_subject_fraction: float = 0.4
    """The share of a unit's term weights that a later unit needs to count as its revision."""

    user_fraction: float = 0.15
    """The user's messages are all retained within this fraction of the available tokens."""
    instruction_fraction: float = 0.6
    """The fraction of the remaining tokens that one earlier instruction or packet may take."""
    major_fraction: float = 0.35
    """Of the target size, for facts and for the whole dialogue. Of the log, for its last calls."""
    minor_fraction: float = 0.15
    """Of the target size, for each of: the action log, exception clauses, sources, whole calls."""
    file_fraction: float = 0.4
    """Of the target size, for the files and blocks that the next edits are likely to need."""
    path_fraction: float = 0.1
    """Of the target size, for the calls and the lines of listings that name further files."""
    reserved_tokens: int = 2_000
    """The action log, or an accepted offer, may take this many tokens, up to half of the rest."""


PARAMETERS = SelectionParameters()
