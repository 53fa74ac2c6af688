"""The context that a subagent receives, and the result that it returns."""
