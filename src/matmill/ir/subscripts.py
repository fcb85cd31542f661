"""Parses the subscripts of a contraction, and chooses the order of its products."""

import importlib
import operator
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from matmill.layout.axes import Shape, broadcast_shapes
from matmill.layout.sizes import largest, same, same_shapes
from matmill.lazy import remembered

Labels = tuple[int, ...]
#: The subscripts of `einsum`, or the axes that `tensordot` sums in each operand.
Spelling = str | tuple[Labels, Labels]

MOST_OPERANDS = 64
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_NO_MEMORY_LIMIT = 1 << 62
#: With more operands, trying every order takes too long.
_MOST_FOR_OPTIMAL = 5


class Equation(NamedTuple):
    """Letters are numbered from 0, and the axes of an ellipsis from -1, the last first."""

    inputs: tuple[Labels, ...]
    output: Labels

    def lengths(self, shapes: Sequence[Shape]) -> dict[int, int]:
        """Each label's length. As in NumPy, an operand may have 1 instead."""
        lengths: dict[int, int] = {}
        for number, (labels, shape) in enumerate(zip(self.inputs, shapes, strict=True)):
            own: dict[int, int] = {}
            for label, length in zip(labels, shape, strict=True):
                known = own.setdefault(label, length)
                elsewhere = lengths.get(label, 1)
                if not same(known, length) or not broadcast_shapes((elsewhere,), (length,)):
                    name = "the ellipsis" if label < 0 else repr(_LETTERS[label])
                    other = known if known != length else lengths[label]
                    raise ValueError(
                        f"einsum: {name} has length {length} in operand {number} of shape {shape}, "
                        f"but {other} elsewhere"
                    )
                lengths[label] = length if elsewhere == 1 else elsewhere
        return lengths


def split_operands(given: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts and the operands, from either form of `einsum`'s arguments."""
    if given and isinstance(given[0], str):
        subscripts, operands = given[0], given[1:]
    else:
        pairs = len(given) // 2 * 2
        output = given[-1] if len(given) % 2 and pairs else None
        subscripts, operands = _as_subscripts(given[1:pairs:2], output), given[:pairs:2]
    if not 1 <= len(operands) <= MOST_OPERANDS:
        raise ValueError(
            f"einsum: there are {len(operands)} operands, but must be 1 to {MOST_OPERANDS}"
        )
    return subscripts, operands


def summed_axes(axes: Any, a_rank: int, b_rank: int) -> tuple[Labels, Labels]:
    """The axes of a and of b that `tensordot`'s argument names."""
    if not isinstance(axes, Iterable):
        count = operator.index(axes)
        axes = range(-count, 0), range(count)
    of_a, of_b = (tuple(x) if isinstance(x, Iterable) else x for x in axes)
    return normalize_axis_tuple(of_a, a_rank, "axes"), normalize_axis_tuple(of_b, b_rank, "axes")


def equation_of(spelling: Spelling, operands: Sequence[Any]) -> Equation:
    if isinstance(spelling, str):
        return _parse(spelling, tuple(x.ndim for x in operands))
    (a, b), (of_a, of_b) = operands, spelling
    if not same_shapes([a.shape[axis] for axis in of_a], [b.shape[axis] for axis in of_b]):
        raise ValueError(
            f"tensordot: axes {of_a} of {a.shape} do not match axes {of_b} of {b.shape}"
        )
    second = [of_a[of_b.index(axis)] if axis in of_b else a.ndim + axis for axis in range(b.ndim)]
    output = [label for label in (*range(a.ndim), *second) if label not in of_a]
    return Equation((tuple(range(a.ndim)), tuple(second)), tuple(output))


def _as_subscripts(sublists: Sequence[Iterable[Any]], output: Iterable[Any] | None) -> str:
    """The string for `einsum`'s other form."""

    def text(sublist: Iterable[Any]) -> str:
        labels = [x if x is Ellipsis else operator.index(x) for x in sublist]
        if not all(x is Ellipsis or 0 <= x < len(_LETTERS) for x in labels):
            raise ValueError(f"einsum: the labels {labels} must be from 0 to {len(_LETTERS) - 1}")
        return "".join("..." if x is Ellipsis else _LETTERS[x] for x in labels)

    return ",".join(map(text, sublists)) + ("" if output is None else f"->{text(output)}")


@remembered
def _parse(subscripts: str, ranks: tuple[int, ...]) -> Equation:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise ValueError(f"einsum: {subscripts!r} is for {len(terms)} operands, not {len(ranks)}")
    inputs = []
    for term, rank in zip(terms, ranks, strict=True):
        inputs.append(_labels(term, max(rank - len(term.replace("...", "")), 0)))
        if len(inputs[-1]) != rank:
            raise ValueError(f"einsum: {term!r} does not describe an operand of {rank} axes")
    counts = Counter(label for labels in inputs for label in labels)
    broadcast = sum(label < 0 for label in counts)
    if not arrow:
        return Equation(tuple(inputs), tuple(sorted(x for x in counts if x < 0 or counts[x] == 1)))
    output = _labels(right, broadcast)
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ValueError(f"einsum: the output {right!r} repeats a label, or has one of no operand")
    if broadcast and "..." not in right:
        raise ValueError(f"einsum: the output {right!r} lacks the operands' ellipsis")
    return Equation(tuple(inputs), output)


def _labels(term: str, ellipsis_rank: int) -> Labels:
    before, dots, after = term.partition("...")
    if stray := set(before + after).difference(_LETTERS):
        raise ValueError(f"einsum: {term!r} has {min(stray)!r}, but may hold letters and one '...'")
    middle = range(-ellipsis_rank, 0) if dots else ()
    return (*map(_LETTERS.index, before), *middle, *map(_LETTERS.index, after))


def choose_path(
    equation: Equation, lengths: dict[int, int], optimize: Any
) -> list[tuple[int, ...]]:
    """The operands to contract at each step. Its result goes to the end of the list."""
    count = len(equation.inputs)
    if optimize is False or optimize is None or len(lengths) > len(_LETTERS):
        return [tuple(range(count))]
    if optimize is True and count <= 2:
        return [tuple(range(count))]
    if optimize is True:
        optimize = ("optimal" if count <= _MOST_FOR_OPTIMAL else "greedy", _NO_MEMORY_LIMIT)
    letters = dict(zip(lengths, _LETTERS, strict=False))
    *terms, output = ("".join(letters[i] for i in x) for x in (*equation.inputs, equation.output))
    text = f"{','.join(terms)}->{output}"
    arrays = [np.broadcast_to(0.0, [largest(lengths[i]) for i in x]) for x in equation.inputs]
    name = optimize[0] if isinstance(optimize, list | tuple) and optimize else optimize
    if name in ("greedy", "optimal", "einsum_path"):
        given = list(optimize) if name == "einsum_path" else optimize
        path = np.einsum_path(text, *arrays, optimize=given)[0][1:]
    else:
        try:
            contract_path = importlib.import_module("opt_einsum").contract_path
            path = contract_path(text, *arrays, optimize=optimize)[0]
        except (ImportError, KeyError):
            raise ValueError(
                f"einsum: optimize is {optimize!r}, but must be True, False, 'greedy', 'optimal', "
                "a path from np.einsum_path or, if opt_einsum is installed, one of its values"
            ) from None
    return [tuple(step) for step in path]
