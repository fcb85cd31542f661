"""The table of lowerings for NumPy. A lowering raises `Unsupported` for a form that it lacks."""

import copy
import operator
import sys
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from matmill.api import activations, channels, conv, einsum, matmul, permute, quantized, rows
from matmill.expr.functions import FUNCTIONS
from matmill.formats.elements import DTYPES
from matmill.frontends.numpy import (
    arithmetic,
    arranging,
    creating,
    decompositions,
    indexing,
    multiplying,
    ordering,
    outs,
    reducing,
    trust,
)
from matmill.frontends.numpy.decompositions import primitives
from matmill.frontends.numpy.interception import is_of_math
from matmill.frontends.numpy.pytrees import Arguments, Options, leaves
from matmill.frontends.numpy.recording import Use
from matmill.frontends.numpy.tracers import BINARY, IMAG, MATRICES_TRANSPOSED, REAL, TRANSPOSED
from matmill.weights.packed import Packed

_UFUNCS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "lshift": np.left_shift, "rshift": np.right_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
_REDUCTIONS: dict[Callable[..., Any], str] = {
    reducing.sum_mean: "sum prod mean",
    reducing.var_std: "var std",
    reducing.max_min_any_all: "max min any all",
    reducing.argmax_argmin: "argmax argmin",
}
_REDUCE_METHODS: dict[np.ufunc, Any] = {
    **{np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min},
    **{np.logical_or: np.any, np.logical_and: np.all},
}
_ACCUMULATING = (np.add, np.multiply, np.maximum, np.minimum, np.logaddexp)
_SCATTERING = (np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.bitwise_or)
#: They store into their first argument.
_WRITING = {
    *(getattr(operator, f"__i{name}__") for name in BINARY.split()),
    *(operator.setitem, np.copyto, permute.copyto, np.put_along_axis, np.fill_diagonal),
    *(np.ndarray.fill, np.ndarray.sort, primitives.writeable_diagonal),
    *(ufunc.at for ufunc in _SCATTERING),
}
_PERMUTATIONS = "transpose swapaxes moveaxis matrix_transpose"
#: They change an array, or write a file, without minding that it is read-only.
_EFFECTS = ("at", "setflags", "resize", "tofile", "dump")
_SYMBOLS = {"getitem": "indexing", "setitem": "a store by index"}


class Lowering(NamedTuple):
    #: Takes the builder, and then the call's arguments with values for arrays.
    build: Callable[..., Any]
    #: The arguments, by place or name, in which a scalar is only an operand. None for all.
    operands: Collection[int | str] | None = ()
    #: Those whose integers are sizes. A trace is tied to any other scalar.
    sizes: Collection[int | str] | None = ()
    #: Whether the arrays that the body made are numbers that shape the result.
    takes_lists: bool = False
    #: Whether its second argument is an exponent, most of which are only operands.
    has_exponent: bool = False
    #: Whether its operands may be in lists.
    nests: bool = False

    def use_of(self, argument: int | str, is_nested: bool) -> Use:
        if (self.nests or not is_nested) and (self.operands is None or argument in self.operands):
            return "operand"
        return "size" if self.sizes is None or argument in self.sizes else "constant"


