"""AMX: the edges of its registers, and living in a process with others who use it."""

import ctypes
import itertools
import mmap
from typing import NamedTuple

import numpy as np
import pytest
from support import assert_same_bits, random, run_python

import matmill as mm
from matmill.jit.compiler import address_of
from matmill.jit.function import Signature, signed
from matmill.jit.types import pointer
from matmill.targets.avx512 import AMX

pytestmark = pytest.mark.needs_target.with_args(AMX)


@pytest.fixture(autouse=True)
def amx(switch_target):
    switch_target(AMX.name)


def uses_the_unit(a, b, **options):
    return "by tdp" in str(mm.explain(mm.matmul, a, b, **options))


@pytest.mark.parametrize("types", ["u1 i1", "i1 u1", "i1 i1", "bfloat16 bfloat16"])
def test_every_edge_of_the_registers_is_exact(rng, types):
    left, right = types.split()
    are_bytes = left != "bfloat16"
    for m, k, n in itertools.product((15, 49, 64), (640, 701, 4500), (129, 176, 255)):
        a, b = (
            random(rng, shape, dtype) if are_bytes else rng.integers(-9, 9, shape).astype(dtype)
            for shape, dtype in (((m, k), left), ((k, n), right))
        )
        bias, w = rng.integers(-9, 9, n).astype("i4" if are_bytes else "f4"), mm.pack(b)
        assert uses_the_unit(a, w, dtype=bias.dtype)
        expected = a.astype("f8") @ b.astype("f8")
        np.testing.assert_array_equal(mm.matmul(a, w, dtype=bias.dtype), expected)
        np.testing.assert_array_equal(mm.matmul(a, w, bias=bias, dtype=bias.dtype), expected + bias)


def test_a_row_has_the_same_bits_alone(rng):
    x, w = random(rng, (70, 2501), "bfloat16"), mm.pack(random(rng, (2501, 90), "bfloat16"))
    alone = [mm.matmul(row, w, dtype="f4") for row in x]
    assert_same_bits(mm.matmul(x, w, dtype="f4"), np.stack(alone))


def test_nothing_after_the_last_k_is_read():
    """It could be an infinity, or no memory at all."""
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), "bfloat16")
    readable = memory[: len(memory) // 2]
    readable[:] = np.inf
    x = readable[-20 * 50 :].reshape(20, 50)[:, 10:]
    x[:] = 1
    guard = ctypes.c_void_p(memory.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    w = mm.pack(np.ones((40, 20), "bfloat16"))
    assert uses_the_unit(x, w)
    assert (mm.matmul(x, w) == 40).all()


class Instruction(NamedTuple):
    name: str
    target = AMX

    @signed(Signature((pointer,)))
    def generate(self, fn):
        fn.intrinsic(f"x86.{self.name}", None, *fn.arguments)

    def __call__(self, memory):
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of(self))(memory.ctypes.data)


def test_the_shapes_that_another_library_set_stay():
    theirs, after = np.zeros((2, 64), "u1")
    theirs[[0, 16, 48]] = 1, 32, 5
    x, w = np.ones((32, 256), "bfloat16"), mm.pack(np.ones((256, 64), "bfloat16"))
    Instruction("ldtilecfg")(theirs)
    with mm.num_threads(1):
        assert (mm.matmul(x, w) == 256).all()
    Instruction("sttilecfg")(after)
    Instruction("ldtilecfg")(np.zeros(64, "u1"))
    np.testing.assert_array_equal(after, theirs)


def test_a_process_that_linux_refuses_the_unit_does_without():
    """It does if a signal's stack is too small for the registers."""
    printed = run_python(
        """
        import ctypes
        from matmill.targets import selection
        stack = np.zeros(6000, "u1")
        described = (ctypes.c_size_t * 3)(stack.ctypes.data, 0, stack.size)
        assert ctypes.CDLL(None).sigaltstack(described, None) == 0
        x = np.ones((64, 64), "bfloat16")
        print(selection.current(), mm.matmul(x, mm.pack(x)).max())
        """,
        MATMILL_TARGET="",
    )
    assert printed == "avx512-bf16 64"
