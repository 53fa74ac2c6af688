"""The tuned values of history search and automatic recall."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RecallParameters:
    """A match score is about the fraction of the query's term weights that a message contains."""

    window_chars: int = 1_600
    """A longer text is indexed as overlapping windows of this size."""
    candidate_count: int = 150
    """The number of best matches that are ranked further."""
    max_matches: int = 8
    """The number of matches that the `recall` tool returns, and of rejections that end a search."""
    min_relative_score: float = 0.3
    """The fraction of the best score that a message or a unit needs, to count as a match."""
    phrase_weight: float = 2.5
    """The factor on the score of a text that contains the whole query as a phrase."""
    decisive_ratio: float = 1.5
    """The factor by which one score must exceed another to make the other match needless."""

    short_chars: int = 80
    """A text of at most this size may depend on its context, and may recur by chance."""
    same_subject_fraction: float = 0.4
    """The fraction of a message's term weights that a later one needs, to count as similar."""
    max_similar_count: int = 3
    """More similar messages than this are one wording that is used for different subjects."""

    min_match_score: float = 0.15
    """Automatic recall adds nothing unless an omitted message has this match score."""
    close_match_score: float = 0.6
    """From this match score, automatic recall adds a message even if its allowance is spent."""
    neighbor_decay: float = 0.7
    """The factor, per message of distance, on the score that a neighbor gets from a match."""
    min_relative_rank: float = 0.1
    """The fraction of the best rank that a message needs for automatic recall."""
    max_new_terms: int = 12
    """A message's rank grows with its terms that the query lacks, up to this many."""
    allowance_fraction: float = 0.045
    """The fraction of the dialogue's tokens that automatic recall may spend."""
    excess_fraction: float = 0.02
    """The fraction of the dialogue's tokens over the budget that each turn adds to that."""


PARAMETERS = RecallParameters()