@cache
def _lowerings() -> dict[Any, Lowering]:
    table: dict[Any, Lowering] = {
        operator.pow: Lowering(partial(arithmetic.power, operator.pow), [0], has_exponent=True),
        operator.ipow: Lowering(
            partial(arithmetic.in_place, partial(arithmetic.power, operator.pow)), has_exponent=True
        ),
        np.where: Lowering(arithmetic.choose, None),
        activations.apply: Lowering(activations.add_function, None),
        quantized.rescale: Lowering(arithmetic.rescale, None),
        operator.getitem: Lowering(indexing.get_item, sizes=[1]),
        operator.setitem: Lowering(indexing.set_item, [2], sizes=[1], nests=True),
        np.ndarray.fill: Lowering(arranging.fill, [1]),
        TRANSPOSED: Lowering(arranging.reversed_axes),
        MATRICES_TRANSPOSED: Lowering(partial(arranging.permuted, MATRICES_TRANSPOSED)),
        **dict.fromkeys((REAL, np.real), Lowering(partial(arithmetic.part, "real"))),
        **dict.fromkeys((IMAG, np.imag), Lowering(partial(arithmetic.part, "imag"))),
        np.reshape: Lowering(arranging.reshape_function, sizes=None),
        np.ndarray.reshape: Lowering(arranging.reshape, sizes=None),
        np.ndarray.flatten: Lowering(arranging.flatten),
        np.ndarray.copy: Lowering(partial(arranging.copy, "C")),
        **dict.fromkeys(
            (np.copy, copy.copy, copy.deepcopy), Lowering(partial(arranging.copy, "K"))
        ),
        sliding_window_view: Lowering(arranging.windows, sizes=[1, "window_shape"]),
        np.broadcast_to: Lowering(arranging.broadcast_to, sizes=None),
        np.expand_dims: Lowering(arranging.expand_dims),
        np.flip: Lowering(arranging.flip),
        np.tile: Lowering(arranging.tile, [0], [1, "reps"], nests=True),
        np.roll: Lowering(arranging.roll, sizes=[1, "shift"]),
        np.tril: Lowering(partial(arranging.triangle, True), sizes=[1, "k"]),
        np.triu: Lowering(partial(arranging.triangle, False), sizes=[1, "k"]),
        primitives.writeable_diagonal: Lowering(arranging.writeable_diagonal),
        primitives.select: Lowering(indexing.select, sizes=[2]),
        primitives.refuse_if: Lowering(indexing.refuse_if, [0]),
        np.take_along_axis: Lowering(indexing.take_along_axis),
        np.put_along_axis: Lowering(indexing.put_along_axis, [2, "values"]),
        np.zeros: Lowering(partial(creating.filled_with, 0), sizes=None),
        np.ones: Lowering(partial(creating.filled_with, 1), sizes=None),
        np.empty: Lowering(partial(creating.filled_with, None), sizes=None),
        np.full: Lowering(creating.full, [1, "fill_value"], None),
        np.arange: Lowering(creating.arange, sizes=None),
        np.linspace: Lowering(creating.linspace, [0, 1], None),
        np.eye: Lowering(creating.eye, sizes=None),
        np.identity: Lowering(creating.identity, sizes=None),
        np.array: Lowering(creating.array, [0], nests=True),
        **dict.fromkeys((np.asarray, np.asanyarray), Lowering(creating.asarray, [0], nests=True)),
        np.ascontiguousarray: Lowering(creating.ascontiguousarray, [0], nests=True),
        np.generic.astype: Lowering(arithmetic.scalar_astype),
        max: Lowering(partial(arithmetic.larger_or_smaller, np.greater), None),
        min: Lowering(partial(arithmetic.larger_or_smaller, np.less), None),
        np.sort: Lowering(ordering.sort),
        np.ndarray.sort: Lowering(ordering.sort_in_place),
        np.pad: Lowering(arranging.pad, ["constant_values"], [1, "pad_width"], takes_lists=True),
        np.zeros_like: Lowering(partial(arranging.filled_with, 0)),
        np.ones_like: Lowering(partial(arranging.filled_with, 1)),
        np.empty_like: Lowering(partial(arranging.filled_with, None)),
        np.full_like: Lowering(arranging.full_like, [1]),
        np.copyto: Lowering(partial(arranging.copyto, True)),
        permute.copyto: Lowering(partial(arranging.copyto, False)),
        permute.permute: Lowering(arranging.permute),
        outs.deliver: Lowering(outs.deliver_in_graph),
        Packed.__getitem__: Lowering(arranging.packed_item, [1], sizes=[1]),
        channels.concatenate: Lowering(arranging.concatenate_packed),
        Packed.channels: Lowering(arranging.channels, sizes=[1]),
        channels.channels: Lowering(arranging.channels, sizes=[1]),
        operator.matmul: Lowering(multiplying.numpy_matmul),
        operator.imatmul: Lowering(multiplying.in_place),
        np.matmul: Lowering(multiplying.numpy_matmul),
        np.outer: Lowering(multiplying.outer),
        np.vdot: Lowering(multiplying.vdot),
        np.einsum: Lowering(multiplying.numpy_einsum),
        np.tensordot: Lowering(multiplying.numpy_tensordot),
        matmul.matmul: Lowering(multiplying.matmul, None),
        einsum.einsum: Lowering(multiplying.einsum),
        einsum.tensordot: Lowering(multiplying.tensordot),
        conv.convolution: Lowering(multiplying.conv),
        rows.softmax: Lowering(reducing.softmax),
        rows.layer_norm: Lowering(reducing.layer_norm, None),
        rows.rms_norm: Lowering(reducing.rms_norm, None),
        rows.topk: Lowering(reducing.topk),
        rows.attention: Lowering(multiplying.attention, ["scale", "lengths"]),
        np.linalg.norm: Lowering(reducing.norm),
        np.linalg.vector_norm: Lowering(reducing.vector_norm),
    }
    for name in FUNCTIONS:
        if isinstance(ufunc := getattr(np, name, None), np.ufunc):
            table[ufunc] = Lowering(partial(arithmetic.ufunc, ufunc), None, nests=True)
            if ufunc.nin == 2:
                table[ufunc.outer] = Lowering(partial(arithmetic.outer, ufunc), None)
    for ufunc in _ACCUMULATING:
        table[ufunc.accumulate] = Lowering(partial(ordering.accumulate, ufunc))
    for ufunc in _SCATTERING:
        table[ufunc.at] = Lowering(partial(indexing.at, ufunc), [2], sizes=[1])
    for name in ("concatenate", "stack", "hstack", "vstack"):
        table[getattr(np, name)] = Lowering(getattr(arranging, name), [0], nests=True)
    for dtype in DTYPES.values():
        table[dtype.type] = Lowering(partial(creating.scalar_type, dtype.type))
    del table[np.power.outer]
    table[np.power] = Lowering(partial(arithmetic.power, np.power), [0], has_exponent=True)
    for name, ufunc in _UFUNCS.items():
        table[getattr(operator, f"__{name}__")] = table[ufunc]
        if in_place := getattr(operator, f"__i{name}__", None):
            table[in_place] = Lowering(partial(arithmetic.in_place, table[ufunc].build), None)
    for name in ("split", "array_split", "hsplit", "vsplit", "unstack"):
        if function := getattr(np, name, None):
            table[function] = Lowering(getattr(arranging, name), sizes=[1], takes_lists=True)
    owner: Any
    for owner in (np, np.ndarray):
        for name in _PERMUTATIONS.split():
            if function := getattr(owner, name, None):
                table[function] = Lowering(partial(arranging.permuted, function), takes_lists=True)
        table[owner.squeeze] = Lowering(arranging.squeeze)
        table[owner.astype] = Lowering(arithmetic.astype)
        table[owner.ravel] = Lowering(arranging.ravel)
        table[owner.take] = Lowering(indexing.take, sizes=[1])
        table[owner.dot] = Lowering(multiplying.dot)
        table[owner.repeat] = Lowering(arranging.repeat, [0], [1, "repeats"])
        table[owner.diagonal] = Lowering(arranging.diagonal, sizes=[1, "offset"])
        table[owner.cumsum] = Lowering(partial(ordering.cumulative, np.add))
        table[owner.cumprod] = Lowering(partial(ordering.cumulative, np.multiply))
        table[owner.argsort] = Lowering(ordering.argsort)
        table[owner.searchsorted] = Lowering(ordering.searchsorted, [1])
    for owner in (np, np.ndarray, np.generic):
        table[owner.clip] = Lowering(arithmetic.clip, None)
        table[owner.round] = table[np.around] = Lowering(arithmetic.round)
        for lowering, names in _REDUCTIONS.items():
            for name in names.split():
                table[getattr(owner, name)] = Lowering(partial(lowering, name), [0], nests=True)
                if "arg" not in name and (skipping := getattr(np, f"nan{name}", None)):
                    table[skipping] = Lowering(partial(lowering, f"nan{name}"))
    for owner in (np.ndarray, np.generic):
        table[owner.conj] = table[owner.conjugate] = Lowering(arithmetic.conjugate)
    table[np.amax], table[np.amin] = table[np.max], table[np.min]
    for ufunc, function in _REDUCE_METHODS.items():
        table[ufunc.reduce] = Lowering(partial(reducing.reduce, table[function].build))
    table[np.logaddexp.reduce] = Lowering(partial(reducing.reduce, reducing.logsumexp))
    return table


