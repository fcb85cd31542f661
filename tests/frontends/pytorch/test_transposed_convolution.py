"""Random transposed convolutions against eager PyTorch, also at sizes that change."""

import random

import numpy as np
import pytest
from support import draws

from matmill.ir import operators as op
from matmill.program.calls import run

torch = pytest.importorskip("torch")


def build(ir, values, *options):
    return [ir.add(op.ConvTranspose(*options), *values)]


@pytest.mark.parametrize("seed", range(draws(90)))
def test_as_in_pytorch(rng, seed):
    lots = random.Random(seed)
    rank, groups, inputs = lots.choice([1, 2, 2, 3]), lots.choice([1, 1, 3]), lots.choice([1, 24])

    def each(*choices):
        return tuple(lots.choice(choices) for _ in range(rank))

    stride, padding, dilation = each(1, 2, 2, 3), each(0, 1, 4), each(1, 1, 1, 1, 2)
    extra = tuple(lots.randrange(x) for x in stride)
    w = rng.standard_normal((groups * inputs, lots.choice([1, 5]), *each(1, 2, 3, 4)))
    bias = rng.standard_normal(groups * w.shape[1]) if seed % 3 else None
    for length in (9, 11, 12):
        x = rng.standard_normal((2, len(w), length, *[9] * (rank - 1)))
        tensors = (y if y is None else torch.from_numpy(y) for y in (x, w, bias))
        expected = torch.convolution(*tensors, stride, padding, dilation, True, extra, groups)
        (result,) = run(build, (stride, padding, dilation, extra, groups), [x, w, bias])
        np.testing.assert_allclose(result, expected, atol=1e-12)
