"""Readers for recorded runs, with one module for each log format."""
