"""A plan as bytes, with its kernels compiled."""
