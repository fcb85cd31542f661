"""Generators of the innermost code: stage, dot and finish."""
