"""Raw memory for tests. The fuzzer imports this where there is no pytest."""

import ctypes
import mmap
import os

import numpy as np

from matmill.formats.interchange import GGML

#: What may be done to a protected page.
allowed = 0


def between_protected_pages(size, at_end):
    """`size` bytes that end, or start, at a page that may not be touched."""
    page = mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, allowed)
            == 0
        )
    return memory[page + (room - size if at_end else 0) :][:size]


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


def ggml_blocks(rng, format, k, n):
    """Random bytes for at least k x n weights, with sensible numbers in their float16 scales."""
    kind = GGML[format]
    blocks = rng.integers(0, 256, (n, -(-k // kind.blocks.step_depth), kind.block_bytes), np.uint8)
    scales = blocks[..., -2:] if format == "q6_k" else blocks[..., : 4 if kind.blocks.offset else 2]
    scales.view("f2")[...] = rng.uniform(-0.01, 0.01, scales.view("f2").shape)
    return blocks.reshape(n, blocks.shape[1] * kind.block_bytes)
