"""Which calls become nodes. A rule raises `Unsupported` for a form that it does not know."""

import copy
import inspect
import math
import operator
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from matmill.api import activations, channels, conv, einsum, joins, matmul, permute, quantized, rows
from matmill.expr.functions import FUNCTIONS
from matmill.frontends.numpy import arithmetic, arranging, multiplying, outs, reducing
from matmill.frontends.numpy.open_subgraph import Use
from matmill.frontends.numpy.stand_ins import IMAG, MATRICES_TRANSPOSED, REAL, TRANSPOSED
from matmill.frontends.numpy.trees import leaves
from matmill.weights.packed import Packed

_UFUNCS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "lshift": np.left_shift, "rshift": np.right_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
_REDUCTIONS: dict[Callable[..., Any], str] = {
    reducing.sum_mean: "sum mean",
    reducing.var_std: "var std",
    reducing.max_min_any_all: "max min any all",
    reducing.argmax_argmin: "argmax argmin",
}
_REDUCE_METHODS: dict[np.ufunc, Any] = {
    **{np.add: np.sum, np.maximum: np.max, np.minimum: np.min},
    **{np.logical_or: np.any, np.logical_and: np.all},
}
_PERMUTATIONS = "transpose swapaxes moveaxis matrix_transpose"
#: They change an array, or write a file, without minding that it is read-only.
_EFFECTS = ("at", "setflags", "resize", "tofile", "dump")
_SYMBOLS = {"getitem": "indexing", "setitem": "a store by index"}


class Rule(NamedTuple):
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

    def use_of(self, argument: int | str, is_nested: bool) -> Use:
        if not is_nested and (self.operands is None or argument in self.operands):
            return "operand"
        return "size" if self.sizes is None or argument in self.sizes else "constant"


