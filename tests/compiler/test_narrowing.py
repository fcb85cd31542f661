"""Activations stay in 8 or 16 bits between the layers of a fused function."""

import numpy as np
import pytest
from support import assert_same_bits, random

import matmill as mm
from matmill.jit.types import bf16, f32, u8
from matmill.targets import selection


def outputs_of(plan):
    problem = getattr(plan.problem, "epilogue", plan.problem)
    return [x.element for x in problem.outputs]


@pytest.mark.parametrize("kind", ["products", "convolutions"])
def test_the_job_before_rounds_to_bfloat16(float_target, rng, kind):
    how = {"format": "bf16", "activations": "bf16"}
    if kind == "products":
        x, w, layer = (
            random(rng, (37, 80), "f4"),
            mm.pack(random(rng, (80, 80), "f4"), **how),
            mm.matmul,
        )
    else:
        x, layer = random(rng, (2, 32, 9, 7), "f4"), mm.conv
        w = mm.pack_conv(random(rng, (32, 32, 1, 1), "f4"), **how)

    def network(x, w):
        hidden = mm.gelu(layer(x, w))
        residual = layer(hidden, w) + x
        return layer(residual, w) + residual

    fused = mm.fuse(network, strict=True)
    assert_same_bits(fused(x, w), network(x, w))
    has_dot = float_target.dot(bf16, bf16, f32).depth > 1
    expected = [[bf16], [f32, bf16], [f32]] if has_dot else [[f32]] * 3
    plans = [x for x in mm.explain(fused, x, w).plans if hasattr(x, "problem")]
    assert list(map(outputs_of, plans)) == expected


def test_a_rounded_copy_follows_a_store(float_target, rng):
    def twice(x, w):
        y = x * 3
        first = y @ w
        y[2] = 1
        return first + y @ w

    x, w = (
        random(rng, (9, 32), "f4"),
        mm.pack(random(rng, (32, 64), "f4"), "bf16", activations="bf16"),
    )
    assert_same_bits(mm.fuse(twice, strict=True)(x, w), twice(x, w))


@pytest.mark.parametrize("entries", ["u1", "i1"])
@pytest.mark.parametrize("keys", ["u1", "i1"])
@pytest.mark.parametrize("columns", [7, 100])
def test_a_function_of_a_byte_is_looked_up(vector_target, rng, keys, entries, columns):
    def activation(x, scale, each):
        values = mm.saturate(np.rint(x * each) + 3, keys).astype("f4") * scale - 2
        codes = mm.saturate(mm.silu(values) / scale - 60, entries)
        return codes, codes.astype("f4") * each + values

    x = random(rng, (1200, 2 * columns), "f4")[:, :columns] * 150
    x[5, :3] = np.nan, np.inf, -np.inf
    each, fused = rng.uniform(0.5, 2, columns).astype("f4"), mm.fuse(activation, strict=True)
    for scale in map(np.array, np.float32([0.05, 0.02])):
        for result, expected in zip(fused(x, scale, each), activation(x, scale, each), strict=True):
            assert_same_bits(result, expected)
    (plan,) = mm.explain(fused, x, scale, each).plans
    assert len(plan.epilogue.tables) == vector_target.isa.picks_floats


def test_no_table_depends_on_a_row(vector_target, rng):
    def activation(codes, scales):
        return mm.saturate(mm.silu(codes.astype("f4") * scales) * 9, "i1")

    codes, scales = rng.integers(-128, 128, (300, 64), "i1"), rng.random((300, 1), "f4")
    fused = mm.fuse(activation, strict=True)
    for given in (scales, scales[:1]):
        assert_same_bits(fused(codes, given), activation(codes, given))


def test_bytes_are_dequantized_by_the_job_that_reads_them(rng):
    def block(x, w):
        first, second = (
            (mm.saturate(mm.conv(x, w, padding=1) * n, "u1").astype("f4") - 9) * 0.5 for n in (1, 2)
        )
        return mm.saturate(first + second, "u1")

    x, w = random(rng, (1, 16, 9, 9), "f4"), mm.pack_conv(random(rng, (16, 16, 3, 3), "f4"))
    fused = mm.fuse(block, strict=True)
    assert_same_bits(fused(x, w), block(x, w))
    assert list(map(outputs_of, mm.explain(fused, x, w).plans)) == [[u8], [u8]]


@pytest.mark.parametrize("equation", ["abc,cn->abn", "abc,an->cbn", "abc,bn->acn"])
def test_a_contraction_of_a_computed_array(float_target, rng, equation):
    x = random(rng, (32, 32, 32), "f4")
    w = mm.pack(random(rng, (32, 32), "f4"), "bf16", activations="bf16")

    def contract(x, w):
        return mm.einsum(equation, x * 3, w)

    assert_same_bits(mm.fuse(contract, strict=True)(x, w), contract(x, w))


@pytest.mark.parametrize(("channels", "outputs"), [(1, 32), (3, 32), (8, 4)])
def test_fusing_rounds_no_more_than_a_call_does(float_target, rng, channels, outputs):
    def layer(x, w):
        return mm.conv(x * 3, w)

    x = random(rng, (2, channels, 40), "f4")
    w = mm.pack_conv(random(rng, (outputs, channels, 3), "f4"), "bf16", activations="bf16")
    assert_same_bits(mm.fuse(layer, strict=True)(x, w), layer(x, w))


def test_a_program_suits_a_cpu_with_another_dot(float_target, switch_target, rng, tmp_path):
    x, weight = random(rng, (2, 3, 9, 9), "f4"), random(rng, (32, 3, 3, 3), "f4")
    w = mm.pack_conv(weight, "bf16", activations="bf16")
    mm.export(lambda x: mm.conv(x * 3, w), x).save(tmp_path / "program")
    for target in selection.runnable()[:: len(selection.runnable()) - 1 or 1]:
        switch_target(target.name)
        expected = mm.conv(x * 3, mm.pack_conv(weight, "bf16", activations="bf16"))
        assert_same_bits(mm.Program.load(tmp_path / "program")(x), expected)
