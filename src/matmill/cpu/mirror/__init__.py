"""Completing a symmetric product of which one triangle was computed."""
