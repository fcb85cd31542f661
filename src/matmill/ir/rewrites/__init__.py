"""Rewrites of the IR, which every exported program gets, whichever front end made it."""
