"""Gather, scatter and the check of their indices."""
