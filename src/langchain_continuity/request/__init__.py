"""One model call: the renderer, pins and the token budget."""