@cache
def _rules() -> dict[Any, Rule]:
    rules: dict[Any, Rule] = {
        operator.pow: Rule(partial(arithmetic.power, operator.pow), [0], has_exponent=True),
        operator.ipow: Rule(
            partial(arithmetic.in_place, partial(arithmetic.power, operator.pow)), has_exponent=True
        ),
        np.where: Rule(arithmetic.where, None),
        activations.apply: Rule(activations.add_function, None),
        quantized.rescale: Rule(arithmetic.rescale, None),
        operator.getitem: Rule(arranging.get_item, sizes=[1]),
        operator.setitem: Rule(arranging.set_item, [2], sizes=[1]),
        np.ndarray.fill: Rule(arranging.fill, [1]),
        TRANSPOSED: Rule(arranging.reversed_axes),
        MATRICES_TRANSPOSED: Rule(partial(arranging.permuted, MATRICES_TRANSPOSED)),
        **dict.fromkeys((REAL, np.real), Rule(partial(arithmetic.part, "real"))),
        **dict.fromkeys((IMAG, np.imag), Rule(partial(arithmetic.part, "imag"))),
        np.reshape: Rule(arranging.reshape_function, sizes=None),
        np.ndarray.reshape: Rule(arranging.reshape, sizes=None),
        np.ndarray.flatten: Rule(arranging.flatten),
        np.ndarray.copy: Rule(partial(arranging.copy, "C")),
        **dict.fromkeys((np.copy, copy.copy, copy.deepcopy), Rule(partial(arranging.copy, "K"))),
        sliding_window_view: Rule(arranging.windows, sizes=[1, "window_shape"]),
        np.broadcast_to: Rule(arranging.broadcast_to, sizes=None),
        np.expand_dims: Rule(arranging.expand_dims),
        np.flip: Rule(arranging.flip),
        np.concatenate: Rule(arranging.concatenate),
        np.stack: Rule(arranging.stack),
        np.hstack: Rule(arranging.hstack),
        np.vstack: Rule(arranging.vstack),
        np.pad: Rule(arranging.pad, ["constant_values"], [1, "pad_width"], takes_lists=True),
        np.zeros_like: Rule(partial(arranging.filled_with, 0)),
        np.ones_like: Rule(partial(arranging.filled_with, 1)),
        np.empty_like: Rule(partial(arranging.filled_with, None)),
        np.full_like: Rule(arranging.full_like, [1]),
        np.copyto: Rule(partial(arranging.copyto, True)),
        permute.copyto: Rule(partial(arranging.copyto, False)),
        permute.permute: Rule(arranging.permute),
        outs.deliver: Rule(outs.deliver_in_graph),
        Packed.__getitem__: Rule(arranging.packed_item, [1], sizes=[1]),
        joins.concatenate: Rule(arranging.concatenate_packed),
        Packed.channels: Rule(arranging.channels, sizes=[1]),
        channels.channels: Rule(arranging.channels, sizes=[1]),
        operator.matmul: Rule(multiplying.numpy_matmul),
        operator.imatmul: Rule(multiplying.in_place),
        np.matmul: Rule(multiplying.numpy_matmul),
        np.outer: Rule(multiplying.outer),
        np.vdot: Rule(multiplying.vdot),
        np.einsum: Rule(multiplying.numpy_einsum),
        np.tensordot: Rule(multiplying.numpy_tensordot),
        matmul.matmul: Rule(multiplying.matmul, None),
        einsum.einsum: Rule(multiplying.einsum),
        einsum.tensordot: Rule(multiplying.tensordot),
        conv.convolution: Rule(multiplying.conv),
        rows.softmax: Rule(reducing.softmax),
        rows.layer_norm: Rule(reducing.layer_norm, None),
        rows.rms_norm: Rule(reducing.rms_norm, None),
        rows.topk: Rule(reducing.topk),
        rows.attention: Rule(multiplying.attention, ["scale", "lengths"]),
        np.linalg.norm: Rule(reducing.norm),
        np.linalg.vector_norm: Rule(reducing.vector_norm),
    }
    for name in FUNCTIONS:
        if isinstance(ufunc := getattr(np, name, None), np.ufunc):
            rules[ufunc] = Rule(partial(arithmetic.ufunc, ufunc), None)
    rules[np.power] = Rule(partial(arithmetic.power, np.power), [0], has_exponent=True)
    for name, ufunc in _UFUNCS.items():
        rules[getattr(operator, f"__{name}__")] = rules[ufunc]
        if in_place := getattr(operator, f"__i{name}__", None):
            rules[in_place] = Rule(partial(arithmetic.in_place, rules[ufunc].build), None)
    for name in ("split", "array_split", "hsplit", "vsplit", "unstack"):
        if function := getattr(np, name, None):
            rules[function] = Rule(getattr(arranging, name), sizes=[1], takes_lists=True)
    owner: Any
    for owner in (np, np.ndarray):
        for name in _PERMUTATIONS.split():
            if function := getattr(owner, name, None):
                rules[function] = Rule(partial(arranging.permuted, function))
        rules[owner.squeeze] = Rule(arranging.squeeze)
        rules[owner.astype] = Rule(arithmetic.astype)
        rules[owner.round] = rules[np.around] = Rule(arithmetic.round)
        rules[owner.ravel] = Rule(arranging.ravel)
        rules[owner.take] = Rule(arranging.take, sizes=[1])
        rules[owner.dot] = Rule(multiplying.dot)
    for owner in (np, np.ndarray, np.generic):
        rules[owner.clip] = Rule(arithmetic.clip, None)
        for lowering, names in _REDUCTIONS.items():
            for name in names.split():
                rules[getattr(owner, name)] = Rule(partial(lowering, name))
    for owner in (np.ndarray, np.generic):
        rules[owner.conj] = rules[owner.conjugate] = Rule(arithmetic.conjugate)
    rules[np.amax], rules[np.amin] = rules[np.max], rules[np.min]
    for ufunc, function in _REDUCE_METHODS.items():
        rules[ufunc.reduce] = Rule(partial(reducing.reduce, rules[function].build))
    return rules


def find(
    function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Rule | None:
    is_part = function is operator.getitem and isinstance(arguments[0], Packed)
    rule = _rules().get(Packed.__getitem__ if is_part else function)
    return rule if rule and _accepts(rule.build, len(arguments), *options) else None


@cache
def _accepts(build: Callable[..., Any], count: int, *keywords: str) -> bool:
    try:
        inspect.signature(build).bind(*range(1 + count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def is_arithmetic(function: Callable[..., Any]) -> bool:
    """Whether it makes a number of numbers, and changes nothing."""
    is_operator = getattr(function, "__module__", None) == "_operator"
    return (
        is_operator
        or isinstance(function, np.ufunc)
        or function in (round, math.floor, math.ceil, math.trunc)
    )


def takes_any_array(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
    """Whether it is one of matmill's, which read another library's array as an ndarray."""
    if function is operator.matmul:
        return any(isinstance(x, Packed) for x in arguments)
    return (getattr(function, "__module__", None) or "").partition(".")[0] == "matmill"


def has_effects(function: Callable[..., Any]) -> bool:
    return name_of(function) in _EFFECTS and function is not np.resize


def destinations(
    function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> list[Any]:
    """The arguments into which a call that has a rule would store."""
    if function is outs.deliver:
        return leaves(arguments[1])
    return leaves(arguments[:1] if function in (np.copyto, permute.copyto) else options.get("out"))


def name_of(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", None) or repr(function).partition(".")[2]
    return _SYMBOLS.get(name, name)
