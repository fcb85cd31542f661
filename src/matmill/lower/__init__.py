"""From a graph to a program: each part as problems for the CPU, and their jobs in order."""
