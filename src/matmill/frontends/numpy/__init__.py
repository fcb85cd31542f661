"""`fuse`: traces a NumPy function into the IR, and runs that in its place."""
