"""Front ends: they turn NumPy functions, PyTorch graphs and Dask arrays into programs."""
