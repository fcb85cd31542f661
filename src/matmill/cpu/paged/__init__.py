"""Attention over a paged cache, for a flat batch of sequences."""
