"""Lays out the texts of a model that embeds or reranks, with the ids that sentence-transformers gives them."""
