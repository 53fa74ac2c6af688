"""Ranking and selection of the tools that a request offers."""
