"""What the fuzzer's cases are made of: random lengths, and arrays at protected pages."""

import numpy as np
from memory import between_protected_pages

import matmill as mm
from matmill.layout.sizes import range_of

FILLER = 0xA5


class Draws:
    def __init__(self, seed, number, variant=0):
        """Its variants make the same choices, with other lengths of the same ranges."""
        self.rng, self.data = (np.random.default_rng([seed, number, i]) for i in range(2))
        self._key, self._variant = [seed, number], variant
        self.outputs = []

    def _pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def _length(self, most=200):
        return self._varied(0 if self.rng.random() < 0.01 else int(most ** self.rng.random()))

    def _varied(self, length):
        """Two in three vary, and half of the time they take an end of their range."""
        if self.rng.random() < 1 / 3 or not self._variant:
            return length
        low, high = range_of(length)
        rng = np.random.default_rng([*self._key, self._variant, length])
        return int(rng.choice([low, high, *rng.integers(low, high + 1, 2)]))

    def _placed(self, values, output=False):
        """The same values in a random layout whose first or last byte is at a protected page."""
        plain = self.rng.random() < 0.6
        dtype = values.dtype
        if not plain and dtype.kind in "iuf" and self.rng.random() < 0.1:
            dtype = dtype.newbyteorder()
        strides, size = [0] * values.ndim, dtype.itemsize
        for axis in range(values.ndim)[::-1] if plain else self.rng.permutation(values.ndim):
            size += 0 if plain else self._pick(0, 0, 0, 0, 1, dtype.itemsize)
            strides[axis] = size * (1 if plain else self._pick(1, 1, 1, -1))
            size *= max(values.shape[axis], 1)
        ends = [max(n - 1, 0) * stride for n, stride in zip(values.shape, strides, strict=True)]
        memory = between_protected_pages(
            sum(map(abs, ends)) + dtype.itemsize, self._pick(True, False)
        )
        memory[:] = FILLER
        array = np.ndarray(values.shape, dtype, memory, -sum(min(end, 0) for end in ends), strides)
        array[...] = values
        if output:
            self.outputs.append((array, memory))
        return array

    def _small(self, shape, dtype):
        low = 0 if np.dtype(dtype).kind == "u" else -2
        return self._placed(self.data.integers(low, 3, shape).astype(dtype))

    def _any(self, shape, dtype):
        return self._placed(self.data.integers(-(2**62), 2**62, shape).astype(dtype))

    def _out(self, shape, dtype):
        return self._placed(np.ones(shape, dtype), output=True)

    def _packed(self, array, format=None, side="rhs"):
        size = mm.packed_nbytes(array.shape, array.dtype, format, side=side)
        buffer = between_protected_pages(size, self._pick(True, False))
        mm.pack(array, format, side=side, out=buffer)
        return mm.from_buffer(buffer)


def check(result, expected):
    result = np.asarray(result)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            result, np.asarray(expected).astype(result.dtype), strict=True
        )


def check_close(result, expected):
    tolerance = 1e-2 if result.itemsize == 2 else 1e-5
    assert result.shape == expected.shape
    assert np.allclose(result.astype(float), expected, tolerance, tolerance)
