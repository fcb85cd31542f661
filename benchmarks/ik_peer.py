"""ik_llama.cpp's kernels, plain and repacked. It is optional, since `make ik` must build it."""

import ctypes
import weakref
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from benchmarks.harness import Contestant, is_held_to_avx2

NAME = "ik_llama.cpp"
#: The formats of ggml that it does not have.
_LACKS = ("tq2_0",)


@cache
def library() -> ctypes.CDLL | None:
    build = "ik-avx2" if is_held_to_avx2() else "ik-native"
    path = Path(__file__).parent.parent / "build" / build / "libik.so"
    if not path.exists():
        return None
    ik, address = ctypes.CDLL(str(path)), ctypes.c_void_p
    ik.layer_open.argtypes = [ctypes.c_int64, address, address, *[ctypes.c_int64] * 5]
    ik.layer_open.restype, ik.layer_result.restype = address, ctypes.POINTER(ctypes.c_float)
    ik.layer_result.argtypes = ik.layer_run.argtypes = ik.layer_close.argtypes = [address]
    return ik


def multiply(x: np.ndarray, data: np.ndarray, format: str, threads: int) -> dict[str, Contestant]:
    """Only the graph is timed: its input is in place already, and its output is not copied."""
    ik, type = library(), gguf.GGMLQuantizationType[format.upper()]
    (m, k), n = x.shape, len(data)

    def contestant(repacked: bool) -> Contestant:
        layer = ik.layer_open(type, data.ctypes.data, x.ctypes.data, m, k, n, threads, repacked)
        result = np.ctypeslib.as_array(ik.layer_result(layer), (m, n))

        def run() -> np.ndarray:
            ik.layer_run(layer)
            return result

        weakref.finalize(run, ik.layer_close, layer)
        return run

    if not ik or format in _LACKS:
        return {}
    return {NAME: contestant(False), f"{NAME}, repacked": contestant(True)}
