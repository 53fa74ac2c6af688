"""The `evaluate` command: measures what a model can answer from the managed context."""
