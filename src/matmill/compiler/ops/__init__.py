"""The lowering of each operator of the IR."""
