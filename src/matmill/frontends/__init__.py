"""Other people's worlds: NumPy functions and Dask arrays."""
