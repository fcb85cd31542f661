"""A tiny matrix applied to some axes of a large array."""

import string

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LAYOUTS, assert_alike, draws, laid_out, only_elements_were_written, strictly

import matmill as mm


def whole_numbers(rng, shape, dtype):
    """Their sums are exact in any order."""
    real, imag = rng.integers(-3, 4, (2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def equation_for(rank, axes):
    labels, new = string.ascii_lowercase[:rank], string.ascii_uppercase[: len(axes)]
    old = "".join(labels[axis] for axis in axes)
    return f"{new}{old},{labels}->{labels.translate(str.maketrans(old, new))}"


def is_one_pass(*call, **options):
    steps = mm.explain(*call, **options)
    return len(steps.steps) == 1 and "in one pass" in str(steps)


@settings(max_examples=draws(25))
@given(data=st.data())
def test_any_qubits(vector_target, data):
    rng, dtype = np.random.default_rng(0), data.draw(st.sampled_from(["c8", "c16", "f4", "f8"]))
    qubits = data.draw(st.lists(st.integers(0, 13), min_size=1, max_size=3, unique=True))
    gate_type = data.draw(st.sampled_from([dtype, "f4", "i1"]))
    gate = whole_numbers(rng, (2,) * 2 * len(qubits), gate_type)
    gate = laid_out(gate, data.draw(st.sampled_from(LAYOUTS)))
    state, equation = whole_numbers(rng, (2,) * 14, dtype), equation_for(14, qubits)
    expected = np.einsum(equation, gate, state, optimize=True)
    np.testing.assert_array_equal(mm.einsum(equation, gate, state), expected, strict=True)
    are_neighbours = max(qubits) - min(qubits) < len(qubits)
    assert are_neighbours or is_one_pass(mm.einsum, equation, gate, state)


@settings(max_examples=draws(25))
@given(data=st.data())
def test_any_lengths(vector_target, data):
    rng, dtype = np.random.default_rng(0), data.draw(st.sampled_from(["c16", "f4"]))
    shape = data.draw(st.permutations([data.draw(st.sampled_from([2, 3, 16])), 1001, 5]))
    axis = next(axis for axis, length in enumerate(shape) if length not in (1001, 5))
    gate = whole_numbers(rng, (data.draw(st.sampled_from([2, 3, 5])), shape[axis]), dtype)
    layouts = st.sampled_from(["C", "C", "F", "unaligned", "reversed"])
    state = laid_out(whole_numbers(rng, shape, dtype), data.draw(layouts))
    equation = equation_for(3, [axis])
    expected = np.einsum(equation, gate, state)
    out = laid_out(np.zeros_like(expected), data.draw(layouts))
    np.testing.assert_array_equal(mm.einsum(equation, gate, state), expected)
    np.testing.assert_array_equal(mm.einsum(equation, gate, state, out=out), expected)
    assert only_elements_were_written(out)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_no_gate_on_one_of_20_qubits_takes_a_copy(vector_target, dtype):
    state, gate = np.empty((2,) * 20, dtype), np.empty((2, 2), dtype)
    for qubit in range(20):
        assert len(mm.explain(mm.einsum, equation_for(20, [qubit]), gate, state).steps) == 1


def test_the_other_ways_to_write_it(rng):
    state, gate = whole_numbers(rng, (2,) * 15, "c16"), whole_numbers(rng, (2, 2), "c16")
    gates = whole_numbers(rng, (2, 2, 2), "c16")
    for function in [
        lambda g, gs, s: g @ s.reshape(-1, 2, 2),
        lambda g, gs, s: s.reshape(-1, 2) @ g.T,
        lambda g, gs, s: mm.tensordot(g.conj(), np.moveaxis(s, 0, 5), (1, 13)),
        lambda g, gs, s: np.einsum("...ax,ba->...bx", s.conj(), g),
        lambda g, gs, s: np.einsum("nba,n...a->n...b", gs, s),
    ]:
        assert_alike(strictly(function)(gate, gates, state), function(gate, gates, state), 0)
        assert is_one_pass(strictly(function), gate, gates, state)


def test_a_circuit_in_place(rng):
    def circuit(state, gate, einsum):
        for qubits in ((0, 13), (12, 13), (5, 2)):
            einsum(equation_for(14, qubits), gate, state.copy(), out=state)
        einsum(equation_for(14, (3, 4)), gate, state, out=state)
        return abs(einsum(equation_for(14, (1, 11)), gate, state)) ** 2

    state, gate = whole_numbers(rng, (2,) * 14, "c16"), whole_numbers(rng, (2,) * 4, "c16")
    expected = circuit(state.copy(), gate, np.einsum)
    assert_alike(circuit(state.copy(), gate, mm.einsum), expected)
    assert_alike(strictly(lambda *given: circuit(*given, mm.einsum))(state, gate), expected)


@pytest.mark.parametrize("threads", [2, 5])
def test_threads(rng, threads):
    points, turn = whole_numbers(rng, (100_003, 3), "f4"), whole_numbers(rng, (3, 3), "f4")
    with mm.num_threads(threads):
        np.testing.assert_array_equal(mm.einsum("ij,nj->ni", turn, points), points @ turn.T)
