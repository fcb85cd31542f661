"""Copies between any two layouts."""
