"""`explain`: what a call would do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from matmill.jit.compiler import assembly
from matmill.ops.arrays import as_array, as_output
from matmill.ops.launch import plan_here
from matmill.ops.matmul import check_matmul, describe, matmul, overlaps
from matmill.plan import report
from matmill.plan.product import Plan


@dataclass(frozen=True, repr=False)
class Explanation:
    """The steps of a call. The fields are for people, and may change between releases."""

    title: str
    #: A plan for each kernel launch, and a sentence for anything else.
    steps: tuple[Plan | str, ...]

    @property
    def plans(self) -> list[Plan]:
        return [step for step in self.steps if isinstance(step, Plan)]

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
    """The plan for `function(*arguments, **options)`, without running it."""
    if function is matmul:
        return _explain_matmul(*arguments, **options)
    raise TypeError(f"explain: {function!r} is not one of matmill's operations")


def _explain_matmul(
    a: Any, b: Any, /, out: Any = None, *, dtype: Any = None, bias: Any = None
) -> Explanation:
    (a, a_memory, _), (b, b_memory, _) = describe(a), describe(b)
    out = None if out is None else as_output("matmul", out)
    bias = None if bias is None else as_array(bias)
    dtype = None if dtype is None else np.dtype(dtype)
    shape, dtype, problem = check_matmul(a, b, out, dtype=dtype, bias=bias)
    title = f"matmul: {a.dtype} {a.shape} @ {b.dtype} {b.shape} -> {dtype} {shape}"
    if problem is None:
        return Explanation(title, ("handed to NumPy" if all(shape) else "nothing to compute",))
    if out is not None and (out.dtype != dtype or overlaps(out, a_memory, b_memory, bias)):
        steps = _explain_matmul(a, b, np.empty(shape, dtype), bias=bias).steps
        return Explanation(
            title, (*steps, "copied to out, which overlaps an input or has another type")
        )
    return Explanation(title, (plan_here(problem),))
