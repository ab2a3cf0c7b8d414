"""Embeddings as OpenAI's clients ask for them, and reranking as Jina's and Cohere's do."""
