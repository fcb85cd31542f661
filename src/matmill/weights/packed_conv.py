"""A convolution's weight as the right side of a product, and what the kernels make of that."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from matmill import hooks
from matmill.compiler.ops.filters import method_as_packed, plain_method, takes_pairs
from matmill.cpu.conv.problem import ConvMethod
from matmill.cpu.pack.factors import plain_factor
from matmill.formats import winograd
from matmill.formats.catalog import ELEMENT_FORMATS
from matmill.formats.elements import DTYPES, Array, arithmetic, element_of
from matmill.formats.header import Header
from matmill.formats.panels import Panels
from matmill.jit.types import bf16, f32, f64, i8, i32, u8
from matmill.layout.axes import Shape
from matmill.targets import selection
from matmill.typing import Algorithm, Narrowing
from matmill.weights import storage
from matmill.weights.packed import Packed

Parts = tuple[Packed, Packed | None, Packed | None]

ALGORITHMS: tuple[Algorithm, ...] = get_args(Algorithm)
#: With fewer channels to a group, in or out, Winograd's transforms cost more than they save.
_FEWEST_FOR_WINOGRAD = 8
#: The channels that the bfloat16 dot takes at once.
_PAIR = 2


@dataclass(frozen=True, eq=False)
class PackedConv:
    """What `pack_conv` returns. Its last two members are made again when it is unpickled."""

    __module__ = "matmill"

    #: (out, in / groups, *kernel)
    shape: Shape
    #: (groups, kernel taps x in / groups, out / groups), with the channels innermost along k.
    matrix: Packed
    algorithm: str = "direct"
    #: The same values in other panels, if no kernel reads those of `matrix`.
    _arranged: Packed | None = field(default=None, init=False, repr=False)
    #: At Winograd's points: (groups x points, in / groups, out / groups).
    _transformed: Packed | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        """Any derived matrices that it has already are kept if they suit this machine."""
        arranged = transformed = None
        sums = arithmetic(element_of(self.matrix.dtype))
        sums = i32 if sums in (i8, u8) else sums
        if sums in (f32, f64, i32) and all(self.shape):
            target, header = selection.current(), self.matrix._header
            groups, _, lines = self.matrix.shape
            method = plain_method(self.shape, groups, sums, target)
            # Which panels other integers need depends on the type of x.
            is_settled = sums.is_float or method.is_depthwise or method.is_narrow
            found = method_as_packed(header, self.shape, sums, method, target)
            if takes_pairs(header, method) and not (found and found.layout.step_depth == _PAIR):
                arranged = self._arranged_for(method, Panels(bf16, method.layout.width, _PAIR))
            elif is_settled and not found:
                arranged = self._arranged_for(method, method.layout)
            if sums.is_float and self._takes_winograd():
                points = math.prod(len(winograd.evaluation(n)) for n in (1, *self.shape[2:])[-2:])
                shape = groups * points, self.shape[1], lines
                transformed = _in_panels(self._transformed, shape, method.layout, self._at_points)
        vars(self).update(_arranged=arranged, _transformed=transformed)

    @property
    def groups(self) -> int:
        return self.matrix.shape[0]

    @property
    def format(self) -> str | None:
        return self.matrix.format

    @property
    def activations(self) -> Narrowing:
        return self.matrix.activations

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.matrix, self._arranged, self._transformed) if x)

    def unpack(self) -> Array:
        """The values that the kernels multiply by, in the weight's own shape."""
        out, channels, *kernel = self.shape
        taps_first = self.matrix.unpack().mT.reshape(out, math.prod(kernel), channels)
        return taps_first.mT.reshape(self.shape)

    def __getstate__(self) -> dict[str, Any]:
        return {"shape": self.shape, "matrix": self.matrix, "algorithm": self.algorithm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"algorithm": "direct", **state})
        self.__post_init__()

    def _takes_winograd(self) -> bool:
        out, channels, *kernel = self.shape
        fits = set(kernel[-2:]) - {1} == {winograd.TAPS} and math.prod(kernel[:-2]) == 1
        if not fits or self.algorithm == "direct" or self.format == "int8":
            return False
        if self.algorithm == "auto":
            return min(channels, out // self.groups) >= _FEWEST_FOR_WINOGRAD
        return channels > 1 or self.groups == 1

    def _arranged_for(self, plain: ConvMethod, layout: Panels) -> Packed:
        (groups, depth, lines), (_, channels, *kernel) = self.matrix.shape, self.shape
        if plain.is_depthwise:
            shape = lines, depth, groups
            return _in_panels(self._arranged, shape, layout, lambda: self.matrix.unpack().T)
        tap_depth = plain._replace(layout=layout).tap_depth
        shape = groups, math.prod(kernel) * tap_depth, lines

        def in_whole_steps() -> Array:
            by_tap = self.matrix.unpack().reshape(groups, -1, channels, lines)
            widths = (0, 0), (0, 0), (0, tap_depth - channels), (0, 0)
            return np.pad(by_tap, widths).reshape(shape)

        return _in_panels(self._arranged, shape, layout, in_whole_steps)

    def _at_points(self) -> Array:
        out, channels, *kernel = self.shape
        evaluation = np.kron(*map(winograd.evaluation, (1, *kernel)[-2:]))
        values = self.matrix.unpack().reshape(self.groups, math.prod(kernel), -1)
        dtype = DTYPES[arithmetic(element_of(values.dtype))]
        at_points: Array = hooks.matmul(evaluation, values, dtype=dtype)
        return at_points.reshape(-1, channels, out // self.groups)


def restored_parts(shape: Shape, algorithm: str, matrix: Packed, *derived: Packed | None) -> Parts:
    """The `parts` for this machine, given those from a file."""
    groups = matrix.shape[0]
    is_weight = 3 <= len(shape) <= 5 and groups > 0 and shape[0] % groups == 0 and min(shape) >= 0
    if not (
        is_weight
        and matrix.shape == (groups, math.prod(shape[1:]), shape[0] // groups)
        and matrix.side == "rhs"
        and matrix.dtype.kind != "c"
        and matrix.format in (None, *ELEMENT_FORMATS)
        and algorithm in ALGORITHMS
    ):
        raise ValueError("a convolution's packed weight does not suit its shape")
    weight, (arranged, transformed) = object.__new__(PackedConv), derived
    members = {"_arranged": arranged, "_transformed": transformed}
    weight.__setstate__({"shape": shape, "matrix": matrix, "algorithm": algorithm, **members})
    return parts(weight)


def parts(weight: PackedConv) -> Parts:
    """What a `Conv` takes of it."""
    return weight.matrix, weight._arranged, weight._transformed


def _in_panels(
    known: Packed | None, shape: Shape, layout: Panels, make: Callable[[], Array]
) -> Packed:
    header = Header(shape, layout, None, "rhs", "exact")
    if known and known._header == header:
        return known
    values = make()
    return Packed(storage.write_panels(header, values, plain_factor(values, "rhs")), header)
