"""Complex products and fused complex arithmetic, against NumPy in complex128."""

import itertools
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    LAYOUTS,
    PACKINGS,
    assert_alike,
    assert_product,
    assert_same_bits,
    draws,
    each_complex,
    laid_out,
    only_elements_were_written,
    packed,
    random,
    strictly,
)

import matmill as mm

SHAPES = [
    (1, 1, 1),
    (1, 300, 70),
    (70, 300, 1),
    (2, 700, 3),
    (13, 37, 41),
    (50, 600, 67),
    (4, 0, 5),
]


@each_complex
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_products(vector_target, rng, dtype, shape):
    m, k, n = shape
    a, b = random(rng, (m, k), dtype), random(rng, (k, n), dtype)
    assert mm.explain(mm.matmul, a, b).plans
    for result in (mm.matmul(a, b), mm.matmul(a, b.copy("F")), a @ mm.pack(b)):
        assert result.dtype == dtype
        assert_product(result, a, b)


@settings(max_examples=draws(40))
@given(data=st.data())
def test_any_types_and_strides(vector_target, data):
    rng = np.random.default_rng(0)
    m, k, n = (data.draw(st.sampled_from([1, 3, 20, 45])) for _ in range(3))
    types = [data.draw(st.sampled_from(x.split())) for x in ("c8 c16", "c8 c16 f2 f4 f8 i1 i4")]
    a, b = (
        laid_out(random(rng, shape, dtype), data.draw(st.sampled_from(LAYOUTS)))
        for shape, dtype in zip([(2, m, k), (k, n)], data.draw(st.permutations(types)), strict=True)
    )
    operands, expected = packed(a, b, data.draw(st.sampled_from(PACKINGS))), (a @ b).dtype
    bias = random(rng, (n,), expected)
    out = laid_out(np.zeros((2, m, n), expected), data.draw(st.sampled_from(LAYOUTS)))
    assert mm.explain(mm.matmul, *operands).plans
    assert mm.matmul(*operands).dtype == expected
    assert_product(mm.matmul(*operands, out=out, bias=bias), a, b, bias)
    assert only_elements_were_written(out)


def test_a_real_product_may_have_a_complex_result(rng):
    a, b = random(rng, (5, 9), "f4"), random(rng, (9, 20), "i1")
    assert_product(mm.matmul(a, b, dtype="c8", bias=2j), a, b, 2j)


def test_a_small_imaginary_part_keeps_its_accuracy(rng):
    """Three multiplications would take it as a difference of large sums."""
    a, b = (rng.random(shape) + 1e-12j * rng.random(shape) for shape in ((20, 50), (50, 30)))
    exact = a.real @ b.imag + a.imag @ b.real
    np.testing.assert_allclose(mm.matmul(a, b).imag, exact, rtol=1e-14)


@pytest.mark.parametrize("format", ["f16", "bf16", "int8", "q4_0"])
def test_real_weights_stay_packed_beside_complex_rows(rng, format):
    x, w = random(rng, (7, 64), "c8"), mm.pack(random(rng, (64, 40), "f4"), format)
    assert_product(x @ w, x, w.unpack("f4"), slack=2)
    assert len(mm.explain(mm.matmul, x, w).steps) == 1


@each_complex
def test_packed_operands(tmp_path, switch_target, rng, dtype):
    x, w = random(rng, (9, 70), dtype), random(rng, (3, 70, 50), dtype)
    weights = mm.pack(w)
    assert_same_bits(weights.unpack(), w)
    assert_same_bits(weights[1][:, 3:20].unpack(), w[1, :, 3:20])
    assert_same_bits(weights[2].channels([4, 0]), w[2].T[[4, 0]])
    with pytest.warns(np.exceptions.ComplexWarning):
        assert_same_bits(weights[2].channels([4], w.real.dtype), w[2].T[[4]].real)
    assert_same_bits(mm.concatenate([weights, weights]).unpack(), np.concatenate([w, w], -1))
    assert_same_bits((x @ weights)[:, 4], x[4] @ weights)
    assert_product(mm.einsum("mk,ekn->emn", x, weights), x, w)
    mm.save(tmp_path / "w", {"w": weights})
    content = pickle.dumps(weights)
    switch_target("portable")
    for twin in (mm.load(tmp_path / "w")["w"], pickle.loads(content), weights):
        assert_product(x @ twin, x, w)


@each_complex
@pytest.mark.parametrize("shape", [(40, 50, 30), (1, 200, 40), (40, 200, 1)], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.conj().T @ b,
        lambda a, b: a.T.conjugate() @ b.conj(),
        lambda a, b: a.T @ np.conj(b),
        lambda a, b: a.real.T @ b.conj(),
        lambda a, b: a[:, ::2].conj().T @ b,
        lambda a, b: a.conj()[5:].T @ b[5:],
        lambda a, b: np.einsum("ki,kj->ij", a.conj(), b),
        lambda a, b: np.vdot(a[:, 0], b[:, 0]),
    ],
)
def test_a_conjugate_is_never_made(vector_target, rng, dtype, shape, function):
    m, k, n = shape
    a, b = random(rng, (k, m), dtype), random(rng, (k, n), dtype)
    assert_alike(strictly(function)(a, b), function(a, b), 300 * np.finfo(dtype).eps)
    assert len(mm.explain(strictly(function), a, b).steps) == 1


def test_a_conjugate_whose_k_is_gathered(rng):
    def function(a, b):
        return np.einsum("ixyz,jyxz->ij", a[:, ::2].conj().reshape(-1, 3, 3, 64), b)

    a, b = random(rng, (30, 1152), "c16"), random(rng, (40, 3, 3, 64), "c16")
    assert_alike(strictly(function)(a, b), function(a, b))


