"""Compiled programs: finding the one that suits a call, and running it."""
