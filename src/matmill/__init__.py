"""Fast matrix multiplication for NumPy: packed weights, mixed precision and fusion."""

from matmill.ops.explain import explain
from matmill.ops.matmul import matmul
from matmill.ops.pack import pack, packed_nbytes
from matmill.ops.packed import Packed, from_buffer
from matmill.runtime.threads import get_num_threads, num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Packed",
    "explain",
    "from_buffer",
    "get_num_threads",
    "matmul",
    "num_threads",
    "pack",
    "packed_nbytes",
    "set_num_threads",
]
