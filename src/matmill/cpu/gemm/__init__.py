"""Matrix products and element-wise work: the planner, the encoder and the driver."""
