"""Packed operands: making them, importing them, and their files."""
