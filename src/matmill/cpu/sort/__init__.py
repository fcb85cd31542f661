"""Sorting integer keys, and searching sorted ones."""
