"""`matmul` as NumPy users expect it: types, shapes, errors and other people's arrays."""

import array

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import assert_product, random

import matmill as mm

ones = np.ones


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float16", "float32"),
        ("float16", "float64", "float64"),
        (">f4", ">f4", "float32"),
        ("int8", "float16", "float16"),
        ("int32", "float32", "float64"),
        ("uint64", "int64", "float64"),
        ("int16", "int16", "int16"),
        ("bool", "bool", "bool"),
        ("bool", "float32", "float32"),
        ("complex64", "float64", "complex128"),
        ("longdouble", "float32", "longdouble"),
        ("object", "float32", "object"),
    ],
)
def test_the_type_of_the_result(a, b, expected):
    result = mm.matmul(ones((2, 3), a), ones((3, 2), b))
    assert result.dtype == expected
    assert (result == np.array(3).astype(expected)).all()


def test_dtype_wins_over_out_and_bias_changes_nothing():
    a = np.array([[1 + 2.0**-20]], "f4")
    assert mm.matmul(a, a, bias=ones(1, "f8")).dtype == "f4"
    assert mm.matmul(a, a, bias=2.5).dtype == "f4"
    assert mm.matmul(a, a, out=np.empty((1, 1), "f8")) == (1 + 2.0**-20) ** 2
    assert mm.matmul(a, a, out=np.empty((1, 1), "f8"), dtype="f2") == 1


def test_vectors_give_a_scalar():
    result = mm.matmul([1.0, 2.0], [3.0, 4.0])
    assert type(result) is np.float64
    assert result == 11


@pytest.mark.parametrize(("a", "b"), [((0, 3), (3, 4)), ((2, 3), (3, 0)), ((0, 2, 3), (3, 4))])
def test_empty_results(a, b):
    assert mm.matmul(ones(a), mm.pack(ones(b))).shape == (ones(a) @ ones(b)).shape


def test_the_batch_stretches_to_fit_out():
    assert (mm.matmul(ones((2, 3)), ones((3, 4)), out=np.empty((5, 2, 4))) == 3).all()


def test_the_highest_rank():
    shape = (2, *[1] * 61, 3, 3)
    assert (mm.matmul(ones(shape), mm.pack(ones(shape))) == np.full(shape, 3)).all()


def test_numpy_computes_what_has_no_kernel(rng):
    a, b = random(rng, (3, 4), "f4") > 0, random(rng, (4, 5), "f4")
    np.testing.assert_allclose(mm.matmul(a, mm.pack(b), bias=1), a @ b + 1, rtol=1e-5)
    assert "NumPy" in str(mm.explain(mm.matmul, a, b))


@pytest.mark.parametrize(
    ("error", "message", "arguments", "options"),
    [
        (ValueError, "a has 384 columns but b has 768 rows", (ones((5, 384)), ones((768, 10))), {}),
        (ValueError, "a is a scalar", (2.0, ones(2)), {}),
        (ValueError, "do not broadcast", (ones((2, 1, 1)), ones((3, 1, 1))), {}),
        (ValueError, "out has shape", (ones((1, 2)), ones((2, 2)), ones((2, 2))), {}),
        (ValueError, "out has shape", (ones((2, 2)), ones((2, 2)), ones(2)), {}),
        (ValueError, "read-only", (ones(2), ones((2, 2)), np.broadcast_to(0.0, 2)), {}),
        (
            ValueError,
            "overlaps itself",
            (ones((2, 2)), ones((2, 2)), as_strided(ones(3), (2, 2), (8, 8))),
            {},
        ),
        (
            ValueError,
            "overlaps itself",
            (ones(2), ones((2, 2)), as_strided(ones(3), (2,), (4,))),
            {},
        ),
        (ValueError, "bias has shape", (ones(2), ones((2, 2))), {"bias": ones((2, 2))}),
        (TypeError, "out must be an array", (ones(2), ones((2, 2)), [0.0, 0.0]), {}),
        (TypeError, "does not fit", (ones(2), ones(2)), {"dtype": "i4"}),
        (TypeError, "does not fit", (ones(2), ones((2, 2)), ones(2, "i8")), {}),
        (TypeError, "bias is complex", (ones(2), ones(2)), {"bias": 1j}),
        (TypeError, "matmul", (np.array(["a"]), np.array(["b"])), {}),
        (
            MemoryError,
            "allocate",
            (np.broadcast_to(1.0, (1 << 24, 1)), np.broadcast_to(1.0, (1, 1 << 24))),
            {},
        ),
    ],
)
def test_errors_name_their_cause(error, message, arguments, options):
    with pytest.raises(error, match=message):
        mm.matmul(*arguments, **options)


def test_interleaved_strides_are_no_overlap():
    out = as_strided(np.zeros(10), (3, 3), (16, 24))[:, :2]
    assert (mm.matmul(ones((3, 4)), ones((4, 2)), out) == 4).all()


def test_buffers_and_dlpack():
    class OnlyDLPack:
        def __init__(self, values):
            self.values = values

        def __dlpack__(self, **options):
            return self.values.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.values.__dlpack_device__()

    out = array.array("f", [0, 0])
    assert mm.matmul(array.array("f", [1, 2]), OnlyDLPack(ones((2, 2), "f4")), out) is out
    assert list(out) == [3, 3]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_tensors(dtype):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(40, 30, dtype=getattr(torch, dtype))
    x, out = torch.randn(5, 40).to(layer.weight), torch.empty(5, 30).to(layer.weight)
    result = mm.matmul(x, layer.weight.T, bias=layer.bias)
    assert result.dtype == dtype
    assert_product(result, *(t.detach().double().numpy() for t in (x, layer.weight.T, layer.bias)))
    assert mm.matmul(x, layer.weight.T, out, bias=layer.bias) is out
    np.testing.assert_array_equal(out.float().numpy(), result.astype("f4"))


def test_explain_shows_the_plan_and_its_assembly(target):
    x, w = ones((100, 300), "f2"), ones((300, 200), "f4")
    with mm.num_threads(2):
        explanation = mm.explain(mm.matmul, x, mm.pack(w), bias=w[0])
    for words in (target.name, "packed, read in place", "copied block by block", "threads  2"):
        assert words in str(explanation)
    assert any(name in explanation.assembly() for name in ("vfmadd", "mulps", "fmla"))
    assert "overlaps" in str(mm.explain(mm.matmul, w[:200], w[:200], out=w[:200]))
    with pytest.raises(TypeError, match="not one of matmill's operations"):
        mm.explain(np.matmul, x, w)
