"""The report of a model call."""
