"""`matmul`. A call that looks like an earlier one goes straight to that one's job."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from matmill.arguments import NotYet, is_lazy
from matmill.cpu.runtime.fingerprint import fingerprinter
from matmill.cpu.runtime.memory import this_thread
from matmill.cpu.runtime.threads import get_num_threads
from matmill.ops.launch import shortcuts
from matmill.ops.product_call import Call
from matmill.weights.packed import Packed

#: Options of these types cannot change, and so may be known by their addresses.
_UNCHANGING = (type(None), int, np.integer, str, type, np.dtype)
_empty = np.empty


def matmul(
    a: Any,
    b: Any,
    /,
    out: Any = None,
    *,
    dtype: DTypeLike | None = None,
    bias: Any = None,
    activation: str | None = None,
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
    b_key = b_memory = b
    if type(b) is Packed:
        b_key, b_memory = b._key, b._bytes
    threads = get_num_threads()
    key = _fingerprint(a, b_key, out, dtype, bias, activation, a_zero_point, b_zero_point, threads)
    if shortcut := shortcuts.get(key):
        shape, result_type, run, job, zero_points, _ = shortcut
        result = _empty(shape, result_type)
        if bias is not None:
            run(job, this_thread.scratch, a, b_memory, result, bias, *zero_points)
        elif zero_points:
            run(job, this_thread.scratch, a, b_memory, result, *zero_points)
        else:
            run(job, this_thread.scratch, a, b_memory, result)
        return result if shape else result[()]

    if is_lazy(a) or is_lazy(b):
        from matmill.frontends.dask import lazy_matmul

        return lazy_matmul(a, b, out, dtype, activation, bias, a_zero_point, b_zero_point)
    try:
        call = Call.of(a, b, out, dtype, bias, activation, a_zero_point, b_zero_point)
    except NotYet as signal:
        points = {"a_zero_point": a_zero_point, "b_zero_point": b_zero_point}
        options = {"dtype": dtype, "bias": bias, "activation": activation, **points}
        return signal.value.defer(matmul, a, b, out=out, **options)
    shape, result_type, launch = call.prepared()
    if launch and out is None and call.a is a and call.b is b and call.extras.get("bias") is bias:
        held = (
            b_key if type(b) is Packed else None,
            dtype,
            activation,
            a_zero_point,
            b_zero_point,
            threads,
        )
        if type(a) is np.ndarray and all(isinstance(x, _UNCHANGING) for x in held):
            zero_points = [x for name, x in call.extras.items() if name != "bias"]
            shortcuts.remember(key, (shape, result_type, launch.run, launch.job, zero_points, held))
    result = call.run(shape, result_type, launch)
    return out if out is not None else result if shape else result[()]


def _fingerprint(*objects: Any) -> bytes:
    """Compiles the builtin, which then takes this function's place."""
    globals()["_fingerprint"] = fingerprinter()
    return _fingerprint(*objects)
