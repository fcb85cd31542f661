"""Graphs that no front end should build. Each would touch memory that is not its own."""

import numpy as np
import pytest

import matmill as mm
from matmill.compiler.bounds import OutOfBounds
from matmill.compiler.ops import indexing, products, stores
from matmill.compiler.ops.products import Frame, ProductOptions
from matmill.jit.types import f32
from matmill.layout.axes import Gather
from matmill.program.calls import run


def negated(graph, x, shape=None, strides=None):
    return graph.add("negative", (x,), shape or x.shape, x.dtype, strides, working=f32)


def taken(graph, table, indices):
    return graph.add("take", (table, indices), (2, 8), table.dtype, detail=0)


def gathering(graph, x):
    options = ProductOptions(Frame((4, 4)), gathers=(Gather(4, ((2, 64),)), None))
    return products.product(graph, (x, x.view((8, 4), (4, 32))), x.dtype, options)


#: x is (4, 8) floats, i two integers, and w is packed.
FAULTS = {
    "a result with gaps": lambda graph, x, i, w: negated(graph, x, strides=(128, 4)),
    "a copy with gaps": lambda graph, x, i, w: stores.copy(graph, x, (128, 4)),
    "a read past the end": lambda graph, x, i, w: negated(graph, x.view(x.shape, x.strides, 4)),
    "a read before the start": lambda graph, x, i, w: negated(graph, x.view((2,), (-4,))),
    "a store past the end": lambda graph, x, i, w: stores.store(
        graph, x.view((40,), (4,)), x.view((40,), (0,))
    ),
    "a view that is returned": lambda graph, x, i, w: negated(graph, x).view((5, 8), (32, 4)),
    "an operand that is too short": lambda graph, x, i, w: negated(graph, x, shape=(9, 8)),
    "unchecked indices": lambda graph, x, i, w: taken(graph, x, i),
    "indices for a longer axis": lambda graph, x, i, w: taken(
        graph, x, indexing.checked(graph, i, indexing.Bounds(5, ""))
    ),
    "a gathered factor": lambda graph, x, i, w: gathering(graph, x),
    "part of a packed operand": lambda graph, x, i, w: products.matmul(
        graph, x, w._replace(offset=64)
    ),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_it_is_refused_before_it_runs(fault):
    x = np.ones((4, 8), "f4")

    def build(ir, given):
        results = [fault(ir.buffers, *ir.example.operand(tuple(given)))]
        return [ir._value(result) for result in results if result]

    with pytest.raises(OutOfBounds, match="did not run this call"):
        run(build, (), (x, np.arange(2), mm.pack(x.T)))
