"""Gathers and scatters of many indices, which threads share, on every target."""

import numpy as np
import pytest
from support import assert_same_bits, laid_out, random, strictly

pytestmark = pytest.mark.usefixtures("vector_target")


@pytest.mark.parametrize("index", ["i1", "u2", ">i4", "i8"])
@pytest.mark.parametrize("entry", [(), (3,), (70,)], ids=str)
def test_gathers_and_sums_have_numpys_bits(rng, index, entry):
    def function(table, indices, values):
        sums, stored = table.copy(), table.copy()
        np.add.at(sums, indices, values)
        stored[indices] = values
        return table[indices], sums, stored

    indices = laid_out(rng.integers(-99 * ("u" not in index), 99, 40_001).astype(index), "gapped")
    given = random(rng, (99, *entry), "f4"), indices, random(rng, (40_001, *entry), "f4")
    for pair in zip(strictly(function)(*given), function(*given), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("place", [0, 99_999, 199_999])
def test_a_bad_index_is_found_by_any_thread_before_anything_is_stored(place):
    table, indices = np.zeros(9), np.ones(200_000, int)
    indices[place] = -10
    for function in (lambda x, i: x[i], lambda x, i: np.add.at(x, i, 1)):
        with pytest.raises(IndexError, match="index -10 is out of bounds for axis 0 with size 9"):
            strictly(function)(table, indices)
    assert not table.any()
