"""Declared facts and tasks: their sources, consolidation, storage and injection."""
