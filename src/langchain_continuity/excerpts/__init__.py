"""Extracts the relevant parts of a large text or table, within a token budget."""
