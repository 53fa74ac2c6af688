"""A user's long-term memories: storage, search, injection and the agent's tools."""
