"""Parses CSV and JSON into tables, infers column types, and runs exact queries."""
