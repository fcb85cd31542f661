"""The points at which Winograd's method evaluates a kernel of three taps.

A weight is stored at all six, which give four outputs along an axis. Four of them give two outputs,
so one packed weight serves both sizes of tile.
"""

import math

import numpy as np

from matmill.formats.elements import Array

TAPS = 3
#: The points are zero, each of these with both signs, and infinity. They are exact in binary, and
#: the error is less than half of that with 1 and 2.
PAIRS = (0.625, 1.5)
POINTS = 2 * len(PAIRS) + 2
#: The outputs of a tile along one axis. An axis with one tap has tiles of 1.
TILES = (2, 4)


def points_for(tile: int) -> list[int]:
    """The numbers of those that a tile needs."""
    return [0] if tile == 1 else [*range(tile + 1), POINTS - 1]


def divisors(tile: int) -> list[float]:
    """The divisors of Lagrange's polynomials through a tile's finite points."""
    finite = _finite(tile)
    return [math.prod(p - q for q in finite if q != p) for p in finite]


def evaluation(taps: int) -> Array:
    """The matrix of (points, taps) that gives what is stored of a kernel along one axis."""
    if taps == 1:
        return np.ones((1, 1))
    pairs = zip(_finite(TILES[-1]), divisors(TILES[-1]), strict=True)
    return np.array([*([p**i / divisor for i in range(TAPS)] for p, divisor in pairs), [0, 0, 1]])


def _finite(tile: int) -> list[float]:
    return [0, *(sign * p for p in PAIRS[: tile // 2] for sign in (1, -1))]
