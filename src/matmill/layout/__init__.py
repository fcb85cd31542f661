"""Shapes and strides: broadcasting, overlap and axis fusion."""
