"""Element-wise expressions: what happens to sums between the dot kernel and memory."""
