"""The microkernels of products, and their epilogue."""
