"""A grouped product has the bits of one product for each group."""

import numpy as np
import pytest
from memory import beside_protected_page, ggml_blocks
from support import assert_product, assert_same_bits, random

import matmill as mm
from matmill.formats.catalog import FORMATS, GGML
from matmill.ir import operators as op
from matmill.program.calls import run
from matmill.weights.packed import stacked


def build(ir, values):
    return [ir.add(op.GroupedMatMul(), *values)]


def grouped(x, stack, ends):
    return run(build, (), [beside_protected_page(x), stack, np.int32(ends)])[0]


def stack_in(rng, format, k, n):
    if format in FORMATS:
        return mm.pack(random(rng, (4, k, n), "f4"), format)
    return stacked([mm.from_blocks(ggml_blocks(rng, format, k, n), format) for _ in range(4)])


@pytest.mark.parametrize("format", dict.fromkeys((*FORMATS, *GGML)))
def test_every_format(rng, target, format):
    stack, x = stack_in(rng, format, 256, 384), random(rng, (7, 256), "f4")
    expected = [x[:1] @ stack[0], x[1:5] @ stack[2], x[5:] @ stack[3]]
    assert_same_bits(grouped(x, stack, [1, 1, 5, 7]), np.concatenate(expected))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("format", ["f32", "int8", "q4_0"])
@pytest.mark.parametrize(("k", "n"), [(96, 512), (33, 70), (8192, 512)])
def test_groups_of_any_size(rng, format, k, n, threads):
    stack = stack_in(rng, format, k, n)
    for ends in ([0, 0, 0, 1], [2, 2, 3, 3], [49, 50, 50, 150], [0, 140, 140, 140], [0, 0, 0, 0]):
        x = random(rng, (ends[-1] + 2, k), "f4")
        pairs = zip([0, *ends], ends, stack, strict=False)
        expected = np.concatenate([*(x[a:b] @ w for a, b, w in pairs), np.zeros((2, n), "f4")])
        with mm.num_threads(threads):
            assert_same_bits(grouped(x, stack, ends), expected)


@pytest.mark.parametrize("dtype", ["f4", "f8", "bfloat16"])
def test_plain_matrices_in_either_order(rng, dtype):
    x, stack = random(rng, (40, 24), dtype), random(rng, (2, 24, 256), dtype)
    for w in (stack, stack.mT.copy().mT):
        result = grouped(x, w, [9, 40])
        assert_product(result[:9], x[:9], w[0])
        assert_product(result[9:], x[9:], w[1])


@pytest.mark.parametrize("ends", [[1, 2, 3, 9], [3, 2, 4, 4], [-1, 0, 1, 2]])
def test_offsets_that_do_not_divide_the_rows_raise(rng, ends):
    with pytest.raises(ValueError, match="do not divide 4 rows"):
        grouped(random(rng, (4, 32), "f4"), stack_in(rng, "q8_0", 32, 16), ends)
