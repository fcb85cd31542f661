"""ggml's CPU kernels, with the weights repacked wherever it can do that."""

import ctypes
import weakref
from pathlib import Path

import ggml
import gguf
import numpy as np

from benchmarks.harness import Contestant

_cpu = ctypes.CDLL(str(next((Path(ggml.__file__).parent / "lib").glob("*ggml-cpu*"))))
_repack_buffer_type = _cpu._Z35ggml_backend_cpu_repack_buffer_typev
_repack_buffer_type.restype = _cpu.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
#: The formats that it can repack on every CPU with AVX2 or NEON's dot product, or with AVX-512.
_REPACKED = ("q4_0", "q4_k", "iq4_nl", "mxfp4", *["q2_k"] * _cpu.ggml_cpu_has_avx512())
_silence = ggml.ggml_log_callback(lambda *message: None)
ggml.ggml_log_set(_silence, None)


def quantize(rows: np.ndarray, format: str) -> np.ndarray:
    type = gguf.GGMLQuantizationType[format.upper()]
    data = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, type), np.uint8)
    source = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    ggml.ggml_quantize_chunk(type, source, data.ctypes.data, 0, *rows.shape, None)
    return data


def multiply(x: np.ndarray, data: np.ndarray, format: str, threads: int) -> dict[str, Contestant]:
    """Only the graph is timed: its input is in place already, and its output is not copied."""
    (m, k), n = x.shape, len(data)
    backend = ggml.ggml_backend_cpu_init()
    ggml.ggml_backend_cpu_set_n_threads(backend, threads)
    context, repacks = _context(), format in _REPACKED
    w = ggml.ggml_new_tensor_2d(context, gguf.GGMLQuantizationType[format.upper()], k, n)
    buffer_type = _repack_buffer_type() if repacks else _cpu.ggml_backend_cpu_buffer_type()
    weights = ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
    ggml.ggml_backend_tensor_set(w, data.ctypes.data, 0, data.nbytes)

    context = _context()
    rows = ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, k, m)
    product = ggml.ggml_mul_mat(context, w, rows)
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, product)
    ggml.ggml_backend_alloc_ctx_tensors(context, backend)
    ggml.ggml_backend_tensor_set(rows, x.ctypes.data, 0, x.nbytes)
    plan = ggml.ggml_backend_graph_plan_create(backend, graph)
    address = ctypes.cast(product.contents.data, ctypes.POINTER(ctypes.c_float))
    result = np.ctypeslib.as_array(address, (m, n))

    def run() -> np.ndarray:
        ggml.ggml_backend_graph_plan_compute(backend, plan)
        return result

    weakref.finalize(run, ggml.ggml_backend_buffer_free, weights)
    return {"ggml, repacked" if repacks else "ggml": run}


def _context():
    return ggml.ggml_init(ggml.ggml_init_params(mem_size=1 << 20, mem_buffer=None, no_alloc=True))
