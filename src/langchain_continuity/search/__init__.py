"""Lexical and semantic search: BM25 and embeddings."""
