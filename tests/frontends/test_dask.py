"""`matmul` on Dask arrays."""

import numpy as np
import pytest
from support import assert_product, random

import matmill as mm

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


def never(*arguments, **options):
    raise AssertionError("a lazy product computed something")


@pytest.mark.parametrize(
    "shapes",
    [
        ((9, 11), (11, 7)),
        ((11,), (11, 7)),
        ((9, 11), (11,)),
        ((5, 1, 9, 11), (6, 11, 7)),
        ((5, 9, 11), (1, 11, 7)),
    ],
    ids=str,
)
@pytest.mark.parametrize("kinds", ["dd", "dn", "nd", "dp", "pd"])
def test_it_is_lazy_and_right(rng, shapes, kinds):
    arrays = [random(rng, shape, "f2") for shape in shapes]
    a, b = (
        {"d": da.from_array(x, 4), "n": x, "p": mm.pack(x, side=side)}[kind]
        for x, kind, side in zip(arrays, kinds, ("lhs", "rhs"), strict=True)
    )
    bias = random(rng, np.matmul(*arrays).shape[-1], "f4")
    with dask.config.set(scheduler=never):
        product = mm.matmul(a, b, bias=da.from_array(bias, 3))
    assert (product.shape, product.dtype) == (np.matmul(*arrays).shape, "f2")
    assert_product(product.compute(), *arrays, bias)


def test_zero_points_activations_and_errors(rng):
    a, b = random(rng, (9, 11), "u1"), random(rng, (11, 7), "i1")
    options = {"a_zero_point": a[:, 0], "b_zero_point": b[0], "activation": "relu"}
    for w in (da.from_array(b, 5), mm.pack(b)):
        product = mm.matmul(da.from_array(a, 4), w, **options)
        np.testing.assert_array_equal(product.compute(), mm.matmul(a, b, **options), strict=True)
    with pytest.raises(ValueError, match="11 columns but b has 9 rows"):
        mm.matmul(da.from_array(a), a)
    with pytest.raises(TypeError, match="cannot have an out"):
        mm.matmul(da.from_array(a), b, np.empty((9, 7)))


def test_on_a_cluster_whose_workers_have_another_target(rng):
    distributed = pytest.importorskip("distributed")
    x, w = random(rng, (400, 96), "f4"), mm.pack(random(rng, (96, 70), "f4"), "f16")
    product = da.from_array(x, (25, 96)) @ w
    assert sum(str(key).startswith("Packed") for key in product.__dask_graph__()) == 1
    options = {"n_workers": 2, "dashboard_address": None, "env": {"MATMILL_TARGET": "portable"}}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        assert_product(product.compute(), x, w.unpack())
        assert client.submit(lambda w: w._header.layout.width, w).result() == 8


def test_a_lazy_product_outlives_the_memory_of_its_tensors():
    torch = pytest.importorskip("torch")
    b, bias = torch.ones(4, 3), torch.ones(3)
    product = mm.matmul(da.ones((2, 4), dtype="f4"), b, bias=bias)
    for tensor in (b, bias):
        tensor.zero_().resize_(1 << 20)
    assert (product.compute() == 5).all()
