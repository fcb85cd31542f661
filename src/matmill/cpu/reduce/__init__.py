"""Reductions and top-k. They are epilogues of the GEMM driver."""
