"""Raw memory for tests. The fuzzer imports this where there is no pytest."""

import ctypes
import functools
import mmap
import os

import gguf
import numpy as np

#: What may be done to a protected page.
allowed = 0


def between_protected_pages(size, at_end):
    """`size` bytes that end, or start, at a page that may not be touched."""
    page = mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        assert _protect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page))
    return memory[page + (room - size if at_end else 0) :][:size]


def _protect(address, size):
    if os.name == "nt":
        no_access, before = 1, ctypes.byref(ctypes.c_ulong())
        return ctypes.windll.kernel32.VirtualProtect(address, size, no_access, before)
    return ctypes.CDLL(None).mprotect(address, size, allowed) == 0


def beside_protected_page(array, at_end=True):
    order = "F" if array.flags.f_contiguous else "C"
    copy = np.ndarray(
        array.shape, array.dtype, between_protected_pages(array.nbytes, at_end), order=order
    )
    copy[...] = array
    return copy


def hollow(size, keep, end=16 << 20):
    """`size` bytes in little memory: all share pages but those at each `end` and near `keep`."""
    memory = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    shared = os.memfd_create("hollow")
    os.ftruncate(shared, end)
    remap, fixed = ctypes.CDLL(None).mmap, 0x10
    remap.restype = ctypes.c_void_p
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    for offset in range(end, size - 2 * end, end):
        if abs(offset - keep) > end:
            address = memory.ctypes.data + offset
            assert remap(address, end, access, mmap.MAP_SHARED | fixed, shared, 0) == address
    os.close(shared)
    return memory


def write_gguf(path, tensors, metadata=(), **options):
    """Each tensor is a pair of its data and its type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in dict(metadata).items():
        type = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, type)
    for name, (data, type) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ggml_values(data, format):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[format.upper()])


@functools.cache
def _sensible_blocks(format):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]][1]
    blocks = np.random.default_rng(0).integers(0, 256, (1 << 13, size), np.uint8)
    largest = np.abs(ggml_values(blocks, format)).max(1)
    return blocks[(largest > 0.01) & (largest < 10)]


def ggml_blocks(rng, format, k, n):
    """Random bytes for at least k x n weights, in blocks whose scales are of a sensible size."""
    depth, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]
    count = -(-k // depth)
    return rng.choice(_sensible_blocks(format), (n, count)).reshape(n, count * size)
