"""One call of `matmul`: its arguments checked, its plan looked up, and the plan run."""

from typing import Any, NamedTuple

import numpy as np

from matmill.arguments import as_array, as_output
from matmill.cpu.abi.job import FIRST_SLOT
from matmill.cpu.runtime.fingerprint import fingerprinter
from matmill.cpu.runtime.memory import this_thread
from matmill.cpu.runtime.threads import get_num_threads
from matmill.cpu.schedule.problem import Problem
from matmill.formats.elements import Array, DType
from matmill.graph.products import (
    Frame,
    Operand,
    as_operand,
    as_zero_point,
    check_extras,
    check_kind,
    has_kernels,
    must_unpack_one,
    product_frame,
    result_dtype,
    with_one_unpacked,
)
from matmill.layout.axes import Shape, broadcast_shapes, compact_strides
from matmill.layout.overlap import same_elements
from matmill.lower.product import Argument, Lowering
from matmill.ops.launch import Launch, prepared_calls
from matmill.weights.packed import Packed

_A, _B, _OUT, _EXTRAS = range(FIRST_SLOT, FIRST_SLOT + 4)


class Request(NamedTuple):
    """A checked call. It has no problem if the result is empty, or is NumPy's to compute."""

    shape: Shape
    dtype: DType
    problem: Problem | None


class Call(NamedTuple):
    """`matmul`'s arguments as our own types."""

    a: Operand
    b: Operand
    out: Array | None
    dtype: DType | None
    activation: str | None
    #: Those of the bias and the zero points that are given, by their parameters' names.
    extras: dict[str, Array]

    @classmethod
    def of(
        cls,
        a: Any,
        b: Any,
        /,
        out: Any = None,
        dtype: Any = None,
        bias: Any = None,
        activation: str | None = None,
        a_zero_point: Any = None,
        b_zero_point: Any = None,
    ) -> "Call":
        a, b = with_one_unpacked(a, b) if must_unpack_one(a, b) else (as_operand(a), as_operand(b))
        extras = {} if bias is None else {"bias": as_array(bias)}
        if a_zero_point is not None:
            extras["a_zero_point"] = as_zero_point("a_zero_point", a_zero_point, a.dtype)
        if b_zero_point is not None:
            extras["b_zero_point"] = as_zero_point("b_zero_point", b_zero_point, b.dtype)
        out = None if out is None else as_output("matmul", out)
        return cls(a, b, out, None if dtype is None else np.dtype(dtype), activation, extras)

    def prepared(self) -> tuple[Shape, DType, Launch | None]:
        a, b, out, dtype, activation, extras = self
        operands = (a._key if type(a) is Packed else a, b._key if type(b) is Packed else b)
        names = (
            *[x for x in operands if type(x) is str],
            *extras,
            activation,
            dtype is None or dtype,
        )
        key = (fingerprinter()(*operands, out, *extras.values()), *names, get_num_threads())
        prepared: tuple[Shape, DType, Launch | None] | None = prepared_calls.get(key)
        if prepared is None:
            shape, dtype, problem = self.checked()
            prepared = shape, dtype, Launch(problem, 3 + len(extras)) if problem else None
            prepared_calls.remember(key, prepared)
        return prepared

    def run(self, shape: Shape, dtype: DType, launch: Launch | None) -> Array:
        a, b, out, _, _, extras = self
        if out is not None and self.needs_temporary(dtype):
            temporary = self._replace(out=np.empty(shape, dtype))
            out[...] = temporary.run(*temporary.prepared())
            return out
        result = np.empty(shape, dtype) if out is None else out
        if launch:
            launch.run(
                launch.job, this_thread.scratch, _memory(a), _memory(b), result, *extras.values()
            )
        else:
            _with_numpy(a, b, result, extras.get("bias"))
        return result

    def needs_temporary(self, dtype: DType) -> bool:
        """Whether `out` has another type, or writing it could spoil an input still to be read."""
        a, b, out, _, _, extras = self
        if out is None:
            return False
        if (
            out.dtype != dtype
            or np.may_share_memory(out, _memory(a))
            or np.may_share_memory(out, _memory(b))
        ):
            return True
        return any(
            np.may_share_memory(out, x) and not same_elements(out, x) for x in extras.values()
        )

    def checked(self) -> Request:
        a, b, out, dtype, activation, extras = self
        frame, bias = _frame(a, b, out), extras.get("bias")
        check_extras(frame, {name: x.shape for name, x in extras.items()})
        asked = dtype if dtype is not None or out is None else out.dtype
        result = result_dtype(a, b, asked, bias, activation, len(extras) > (bias is not None))
        if out is not None:
            check_kind("matmul", "dtype", result, "out", out.dtype)
        if not (has_kernels(a, b, result, bias) and all(frame.shape)):
            return Request(frame.shape, result, None)

        lowering = Lowering(frame)
        given = {name: Argument(x, slot) for slot, (name, x) in enumerate(extras.items(), _EXTRAS)}
        value = lowering.matmul(Argument(a, _A), Argument(b, _B), result, activation, given)
        compact = out is None or out.dtype != result
        strides = (
            compact_strides(frame.shape, result.itemsize) if out is None or compact else out.strides
        )
        problem = lowering.problem([value], [frame.strided(result, strides, _OUT)])
        return Request(frame.shape, result, problem)


def _memory(operand: Operand) -> Array:
    return operand._bytes if isinstance(operand, Packed) else operand


def _frame(a: Operand, b: Operand, out: Array | None) -> Frame:
    frame = product_frame("matmul", a, b)
    if out is None:
        return frame
    core = len(frame.shape) - len(frame.full_shape[:-2])
    fits = out.shape[out.ndim - core :] == frame.shape[len(frame.shape) - core :]
    if not fits or broadcast_shapes(frame.shape, out.shape) != out.shape:
        raise ValueError(
            f"matmul: out has shape {out.shape}, but the result has shape {frame.shape}"
        )
    return frame._replace(shape=out.shape)  # As in NumPy, the batch may stretch to fit it.


def _with_numpy(a: Operand, b: Operand, result: Array, bias: Array | None) -> None:
    if result.size:
        arrays = [x.unpack() if isinstance(x, Packed) else x for x in (a, b)]
        natural = np.matmul.resolve_dtypes((arrays[0].dtype, arrays[1].dtype, None))[2]
        widest = np.promote_types(natural, np.float32 if result.dtype.kind == "V" else result.dtype)
        product = np.matmul(*arrays, dtype=widest)
        result[...] = product if bias is None else product + bias
