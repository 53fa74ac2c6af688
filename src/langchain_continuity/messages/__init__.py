"""Parsed messages and the transcript."""