@pytest.mark.parametrize("which", ["source", "conjugate", "all of a computed source"])
def test_a_conjugate_is_made_if_either_changes(rng, which):
    def function(a, b):
        source = a * 2 if "computed" in which else a
        conjugate = source.conj()
        (conjugate if which == "conjugate" else source)[... if "all" in which else 0] = b[0, 0]
        return conjugate.T @ b, source

    a, b = random(rng, (20, 30), "c16"), random(rng, (20, 10), "c16")
    assert_alike(strictly(function)(a.copy(), b), function(a.copy(), b))


FUSED = {
    "arithmetic": lambda z, x, s: (z * z - 2j) / (z + x) + s * -z + z**3 - z**-1,
    "parts": lambda z, x, s: (z * s).real * (z + 1).imag + abs(z.conj()) + np.real(x) + x.imag,
    "phase": lambda z, x, s: np.exp(-1j * s * x) * z,
    "choice": lambda z, x, s: np.where(z == z[0], 1j, np.where(z, z, x)),
    "casts": lambda z, x, s: x.astype("c8") + z.astype("c16") + z.astype(bool),
    "product": lambda z, x, s: abs(z @ z[:5].T * s + 1) ** 2,
    "sums": lambda z, x, s: (z.sum(0), z.mean(), (z * x).sum(-1), z.sum().imag, z.any()),
    "rows": lambda z, x, s: (np.exp(z) / np.exp(z).sum(-1, keepdims=True), np.linalg.norm(z)),
    "joins": lambda z, x, s: np.concatenate([z, x]).T.copy()[[2, 0]],
}


@each_complex
@pytest.mark.parametrize("name", FUSED)
def test_fused_work(vector_target, rng, dtype, name):
    z, x, fused = random(rng, (21, 37), dtype), random(rng, (21, 37), "f4"), strictly(FUSED[name])
    for s in (0.5 + 2j, -3j):
        assert_alike(fused(z, x, s), FUSED[name](z, x, s), 1e-4)
    if name in ("arithmetic", "parts", "phase", "product"):
        assert len(mm.explain(fused, z, x, 1j).steps) == 1


@each_complex
@pytest.mark.parametrize("layout", LAYOUTS)
def test_parts_are_views(rng, dtype, layout):
    def function(z):
        z.real[0] = z.imag[1]
        twice = z * 2
        before = twice.imag + 1
        twice.imag[:] = 7
        return z.imag, twice.real, twice, before

    z = random(rng, (6, 40), dtype)
    ours, theirs = laid_out(z, layout), laid_out(z, layout)
    result = strictly(function)(ours)
    assert_alike(result, function(theirs))
    assert_same_bits(ours, theirs)
    assert np.shares_memory(result[0], ours)
    assert np.shares_memory(result[1], result[2])


@each_complex
@pytest.mark.parametrize("ufunc", [np.absolute, np.exp, np.reciprocal, np.divide, np.multiply])
def test_extreme_values(vector_target, dtype, ufunc):
    info = np.finfo(dtype)
    sizes = [0, 0.7, np.log(info.max) + 0.1, info.max / 4, info.tiny * 4, np.inf, np.nan]
    parts = np.array([*sizes, *(-size for size in sizes)], info.dtype)
    z = np.array(list(itertools.product(parts, parts))).view(dtype)
    operands = (z, np.array([0, 1, 2 - 0.5j, 0.25 + 1j], dtype))[: ufunc.nin]
    with np.errstate(all="ignore"):
        result, expected = strictly(ufunc)(*operands), ufunc(*operands)
    assert result.dtype == expected.dtype
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(result), part(expected), 8 * info.eps, info.tiny)


@pytest.mark.parametrize(
    "function",
    [
        *(np.max, np.argmin, np.var, np.sqrt, np.sort, np.angle),
        lambda z: z > 0,
        lambda z: z.reshape(2, 2, 3, 3).max(axis=(1, 3)),
        lambda z: z**1j,
        lambda z: np.clip(z, 0, 1),
        lambda z: z.astype(float),
        lambda z: z.sum(dtype=float),
        lambda z: np.zeros_like(z.real).__setitem__(..., z),
    ],
)
def test_what_has_no_kernel_is_left_to_numpy(rng, function):
    z, outcomes = random(rng, (4, 9), "c16"), []
    for each in (mm.fuse(lambda x: function(x * 2)), lambda x: function(x * 2)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcomes.append((each(z), [warning.category for warning in caught]))
    assert_alike(*outcomes)


@pytest.mark.parametrize(
    "call",
    [
        lambda z: mm.matmul(z, z, activation="relu"),
        lambda z: mm.matmul(z, z, dtype=float),
        lambda z: mm.pack(z, "int8"),
        lambda z: mm.pack_conv(z[None]),
        lambda z: mm.topk(z, 1),
        lambda z: mm.layer_norm(z.real, z[0]),
        lambda z: mm.leaky_relu(z.real, 1j),
        lambda z: mm.saturate(z, "i1"),
        lambda z: mm.attention(*[z.real[None]] * 3, mask=z),
        lambda z: mm.conv(z[None], z[:, :, None].real),
        lambda z: mm.conv(z[None].real, z[:, :, None].real, z[0]),
    ],
)
def test_an_imaginary_part_is_never_dropped(rng, call):
    with pytest.raises(TypeError):
        call(random(rng, (4, 4), "c16"))
