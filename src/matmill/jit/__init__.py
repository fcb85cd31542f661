"""A small typed builder over `llvmlite.ir`, the compiler, and the disk cache."""