@cache
def _of_scipy(special: Any) -> dict[Any, Lowering]:
    ufuncs = special.expit, special.erf, special.erfc, special.ndtr
    return {
        **{ufunc: Lowering(partial(arithmetic.ufunc, ufunc), None) for ufunc in ufuncs},
        special.softmax: Lowering(partial(reducing.scipy_softmax, False)),
        special.log_softmax: Lowering(partial(reducing.scipy_softmax, True)),
        special.logsumexp: Lowering(reducing.logsumexp, [0], nests=True),
    }


def find(function: Callable[..., Any], arguments: Arguments, options: Options) -> Lowering | None:
    is_part = function is operator.getitem and isinstance(arguments[0], Packed)
    lowering = _lowerings().get(Packed.__getitem__ if is_part else function)
    if not lowering and (special := sys.modules.get("scipy.special")):
        lowering = _of_scipy(special).get(function)
    is_fit = lowering and decompositions.accepts(lowering.build, 1 + len(arguments), *options)
    return lowering if is_fit else None


def is_arithmetic(function: Callable[..., Any]) -> bool:
    """Whether it is an operator or a ufunc."""
    return getattr(function, "__module__", None) == "_operator" or isinstance(function, np.ufunc)


def gives_numbers(function: Callable[..., Any]) -> bool:
    """Whether it makes numbers of numbers, and changes nothing."""
    is_type = type(function) is type and trust.is_scalar_type(function)
    is_known = function in (round, min, max, divmod, pow, np.clip, np.round, np.generic.item)
    is_of_a_library = is_of_math(function) or trust.is_of_scipy(function)
    return is_type or is_known or is_of_a_library or is_arithmetic(function)


def takes_any_array(function: Callable[..., Any], arguments: Arguments) -> bool:
    """Whether it is one of matmill's, which read another library's array as an ndarray."""
    if function is operator.matmul:
        return any(isinstance(x, Packed) for x in arguments)
    return (getattr(function, "__module__", None) or "").partition(".")[0] == "matmill"


def has_effects(function: Callable[..., Any], options: Options) -> bool:
    overwrites = any(x for name, x in options.items() if name.startswith("overwrite"))
    return overwrites or (name_of(function) in _EFFECTS and function is not np.resize)


def destinations(function: Callable[..., Any], arguments: Arguments, options: Options) -> list[Any]:
    """The arguments into which a call that has a lowering would store."""
    if function is outs.deliver:
        return leaves(arguments[1])
    given = arguments[2:3] if function in (np.matmul, matmul.matmul) else ()
    return leaves(arguments[:1] if function in _WRITING else (options.get("out"), given))


def name_of(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", None) or repr(function).partition(".")[2]
    return _SYMBOLS.get(name, name)
