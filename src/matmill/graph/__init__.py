"""What a call computes, in shapes, types and strides, and how that is cut into parts."""
