"""A deterministic embedding model."""

from langchain_core.embeddings import Embeddings


class KeywordEmbeddings(Embeddings):
    """Embeds texts that contain any of `keywords` as one vector, and others as its orthogonal."""

    def __init__(self, *keywords):
        self.keywords = keywords

    def embed_query(self, text):
        if any(keyword in text for keyword in self.keywords):
            return [1.0, 0.0]
        return [0.0, 1.0]

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))
