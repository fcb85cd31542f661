"""A tiny matrix times a large array, as in a quantum gate. It bypasses the microkernels."""
