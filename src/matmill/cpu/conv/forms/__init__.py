"""A plan class for each convolution algorithm."""
