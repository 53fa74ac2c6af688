"""SQL checkpointers and stores, and a scripted thread to run on them."""
