"""`fuse`: recording what a NumPy function does, and doing it again without the function."""
