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
from matmill.compiler.ops import attention, elementwise, indexing, packed_joins
from matmill.compiler.ops import normalization as row_nodes
from matmill.expr.functions import FUNCTIONS
from matmill.frontends.numpy import arithmetic, arranging, multiplying, outs, packed, reducing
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
_REDUCTIONS: dict[np.ufunc, Any] = {
    **{np.add: np.sum, np.maximum: np.max, np.minimum: np.min},
    **{np.logical_or: np.any, np.logical_and: np.all},
}
_VIEWS = "transpose swapaxes moveaxis squeeze expand_dims broadcast_to matrix_transpose unstack"
_SPLITS = "split array_split hsplit vsplit"
#: They change an array, or write a file, without minding that it is read-only.
_EFFECTS = ("at", "setflags", "resize", "tofile", "dump")
_SYMBOLS = {"getitem": "indexing", "setitem": "a store by index"}


class Rule(NamedTuple):
    #: Takes the graph, and then the call's arguments with tensors for arrays.
    build: Callable[..., Any]
    #: The arguments, by place or name, in which a scalar is only an operand. None for all.
    operands: Collection[int | str] | None = ()
    #: Whether the arrays that the body made are numbers that shape the result.
    takes_lists: bool = False

    def is_free(self, argument: int | str) -> bool:
        return self.operands is None or argument in self.operands


@cache
def _rules() -> dict[Any, Rule]:
    rules: dict[Any, Rule] = {
        operator.pow: Rule(partial(arithmetic.power, operator.pow), [0]),
        operator.ipow: Rule(partial(arithmetic.in_place, partial(arithmetic.power, operator.pow))),
        np.where: Rule(elementwise.where, None),
        activations.apply: Rule(arithmetic.primitive, None),
        quantized.rescale: Rule(arithmetic.rescale, None),
        operator.getitem: Rule(indexing.get_item),
        operator.setitem: Rule(arranging.set_item, [2]),
        np.ndarray.fill: Rule(arranging.fill, [1]),
        TRANSPOSED: Rule(arranging.reversed_axes),
        MATRICES_TRANSPOSED: Rule(partial(arranging.view, MATRICES_TRANSPOSED)),
        **dict.fromkeys((REAL, np.real), Rule(partial(arithmetic.part, "real"))),
        **dict.fromkeys((IMAG, np.imag), Rule(partial(arithmetic.part, "imag"))),
        np.reshape: Rule(arranging.reshape_function),
        np.ndarray.reshape: Rule(arranging.reshape),
        np.ndarray.flatten: Rule(arranging.flatten),
        np.ndarray.copy: Rule(partial(arranging.copy, "C")),
        **dict.fromkeys((np.copy, copy.copy, copy.deepcopy), Rule(partial(arranging.copy, "K"))),
        sliding_window_view: Rule(arranging.windows),
        np.flip: Rule(arranging.flip),
        np.concatenate: Rule(arranging.concatenate),
        np.stack: Rule(arranging.stack),
        np.hstack: Rule(arranging.hstack),
        np.vstack: Rule(arranging.vstack),
        np.pad: Rule(arranging.pad, ["constant_values"], takes_lists=True),
        np.zeros_like: Rule(partial(arranging.filled_with, 0)),
        np.ones_like: Rule(partial(arranging.filled_with, 1)),
        np.empty_like: Rule(partial(arranging.filled_with, None)),
        np.full_like: Rule(arranging.full_like, [1]),
        np.copyto: Rule(arranging.numpy_copyto),
        permute.copyto: Rule(arranging.copyto),
        permute.permute: Rule(arranging.permute),
        outs.deliver: Rule(outs.deliver_in_graph),
        Packed.__getitem__: Rule(packed.get_item, [1]),
        joins.concatenate: Rule(packed_joins.concatenate),
        Packed.channels: Rule(arranging.channels),
        channels.channels: Rule(arranging.channels),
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
        rows.softmax: Rule(row_nodes.softmax),
        rows.layer_norm: Rule(row_nodes.layer_norm, None),
        rows.rms_norm: Rule(row_nodes.rms_norm, None),
        rows.topk: Rule(row_nodes.topk),
        rows.attention: Rule(attention.attention, ["scale", "lengths"]),
        np.linalg.norm: Rule(reducing.norm),
        np.linalg.vector_norm: Rule(reducing.vector_norm),
    }
    for name in FUNCTIONS:
        if isinstance(ufunc := getattr(np, name, None), np.ufunc):
            rules[ufunc] = Rule(partial(arithmetic.ufunc, ufunc), None)
    rules[np.power] = Rule(partial(arithmetic.power, np.power), [0])
    for name, ufunc in _UFUNCS.items():
        rules[getattr(operator, f"__{name}__")] = rules[ufunc]
        if in_place := getattr(operator, f"__i{name}__", None):
            rules[in_place] = Rule(partial(arithmetic.in_place, rules[ufunc].build), None)
    owner: Any
    for owner in (np, np.ndarray):
        for name in f"{_VIEWS} {_SPLITS}".split():
            if function := getattr(owner, name, None):
                rules[function] = Rule(
                    partial(arranging.view, function), takes_lists=name in _SPLITS
                )
        rules[owner.astype] = Rule(arithmetic.astype)
        rules[owner.round] = rules[np.around] = Rule(arithmetic.round)
        rules[owner.ravel] = Rule(arranging.ravel)
        rules[owner.take] = Rule(arranging.take)
        rules[owner.dot] = Rule(multiplying.dot)
    for owner in (np, np.ndarray, np.generic):
        rules[owner.clip] = Rule(arithmetic.clip, None)
        rules[owner.sum], rules[owner.mean] = Rule(reducing.total), Rule(reducing.mean)
        for like in (np.var, np.std):
            rules[getattr(owner, like.__name__)] = Rule(partial(reducing.spread, like))
        for test in (np.any, np.all):
            rules[getattr(owner, test.__name__)] = Rule(partial(reducing.truth, test))
        for name in ("max", "min"):
            rules[getattr(owner, name)] = Rule(partial(reducing.extreme, name))
            rules[getattr(owner, f"arg{name}")] = Rule(partial(reducing.place, f"arg{name}"))
    for owner in (np.ndarray, np.generic):
        rules[owner.conj] = rules[owner.conjugate] = Rule(arithmetic.conjugate)
    rules[np.amax], rules[np.amin] = rules[np.max], rules[np.min]
    for ufunc, function in _REDUCTIONS.items():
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
