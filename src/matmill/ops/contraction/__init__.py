"""`einsum` and `tensordot`, as a sequence of products that read their operands in place."""
