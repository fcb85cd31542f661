"""A seeded sample of PyTorch's own test cases. `make fuzz` runs all of them."""

import random

import pytest
from support import draws

pytest.importorskip("torch")
pytest.importorskip("expecttest")  # PyTorch's samples import it.

import torch_exports
import torch_samples

SOURCES = torch_samples.sources()
#: Each of these has had a fault, or stands for many operators, so it gets more cases and must
#: run as a program.
WATCHED = """add addmm log_softmax softmax std var_mean nan_to_num pow
    nn.functional.interpolate.nearest nn.functional.interpolate.bilinear nn.functional.group_norm
    gather nn.LSTMCell nn.GRUCell nn.RNNCell nn.MultiheadAttention nn.LayerNorm""".split()
#: Of some 800 operators and modules. Each takes a third of a second.
SAMPLED, PARTS = draws(240), draws(12)


@pytest.mark.parametrize("name", WATCHED)
def test_many_cases_of_a_few(name):
    faults, count, programs = torch_samples.faults_in(SOURCES[name](), share=0, least=draws(24))
    assert not faults
    assert programs >= count // 4 > 0


@pytest.mark.parametrize("part", range(PARTS))
def test_one_case_each_of_many(part):
    names = random.Random(0).sample(list(SOURCES), SAMPLED)[part::PARTS]
    outcomes = [torch_samples.faults_in(SOURCES[name](), share=0) for name in names]
    assert [fault for faults, _, _ in outcomes for fault in faults] == []
    assert sum(programs for _, _, programs in outcomes) > 2


@pytest.mark.parametrize("part", range(3))
def test_one_export_each_of_some(part):
    names = [*WATCHED, "squeeze", "cat", "nn.CircularPad3d", "masked.sum", "view_as", "nn.LSTM"]
    outcomes = [torch_exports.faults_in(SOURCES[name](), draws(3)) for name in names[part::3]]
    assert [fault for faults, _ in outcomes for fault in faults] == []
    assert sum(exported for _, exported in outcomes) >= len(outcomes) // 2
