"""`einsum` and `tensordot` against NumPy's."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LAYOUTS, assert_alike, draws, laid_out, only_elements_were_written, strictly

import matmill as mm
from matmill.program import cache


def small_numbers(rng, shape, dtype="f4"):
    """Whole numbers, whose sums are exact in any order."""
    return rng.integers(-2, 3, shape).astype(dtype)


@settings(max_examples=draws(80))
@given(data=st.data())
def test_any_equation(vector_target, data):
    rng = np.random.default_rng(0)
    lengths = dict(zip("abcde", data.draw(st.permutations([1, 2, 3, 16, 24])), strict=True))
    terms = data.draw(st.lists(st.text("abcde", max_size=3), min_size=1, max_size=4))
    output = data.draw(st.lists(st.sampled_from(sorted(set("".join(terms))) or [""]), unique=True))
    equation = ",".join(terms) + data.draw(st.sampled_from(["", "->" + "".join(output)]))
    types = st.sampled_from(data.draw(st.sampled_from([["f8", "f4", "f2"], ["i1", "i2", "i8"]])))
    arrays = [
        laid_out(
            small_numbers(rng, [lengths[x] for x in term], data.draw(types)),
            data.draw(st.sampled_from(LAYOUTS)),
        )
        for term in terms
    ]
    expected = np.einsum(equation, *(array.astype(float) for array in arrays), optimize=True)
    dtype = "f8" if arrays[0].dtype.kind == "f" else "i4"
    optimize = data.draw(st.sampled_from([True, False, "greedy"]))
    np.testing.assert_array_equal(
        mm.einsum(equation, *arrays, dtype=dtype, optimize=optimize), expected
    )
    out = laid_out(np.zeros(expected.shape, dtype), data.draw(st.sampled_from(LAYOUTS)))
    assert mm.einsum(equation, *arrays, out=out) is out
    np.testing.assert_array_equal(out, expected)
    assert only_elements_were_written(out)


@pytest.mark.parametrize("dtype", ["f4", "bfloat16", "i1"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("kil,ljk->ij", [(40, 70, 48), (48, 90, 40)]),
        ("kil,kjl->ij", [(150, 70, 56), (150, 3, 56)]),
        ("kli,lkj->ji", [(33, 24, 70), (24, 33, 50)]),
        ("aebf,dfce->abcd", [(9, 10, 11, 12), (13, 12, 14, 10)]),
    ],
)
def test_sums_over_several_axes(target, rng, equation, shapes, dtype):
    arrays = [small_numbers(rng, shape, dtype) for shape in shapes]
    expected = np.einsum(equation, *(array.astype(float) for array in arrays), optimize=True)
    np.testing.assert_array_equal(mm.einsum(equation, *arrays, dtype="f4"), expected)


def test_operands_are_gathered_or_permuted_and_explain_says_which(rng):
    a, b = small_numbers(rng, (50, 60, 640)), small_numbers(rng, (50, 70, 640))
    assert "gathered in runs of 640" in str(mm.explain(mm.einsum, "kil,kjl->ij", a, b))
    mm.einsum("kil,kjl->ij", a, b)
    tracemalloc.start()
    mm.einsum("kil,kjl->ij", a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 10
    twos = small_numbers(rng, (2,) * 14)
    assert "permute" in str(mm.explain(mm.tensordot, twos, twos, ([0, 3, 5, 9], [8, 1, 13, 2])))


@pytest.mark.parametrize(
    "operands",
    [
        ("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
        ("i...i->...", (3, 2, 3)),
        ("Ab,aA", (2, 3), (4, 2)),
        ("ij,j->i", (3, 1), (4,)),
        ("ij,jk", (3, 0), (0, 4)),
        (" i j , -> j i", (2, 3), ()),
        ((2, 3), [1, ...], (2,), [1], [...]),
        ((2, 3), [30, 0]),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["f2", "i2", "c8", "?"])
def test_numpys_notation_and_types(rng, operands, dtype):
    operands = [small_numbers(rng, x, dtype) if isinstance(x, tuple) else x for x in operands]
    np.testing.assert_array_equal(mm.einsum(*operands), np.einsum(*operands), strict=True)


def test_the_order_is_chosen(rng):
    arrays = [small_numbers(rng, shape) for shape in ((50, 60), (60, 70), (70,))]
    path = np.einsum_path("ij,jk,k", *arrays)[0]
    for optimize, first in [(True, 60), (path, 60), ("dp", 60), (False, 50 * 70)]:
        plan = mm.explain(mm.einsum, "ij,jk,k", *arrays, optimize=optimize).plans[0]
        assert plan.problem.rows * plan.problem.columns == first


@pytest.mark.parametrize("axes", [0, 1, (1, 1), ([2, 0], [0, -1]), ((), ())], ids=str)
def test_tensordot(rng, axes):
    a, b = small_numbers(rng, (5, 6, 7)), small_numbers(rng, (7, 6, 5))
    np.testing.assert_array_equal(mm.tensordot(a, b, axes), np.tensordot(a, b, axes), strict=True)


def test_out_may_be_an_operand_and_halves_round_once(rng):
    x = small_numbers(rng, (200, 200))
    expected = x.T @ x
    np.testing.assert_array_equal(mm.einsum("ki,kj->ij", x, x, out=x), expected)
    large, small = np.full((2, 2), 300, "f2"), np.full(2, 2.0**-10, "f2")
    result = mm.einsum("ij,jk,k", large, large, small, optimize=False)
    np.testing.assert_array_equal(result, np.full(2, 360000 / 1024, "f2"), strict=True)


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "'j' has length 2 in operand 1", lambda: mm.einsum("ij,jk", X, X)),
        (ValueError, "'i' has length 3", lambda: mm.einsum("ii", X)),
        (ValueError, "for 2 operands", lambda: mm.einsum("ij,jk", X)),
        (ValueError, "of 2 axes", lambda: mm.einsum("ijk", X)),
        (ValueError, "may hold letters", lambda: mm.einsum("i1", X)),
        (ValueError, "repeats a label", lambda: mm.einsum("ij->ii", X)),
        (ValueError, "lacks the operands' ellipsis", lambda: mm.einsum("...j->j", X)),
        (ValueError, "from 0 to 51", lambda: mm.einsum(X, [0, 52])),
        (ValueError, "out has shape", lambda: mm.einsum("ij->j", X, out=np.ones(2))),
        (
            ValueError,
            "optimize is 'best'",
            lambda: mm.einsum("ij,kj,k", X, X, X[:, 0], optimize="best"),
        ),
        (ValueError, "must be 1 to 64", lambda: mm.einsum("," * 64, *[1.0] * 65)),
        (TypeError, "does not fit", lambda: mm.einsum("ij->", X, dtype=int)),
        (ValueError, "do not match", lambda: mm.tensordot(X, X, 1)),
    ],
)
def test_errors_name_their_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "subscripts",
    [
        *("bik,KN->bin", "ikb,KN->nbi", "KN,k->n", "k,K->", "bik,BKN->bin", "ik,BKN->nib"),
        *("bik,BKN->i", "...k,KN", "kk,KN->n", "ik,k,KN,n->in", "NM,ik,KN->mi", "ik,KN,jn->ij"),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "i1"])
@pytest.mark.parametrize("side", ["lhs", "rhs"])
def test_packed_operands(rng, subscripts, dtype, side):
    """Capitals stand for a `Packed`, which on the left has its last two axes exchanged."""
    lengths = dict(zip("bijknm.", (2, 3, 5, 40, 19, 7, 2), strict=True))
    inputs, arrow, output = subscripts.partition("->")
    terms, arrays, operands = [], [], []
    for term in inputs.split(","):
        labels = term[:-2] + term[:-3:-1] if term.isupper() and side == "lhs" else term
        terms.append(labels.lower())
        arrays.append(rng.integers(-20, 20, [lengths[x] for x in terms[-1]]).astype(dtype))
        operands.append(mm.pack(arrays[-1], side=side) if term.isupper() else arrays[-1])
    subscripts = ",".join(terms) + arrow + output
    exact = np.einsum(subscripts, *(x.astype("i8") for x in arrays))
    expected = exact.astype("f4" if dtype == "f4" else "i4")
    assert_alike(mm.einsum(subscripts, *operands), expected)
    assert_alike(strictly(lambda *given: mm.einsum(subscripts, *given))(*operands), expected)
    out = np.empty(exact.shape, "f8" if dtype == "f4" else "i8")
    np.testing.assert_array_equal(mm.einsum(subscripts, *operands, out=out), exact)


def test_a_packed_operand_is_summed_along_its_k_or_refused(rng):
    x, w = rng.standard_normal((2, 32, 3), "f4"), mm.pack(rng.standard_normal((32, 32)), "q4_0")
    assert_alike(mm.tensordot(x, w, (1, 0)), x.mT @ w)
    assert_alike(
        strictly(lambda x, w: mm.tensordot(w, x, (0, 1)).T)(x, w), x.transpose(2, 0, 1) @ w
    )
    assert_alike(mm.tensordot(x * 1j, w, (1, 0)), x.mT * 1j @ w.unpack())
    assert_alike(mm.einsum("k,kn", np.ones(1, "f4"), w), np.ones(32, "f4") @ w)
    for subscripts in ("bni,kn->k", "bki,kn->kn", "bki,kk->i"):
        with pytest.raises(ValueError, match="must be summed along its k"):
            mm.einsum(subscripts, x, w)


RING = "ab,bc,cd,de,ea->"


def test_many_complex_operands_are_one_program(rng):
    arrays = [small_numbers(rng, (90, 90)) + 1j * small_numbers(rng, (90, 90), "f8")] * 5
    assert mm.einsum(RING, *arrays) == np.trace(np.linalg.multi_dot(arrays))
    (report,) = mm.explain(mm.einsum, RING, *arrays).reports
    assert [plan.problem.products[0].depth for plan in report.steps][:3] == [90] * 3


@pytest.mark.parametrize(
    ("optimize", "path"),
    [(True, [(1, 2), (0, 1)]), (["einsum_path", (0, 1), (0, 1)], [(0, 1), (0, 1)])],
)
def test_what_goes_to_numpy_keeps_its_path(monkeypatch, rng, optimize, path):
    arrays = [small_numbers(rng, shape, object) for shape in ((9, 9), (9, 9), (9, 2))]
    einsum, asked = np.einsum, []
    monkeypatch.setattr(np, "einsum", lambda *x, **how: asked.append(how) or einsum(*x, **how))
    result = mm.einsum("ij,jk,kl", *arrays, optimize=optimize)
    np.testing.assert_array_equal(result, arrays[0] @ arrays[1] @ arrays[2])
    assert asked == [{"optimize": ["einsum_path", *path]}]


@pytest.mark.parametrize("dtype", ["f4", "c16", "i4"])
@pytest.mark.parametrize("equation", [RING, "ab,bc,bd,aa,ee->dcb", "ab,ab,cd,de,ea->cb"])
def test_as_a_backend_of_opt_einsum(rng, equation, dtype):
    opt_einsum = pytest.importorskip("opt_einsum")
    arrays = [small_numbers(rng, (9, 9), dtype) for _ in range(5)]
    expected, before = np.einsum(equation, *arrays, optimize=True), set(cache.entries)
    result = opt_einsum.contract(equation, *arrays, backend="matmill")
    np.testing.assert_array_equal(result, expected, strict=True)
    assert set(cache.entries) - before
    expression = opt_einsum.contract_expression(equation, *[(9, 9)] * 4, arrays[4], constants=[4])
    out = np.zeros_like(expected)
    expression(*arrays[:4], backend="matmill", out=out)
    np.testing.assert_array_equal(out, expected)
