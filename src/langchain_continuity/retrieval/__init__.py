"""Version resolution and injection of a retriever's documents."""
