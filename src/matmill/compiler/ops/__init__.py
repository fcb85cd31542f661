"""Each operator of the IR as nodes of a buffer graph."""
