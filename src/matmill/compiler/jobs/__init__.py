"""Turns each fusion group into planned jobs."""
