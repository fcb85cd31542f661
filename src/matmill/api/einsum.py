"""`einsum` and `tensordot`."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from matmill.arguments import as_array, as_output, deferrable
from matmill.cpu.runtime.threads import get_num_threads
from matmill.cpu.schedule.problem import Problem
from matmill.cpu.schedule.tiling import Tiling
from matmill.formats.elements import BFLOAT16, Array, DType, is_number
from matmill.graph.products import check_kind
from matmill.layout.axes import Shape, Strides
from matmill.lower.contraction import Schedule
from matmill.lower.subscripts import Equation, as_subscripts, choose_path, parse
from matmill.ops.launch import Launch, prepared_calls

MOST_OPERANDS = 64


@deferrable
def einsum(
    *operands: Any, out: Any = None, dtype: DTypeLike | None = None, optimize: Any = True
) -> Any:
    """`np.einsum`, as a sequence of products that read their operands where they are.

    Types follow `matmul`. As with NumPy's `optimize`, a new result may have any order in memory.
    `optimize` takes the values of `np.einsum_path`, and those of `opt_einsum` if it is installed.
    """
    return einsum_call(*operands, out=out, dtype=dtype, optimize=optimize).run()


@deferrable
def tensordot(
    a: Any, b: Any, axes: Any = 2, *, out: Any = None, dtype: DTypeLike | None = None
) -> Any:
    """`np.tensordot`, as one product. Types follow `matmul`."""
    return tensordot_call(a, b, axes, out=out, dtype=dtype).run()


class _Prepared(NamedTuple):
    shape: Shape
    strides: Strides
    dtype: DType
    one: Array
    #: Each step: its launch, its arrays, its new temporary, and the temporaries that die with it.
    steps: list[tuple[Launch, tuple[int, ...], tuple[int, DType] | None, list[int]]]


class Contraction:
    """One call. `spelling` stands for its equation, which is worked out only if it is new."""

    def __init__(
        self,
        function: str,
        spelling: Hashable,
        equation: Callable[[], Equation],
        arrays: list[Array],
        options: tuple[Any, Any, Any],
        with_numpy: Callable[..., Any],
    ) -> None:
        self.function, self.spelling, self.equation = function, spelling, equation
        self.arrays, self.with_numpy = arrays, with_numpy
        self.given, dtype, self.optimize = options
        self.out = None if self.given is None else as_output(function, self.given)
        self.asked = None if dtype is None else np.dtype(dtype)

    def run(self) -> Any:
        arrays, out = self.arrays, self.out
        if out is not None and self._needs_temporary(out):
            self.given, self.out, self.asked, given = (
                None,
                None,
                out.dtype if self.asked is None else self.asked,
                self.given,
            )
            self._check_out(out)
            out[...] = self.run()
            return given
        layouts = [
            (x.shape, x.strides, x.dtype) for x in (arrays if out is None else (*arrays, out))
        ]
        key = (
            self.spelling,
            *layouts,
            out is None,
            self.asked is None or self.asked,
            repr(self.optimize),
            get_num_threads(),
        )
        prepared = prepared_calls.get(key) or prepared_calls.remember(key, self._prepare())
        shape, strides, dtype, one, steps = prepared
        if not steps:
            return self._without_kernels(shape, dtype)
        if out is None:
            out = np.ndarray(shape, dtype, np.empty(math.prod(shape), dtype), 0, strides)
        memory: list[Any] = [*arrays, one, out]
        for launch, numbers, temporary, dying in steps:
            if temporary:
                memory.append(np.empty(*temporary))
            launch(*[memory[number] for number in numbers])
            for number in dying:
                memory[number] = None
        return self.given if self.given is not None else out if shape else out[()]

    def steps(self) -> Sequence[Problem | Tiling | str]:
        schedule = self._schedule()[2]
        return [step.work for step in schedule.steps] if schedule else ["handed to NumPy"]

    def _needs_temporary(self, out: Array) -> bool:
        retyped = self.asked is not None and self.asked != out.dtype
        return retyped or any(np.may_share_memory(out, array) for array in self.arrays)

    def _check_out(self, out: Array) -> None:
        equation = self.equation()
        lengths = equation.lengths([array.shape for array in self.arrays])
        shape = tuple(lengths[label] for label in equation.output)
        if out.shape != shape:
            raise ValueError(f"{self.function}: out has shape {out.shape}, but the result {shape}")
        check_kind(
            self.function,
            "dtype",
            out.dtype if self.asked is None else self.asked,
            "out",
            out.dtype,
        )

    def _schedule(self) -> tuple[Shape, DType, Schedule | None]:
        equation, arrays, out = self.equation(), self.arrays, self.out
        lengths = equation.lengths([array.shape for array in arrays])
        shape = tuple(lengths[label] for label in equation.output)
        natural = functools.reduce(_promoted, (array.dtype for array in arrays), arrays[0].dtype)
        dtype = self.asked if self.asked is not None else natural if out is None else out.dtype
        check_kind(self.function, "the product", natural, "the result", dtype)
        if out is not None:
            self._check_out(out)
        path = choose_path(equation, lengths, self.optimize if all(lengths.values()) else False)
        if not (
            all(lengths.values()) and all(is_number(x) for x in (dtype, *(a.dtype for a in arrays)))
        ):
            return shape, dtype, None
        return shape, dtype, Schedule(equation, lengths, arrays, path, dtype, out)

    def _prepare(self) -> _Prepared:
        shape, dtype, schedule = self._schedule()
        if schedule is None:
            return _Prepared(shape, (), dtype, np.empty(0), [])
        first = len(self.arrays) + 2
        steps = []
        for work, numbers in schedule.steps:
            temporary = schedule.temporaries[numbers[-1] - first] if numbers[-1] >= first else None
            dying = [number for number in numbers[:-1] if number >= first]
            steps.append((Launch(work, len(numbers)), numbers, temporary, dying))
        return _Prepared(shape, schedule.strides, dtype, np.ones(1, dtype), steps)

    def _without_kernels(self, shape: Shape, dtype: DType) -> Any:
        result = np.zeros(shape, dtype)
        if all(array.size for array in self.arrays):
            wide = np.dtype(np.float32) if dtype == BFLOAT16 else dtype
            result[...] = self.with_numpy(
                *(array.astype(wide, copy=False) for array in self.arrays)
            )
        if self.out is None:
            return result[()] if not shape else result
        self.out[...] = result
        return self.given


def einsum_call(
    *operands: Any, out: Any = None, dtype: Any = None, optimize: Any = True
) -> Contraction:
    if operands and isinstance(operands[0], str):
        subscripts, operands = operands[0], operands[1:]
    else:
        pairs = len(operands) // 2 * 2
        output = operands[-1] if len(operands) % 2 and pairs else None
        subscripts, operands = as_subscripts(operands[1:pairs:2], output), operands[:pairs:2]
    if not 1 <= len(operands) <= MOST_OPERANDS:
        raise ValueError(
            f"einsum: there are {len(operands)} operands, but must be 1 to {MOST_OPERANDS}"
        )
    arrays = [as_array(operand) for operand in operands]

    def equation() -> Equation:
        return parse(subscripts, [array.ndim for array in arrays])

    with_numpy = functools.partial(np.einsum, subscripts, optimize=bool(optimize))
    return Contraction("einsum", subscripts, equation, arrays, (out, dtype, optimize), with_numpy)


def tensordot_call(
    a: Any, b: Any, axes: Any = 2, *, out: Any = None, dtype: Any = None
) -> Contraction:
    a, b = as_array(a), as_array(b)
    if not isinstance(axes, Iterable):
        count = operator.index(axes)
        axes = range(-count, 0), range(count)
    of_a, of_b = (
        normalize_axis_tuple(
            tuple(given) if isinstance(given, Iterable) else given, array.ndim, "axes"
        )
        for given, array in zip(axes, (a, b), strict=True)
    )

    def equation() -> Equation:
        if [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
            raise ValueError(
                f"tensordot: axes {of_a} of {a.shape} do not match axes {of_b} of {b.shape}"
            )
        second = [
            of_a[of_b.index(axis)] if axis in of_b else a.ndim + axis for axis in range(b.ndim)
        ]
        output = [label for label in (*range(a.ndim), *second) if label not in of_a]
        return Equation((tuple(range(a.ndim)), tuple(second)), tuple(output))

    with_numpy = functools.partial(np.tensordot, axes=(of_a, of_b))
    return Contraction("tensordot", (of_a, of_b), equation, [a, b], (out, dtype, False), with_numpy)


def _promoted(a: DType, b: DType) -> DType:
    return BFLOAT16 if a == b == BFLOAT16 else np.matmul.resolve_dtypes((a, b, None))[2]
