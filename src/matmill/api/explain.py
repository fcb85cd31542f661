"""`explain`: what a call would do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from matmill.api.conv import Convolution, conv
from matmill.api.einsum import einsum, einsum_call, tensordot, tensordot_call
from matmill.api.matmul import matmul
from matmill.api.permute import copied_pair, copyto, permute, permuted_pair, tiling_for
from matmill.api.quantized import qmatmul, requantizing_call
from matmill.cpu.schedule import report
from matmill.cpu.schedule.problem import Problem
from matmill.cpu.schedule.product import Plan
from matmill.cpu.schedule.tiling import Tiling
from matmill.formats.elements import Array
from matmill.frontends.numpy.fuse import Fused
from matmill.gpu.arrays import plan_copyto, plan_permute, resident
from matmill.jit.compiler import assembly
from matmill.layout.permutation import plan_permutation
from matmill.ops.launch import plan_here
from matmill.ops.product_call import Call

#: A title, and the steps.
Description = tuple[str, Sequence[Problem | Tiling | str]]


@dataclass(frozen=True, repr=False)
class Explanation:
    """The steps of a call. The fields are for people, and may change between releases."""

    title: str
    #: A plan for each kernel launch, and a sentence for anything else.
    steps: tuple[Plan | Tiling | str, ...]

    @property
    def plans(self) -> list[Plan | Tiling]:
        return [step for step in self.steps if not isinstance(step, str)]

    def assembly(self) -> str:
        """The machine code of the kernels, the inner loop first."""
        kernels = [kernel for plan in self.plans for kernel in report.kernels(plan)]
        return "\n".join(f"# {kernel}\n{assembly(kernel)}" for kernel in kernels)

    def __repr__(self) -> str:
        lines = [self.title]
        for number, step in enumerate(self.steps, start=1):
            facts = (
                [step] if isinstance(step, str) else [f"{k:<9}{v}" for k, v in report.facts(step)]
            )
            label = f"{number}. " if len(self.steps) > 1 else ""
            lines += [f"  {' ' * len(label) if i else label}{fact}" for i, fact in enumerate(facts)]
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Explanation:
    """The plan for `function(*arguments, **options)`. It writes to none of the arguments.

    `function` is one of matmill's operations, or a fused function. Of a fused function, all steps
    but the last are run, since later shapes may depend on them.
    """
    steps: Sequence[Problem | Tiling | str]
    if isinstance(function, Fused):
        title, steps = f"{function!r}", function.steps(*arguments, **options)
    elif function in _DESCRIBERS:
        title, steps = _DESCRIBERS[function](*arguments, **options)
    else:
        raise TypeError(f"explain: {function!r} is not one of matmill's operations")
    return Explanation(title, tuple(plan_here(s) if isinstance(s, Problem) else s for s in steps))


def _matmul(*arguments: Any, **options: Any) -> Description:
    call = Call.of(*arguments, **options)
    (shape, dtype, problem), a, b = call.checked(), call.a, call.b
    title = f"matmul: {a.dtype} {a.shape} @ {b.dtype} {b.shape} -> {dtype} {shape}"
    if problem and call.needs_temporary(dtype):
        problem = call._replace(out=np.empty(shape, dtype)).checked().problem
        return title, [problem or "", "copied to out, which overlaps an input or has another type"]
    return title, [problem or ("handed to NumPy" if all(shape) else "nothing to compute")]


def _qmatmul(*arguments: Any, **options: Any) -> Description:
    function, checked = requantizing_call(*arguments, **options)
    return "qmatmul", function.steps(*checked, out=options.get("out"))


def _permute(
    x: Any, axes: Any = None, *, out: Any = None, dtype: Any = None, order: str = "C"
) -> Description:
    if resident(x):
        copies = plan_permute(x, axes, out=out, dtype=dtype, order=order)[1]
        return "permute, on the GPU", [str(launch) for _, launch, _ in copies]
    return _copy("permute", *permuted_pair(x, axes, out, dtype, order)[::-1])


def _copyto(dst: Any, src: Any) -> Description:
    if resident(dst):
        return "copyto, on the GPU", [str(launch) for _, launch, _ in plan_copyto(dst, src)]
    return _copy("copyto", *copied_pair(dst, src))


def _copy(function: str, destination: Array, source: Array) -> Description:
    title = f"{function}: {source.dtype} -> {destination.dtype} {destination.shape}"
    tiling = tiling_for(destination, source)
    if tiling is None:
        sizes = source.itemsize, destination.itemsize
        merged = plan_permutation(source.shape, source.strides, destination.strides, sizes)
        return title, [f"{merged}, handed to NumPy"]
    overlap = np.may_share_memory(destination, source)
    return title, [*["the source is copied first, since the arrays overlap"] * overlap, tiling]


_DESCRIBERS: dict[Callable[..., Any], Callable[..., Description]] = {
    matmul: _matmul,
    qmatmul: _qmatmul,
    permute: _permute,
    copyto: _copyto,
    einsum: lambda *given, **named: ("einsum", einsum_call(*given, **named).steps()),
    tensordot: lambda *given, **named: ("tensordot", tensordot_call(*given, **named).steps()),
    conv: lambda *given, **named: ("conv", Convolution(*given, **named).steps()),
}
