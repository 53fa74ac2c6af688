"""Read-only SQL over the tables in tool results."""
