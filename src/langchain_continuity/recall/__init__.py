"""History search, automatic recall and the `recall` tool."""
