"""Developer tools: the command line, the demo, log readers, replay and the HTML inspector."""
