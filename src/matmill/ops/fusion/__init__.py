"""`fuse`: tracing a NumPy function, cutting it into kernels, and running those."""
