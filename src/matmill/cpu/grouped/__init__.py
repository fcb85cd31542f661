"""A product in which each run of rows has its own matrix, as for routed experts."""
