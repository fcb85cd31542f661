"""Weights on disk: our own files, plain safetensors and GGUF."""
