"""`matmul`. A call that looks like an earlier one goes straight to that one's program."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import DTypeLike

from matmill import hooks
from matmill.arguments import NotYet, as_array, as_output, is_lazy
from matmill.compiler.buffers import BufferGraph
from matmill.compiler.builder import Builder
from matmill.compiler.ops import products
from matmill.cpu.runtime.memory import this_thread
from matmill.cpu.runtime.threads import get_num_threads
from matmill.formats.catalog import has_scales
from matmill.formats.elements import Array, DType
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.ir.product_types import as_zero_point, check_activation
from matmill.layout.axes import Shape
from matmill.program import cache, natives
from matmill.program.calls import Report, keys_of, prepared, report
from matmill.program.drafts import Request
from matmill.program.executable import Call
from matmill.program.families import argument_type
from matmill.typing import Activation, ArrayLike, Lazy
from matmill.weights.packed import Operand, Packed, as_operand

#: Options of these types cannot change, and so may be known by their addresses.
_UNCHANGING = (type(None), int, np.integer, str, type, np.dtype)

_EXTRAS = ("bias", "a_zero_point", "b_zero_point")
_empty, _calls, _tick = np.empty, cache.entries, cache.tick


class _Shortcut(cache.Entry):
    """A cached call that needs no checks and no arena, keyed by a fingerprint of its arguments."""

    __slots__ = ("parts",)

    def __init__(self, call: Call, zero_points: tuple[Any, ...], held: tuple[Any, ...]) -> None:
        super().__init__((call, held), call.executable.nbytes)
        ((_, shape, dtype),) = call.executable.allocations
        self.parts = (call.sizes[shape], dtype, call.executable.execute, call.code, *zero_points)


class _Options(TypedDict, total=False):
    dtype: DTypeLike | None
    bias: ArrayLike | None
    activation: Activation | None
    a_zero_point: ArrayLike | None
    b_zero_point: ArrayLike | None


@overload
def matmul(a: Lazy, b: ArrayLike | Packed, /, **options: Unpack[_Options]) -> Any: ...
@overload
def matmul(a: ArrayLike | Packed, b: Lazy, /, **options: Unpack[_Options]) -> Any: ...
@overload
def matmul(
    a: ArrayLike | Packed,
    b: ArrayLike | Packed,
    /,
    out: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    bias: ArrayLike | None = None,
    activation: Activation | None = None,
    a_zero_point: ArrayLike | None = None,
    b_zero_point: ArrayLike | None = None,
) -> Array: ...
def matmul(
    a: Any,
    b: Any,
    /,
    out: Any = None,
    *,
    dtype: DTypeLike | None = None,
    bias: Any = None,
    activation: Activation | None = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
) -> Any:
    """`activation((a - a_zero_point) @ (b - b_zero_point) + bias)`, shaped as by `np.matmul`.

    Args:
        a, b: Arrays of any strides, or `Packed` operands. With a Dask array the result is lazy.
        out: Where to store the result. It may overlap the inputs.
        dtype: The result's type. By default it is `out`'s, or else NumPy's choice, except that
            8-bit integers give int32 when one is packed or has a zero point. Sums are taken in
            the widest type involved, at least 32 bits, and converted once. Integers wrap.
        bias: Added to the product, against which it broadcasts.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
        a_zero_point: For an integer `a`: a scalar, or shape (m,) or (..., m, 1).
        b_zero_point: For an integer `b`: a scalar, or shape (n,) or (..., 1, n).
    """
    # A call with the very layouts and options of an earlier one takes this shortcut. It is the
    # whole cost of a small product.
    threads = get_num_threads()
    key = natives.fingerprint(
        a, b, out, dtype, bias, activation, a_zero_point, b_zero_point, threads
    )
    if shortcut := _calls.get(key):
        shortcut.stamp = _tick()
        shape, result_type, execute, code, a_points, b_points = shortcut.parts
        result = _empty(shape, result_type)
        execute(code, this_thread.scratch, a, b, None, bias, a_points, b_points, result)
        return result if shape else result[()]

    if is_lazy(a) or is_lazy(b):
        return hooks.lazy_matmul(a, b, out, dtype, activation, bias, a_zero_point, b_zero_point)
    try:
        request = matmul_request(a, b, out, dtype, bias, activation, a_zero_point, b_zero_point)
    except NotYet as signal:
        points = {"a_zero_point": a_zero_point, "b_zero_point": b_zero_point}
        named = {"dtype": dtype, "bias": bias, "activation": activation, **points}
        return signal.value.__matmill_defer__(matmul, a, b, out=out, **named)
    call, arguments = prepared(*request), request.arguments
    if call is None:
        result = _with_numpy(request)
        return result[()] if out is None else out
    is_as_given = arguments[0] is a and arguments[1] is b
    if out is None and is_as_given and len(call.executable.allocations) == 1:
        options = dtype, activation, a_zero_point, b_zero_point, threads
        if arguments[3] is bias and all(isinstance(x, _UNCHANGING) for x in options):
            held = *options, *keys_of(arguments)
            cache.remember(key, _Shortcut(call, tuple(arguments[4:]), held))
    (result,) = call.run(call.bind(arguments))
    return result if out is None else out


def matmul_request(
    a: Any,
    b: Any,
    /,
    out: Any = None,
    dtype: Any = None,
    bias: Any = None,
    activation: str | None = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
) -> Request:
    """Check a call. The request's arrays are a, b, out, the bias and the zero points."""
    a, b = as_operands(a, b)
    if activation is not None:
        check_activation("matmul", activation)
    arguments = (
        a,
        b,
        None if out is None else as_output("matmul", out),
        None if bias is None else as_array(bias),
        None if a_zero_point is None else as_zero_point("a_zero_point", a_zero_point, a.dtype),
        None if b_zero_point is None else as_zero_point("b_zero_point", b_zero_point, b.dtype),
    )
    return Request(_build, (() if dtype is None else (np.dtype(dtype),), activation), arguments)


