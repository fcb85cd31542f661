"""Element-wise expressions: what happens to sums between the microkernel and memory."""
