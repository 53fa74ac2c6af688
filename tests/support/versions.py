"""Pairs of versions for the tests of pins, facts and documents."""

ORDERED_VERSIONS = [
    ("2.0-rc1", "2.0"),
    (2.5, "2.6"),
    ("2026-03-01T12:00:00+05:00", "2026-03-01T09:00:00+00:00"),
    ("March 2026", "April 2026"),
]
"""Each pair is `(older, newer)`."""

UNORDERED_VERSIONS = [("draft", 1), ("f3a9c21", "0b7d4e8")]