def as_operands(a: Any, b: Any) -> tuple[Operand, Operand]:
    """If both are packed and cannot be multiplied so, one is unpacked."""
    if type(a) is type(b) is Packed and products.must_unpack_one(a._header, b._header):
        return (a.unpack(), b) if has_scales(b.format) else (a, b.unpack())
    return as_operand(a), as_operand(b)


def checked_result(request: Request) -> tuple[Shape, DType]:
    """The shape and type of the result, even for a product that has no kernels."""
    dtype, activation = request.options
    a, b, out, *given = tensors_of(request.arguments)
    extras = {name: x for name, x in zip(_EXTRAS, given, strict=True) if x is not None}
    if "a_zero_point" in extras:
        extras["a_zero_point"] = products.as_column(extras["a_zero_point"])
    asked = dtype[0] if dtype else None
    frame, result = products.checked_product(a, b, out, asked, activation, extras)
    return frame.shape, result


def describe_matmul(*arguments: Any, **options: Any) -> tuple[str, list[Report]]:
    request = matmul_request(*arguments, **options)
    (shape, dtype), (a, b, out, *extras) = checked_result(request), request.arguments
    title = f"matmul: {a.dtype} {a.shape} @ {b.dtype} {b.shape} -> {dtype} {shape}"
    try:
        steps = report(request)
    except Unsupported:
        return title, [Report(["handed to NumPy"])]
    inputs = [x for x in (a, b, *extras) if type(x) is np.ndarray]
    if out is not None and steps.steps[1:] and any(np.may_share_memory(out, x) for x in inputs):
        title += ", through a temporary, since out overlaps an input"
    return title, [steps]


def _build(ir: Builder, values: list[Any], dtype: Any, activation: str | None) -> list[Value]:
    result = ir.add(op.MatMul(dtype[0] if dtype else None, activation), *values)
    return [values[2] or result.as_returned()]


def tensors_of(arguments: Sequence[Any]) -> list[Any]:
    """The arguments as tensors, to check their shapes and types without a program."""
    buffers, types = BufferGraph(len(arguments)), map(argument_type, arguments)
    return [x and buffers.input(number, x) for number, x in enumerate(types)]


def _with_numpy(request: Request) -> Array:
    (shape, dtype), (a, b, out, bias, *_) = checked_result(request), request.arguments
    result = np.empty(shape, dtype)
    if result.size:
        arrays = [x.unpack() if type(x) is Packed else x for x in (a, b)]
        natural = np.matmul.resolve_dtypes((arrays[0].dtype, arrays[1].dtype, None))[2]
        widest = np.promote_types(natural, np.float32 if dtype.kind == "V" else dtype)
        product = np.matmul(*arrays, dtype=widest)
        result[...] = product if bias is None else product + bias
    if out is not None:
        out[...] = result
    return result
