"""Planning a convolution: its form, its boxes and their windows."""
