"""Whole pipelines at full depth, from embeddings to pixels, and VAEs alone."""
