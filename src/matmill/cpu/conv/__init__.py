"""Convolution: its planner, its algorithms and their kernels."""
