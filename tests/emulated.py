"""The compact kernel suite that `test_other_cpus` runs under qemu: emulated.py IN OUT.

It prints the target, and saves to OUT what it packs and what it computes with the file IN.
"""

import mmap
import sys

import fuzz
import memory
import numpy as np

import matmill as mm
from matmill.targets import selection

_CASE = fuzz.Case
OPERATIONS = [*fuzz.OPERATIONS, _CASE.integer_product, _CASE.scaled_product, _CASE.float_product]


def weights():
    codes = np.random.default_rng(0).integers(-128, 128, (2, 100, 70), np.int8)
    packed = {dtype: mm.pack(codes[0].astype(dtype)) for dtype in ("i1", "u1", "i2", "bfloat16")}
    for format in ("q3_k", "iq4_xs"):
        blocks = memory.ggml_blocks(np.random.default_rng(0), format, 256, 19)
        packed[format] = mm.from_blocks(blocks, format)
    return packed | {format: mm.pack(codes[1], format) for format in ("int8", "q4_0", "q8_0")}


def results(tensors):
    """Each has the same bits on every CPU."""
    x = np.random.default_rng(1).integers(-128, 128, (13, 100), np.int8)
    values = {f"{name} values": w.unpack() for name, w in tensors.items()}
    for name in ("i1", "u1", "i2"):
        for rows in (x, x.view("u1")):
            sums = mm.matmul(rows, tensors[name], dtype="i4", a_zero_point=5, b_zero_point=9)
            values[f"{rows.dtype} by {name}"] = mm.rescale(sums, 1518500250, 3)
    z = x + 1j * x[::-1]
    state, gate = np.resize(z, (512, 2, 2, 2)), z[:4, :4].reshape(2, 2, 2, 2)
    return values | {
        "Hermitian": mm.fuse(lambda z: z.conj().T @ z)(np.tile(z, (3, 1))).view("f8"),
        "gate": mm.einsum("ACac,xabc->xAbC", gate.astype("c8"), state.astype("c8")).copy("C"),
        "bfloat16 sums": x.astype("bfloat16") @ tensors["bfloat16"],
        "int8 sums": x @ tensors["int8"],
    }


if __name__ == "__main__":
    if selection.current().name == "avx2" and sys.platform == "linux":
        memory.allowed = mmap.PROT_READ  # Unlike a CPU, qemu 7 faults on a load's masked lanes.
    fuzz.run(seed=0, first=0, count=5 * len(OPERATIONS), operations=OPERATIONS)
    mm.save(sys.argv[2], weights() | results(mm.load(sys.argv[1])))
    print(selection.current())
