"""Copying operands into the layouts that microkernels read."""
