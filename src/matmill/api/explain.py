"""`explain`: what a call would do."""

import statistics
import time
import types
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from matmill.api import rows
from matmill.api.conv import conv
from matmill.api.einsum import einsum, tensordot
from matmill.api.matmul import describe_matmul, matmul
from matmill.api.permute import copyto, describe_copyto, describe_permute, permute
from matmill.api.quantized import qmatmul
from matmill.arguments import rehearsal
from matmill.cpu import report
from matmill.cpu.report import AnyPlan
from matmill.ir.graph import Unsupported
from matmill.jit.compiler import assembly
from matmill.program import calls
from matmill.program.calls import Report
from matmill.program.program import Program

#: A title, and the steps.
Description: TypeAlias = tuple[str, list[Report]]

#: A profile is the median of as many runs as fit into these seconds, within these counts.
_PROFILE_SECONDS = 0.3
_FEWEST_RUNS, _MOST_RUNS = 3, 101


class Explainable(ABC):
    """A callable that `explain` takes besides matmill's own operations."""

    @abstractmethod
    def describe(self, /, *arguments: Any, **options: Any) -> Description: ...


@dataclass(frozen=True, repr=False)
class Explanation:
    """The steps of a call. The fields are for people, and may change between releases."""

    title: str
    reports: list[Report]

    @property
    def steps(self) -> tuple[AnyPlan | str, ...]:
        """A plan for each job, and a sentence for anything else."""
        steps = tuple(step for each in self.reports for step in each.steps)
        return steps or ("nothing to compute",)

    @property
    def plans(self) -> list[AnyPlan]:
        return [step for step in self.steps if not isinstance(step, str)]

    def assembly(self) -> str:
        """The machine code of the kernels, the inner loop first."""
        kernels = dict.fromkeys(kernel for plan in self.plans for kernel in report.kernels(plan))
        return "\n".join(f"# {kernel}\n{assembly(kernel)}" for kernel in kernels)

    def profile(self) -> None:
        """Run the steps, on copies of any arguments that they write, and print their times."""
        medians = self._median_seconds()
        total = sum(medians)
        print(self.title)
        for number, (step, seconds) in enumerate(zip(self.steps, medians, strict=False), start=1):
            share = f"{seconds * 1e6:10.1f} us {seconds / total:4.0%}" if seconds else "not timed"
            what = step if isinstance(step, str) else report.summary(step)
            print(f"{number:4}. {share:>18}  {what}")
        print(f"total {total * 1e6:10.1f} us")

    def _median_seconds(self) -> list[float]:
        def measure() -> list[float]:
            times = (x.measure() if x.measure else [0.0] * len(x.steps) for x in self.reports)
            return [seconds for each in times for seconds in each]

        measure()  # It compiles the kernels, and warms the caches.
        runs: list[list[float]] = []
        end = time.perf_counter() + _PROFILE_SECONDS
        while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < end):
            runs.append(measure())
        return list(map(statistics.median, zip(*runs, strict=True)))

    def __repr__(self) -> str:
        lines, steps = [self.title], self.steps
        for number, step in enumerate(steps, start=1):
            facts = (
                [step] if isinstance(step, str) else [f"{k:<8} {v}" for k, v in report.facts(step)]
            )
            label = f"{number}. " if len(steps) > 1 else ""
            lines += [f"  {' ' * len(label) if i else label}{fact}" for i, fact in enumerate(facts)]
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Explanation:
    """The program for `function(*arguments, **options)`. It changes none of the arguments.

    `function` is one of matmill's operations, a `Program`, an ONNX session or a fused function.
    Nothing is computed, unless later steps depend on the results of earlier ones.
    """
    if isinstance(function, types.MethodType):
        arguments = (function.__self__, *arguments)
        function = function.__func__
    elif isinstance(type(function).__call__, Explainable):
        function, arguments = type(function).__call__, (function, *arguments)
    with rehearsal():
        return Explanation(*_describer(function)(*arguments, **options))


def _describer(function: Any) -> Callable[..., Description]:
    if isinstance(function, Explainable):
        return function.describe
    if isinstance(function, Program):
        return lambda *given, **named: (repr(function), function._reports(*given, **named))
    if hasattr(type(function), "_explained"):  # A session, which imports nothing of the compiler.
        return function._explained  # type: ignore[no-any-return]
    for operation, describe in _DESCRIBERS.items():
        if function is operation:
            return describe
    if not callable(function):
        raise TypeError(
            f"explain: it got a {type(function).__name__}, but takes a function and then its "
            "arguments, as in explain(matmill.matmul, a, b)"
        )
    raise TypeError(
        f"explain: {function!r} is not one of matmill's operations. For a function of your own, "
        "explain what matmill.fuse makes of it"
    )


def _by_request(function: Callable[..., Any], /, *given: Any, **named: Any) -> Description:
    title = function.__name__
    try:
        return title, [calls.report(calls.request_of(function, *given, **named))]
    except Unsupported:
        if function in (einsum, tensordot):
            return title, [Report(["handed to NumPy"])]
        raise TypeError(f"{title}: it has no kernel for these types") from None


_OF_ROWS = rows.attention, rows.softmax, rows.layer_norm, rows.rms_norm, rows.topk
_DESCRIBERS: dict[Callable[..., Any], Callable[..., Description]] = {
    **{matmul: describe_matmul, permute: describe_permute, copyto: describe_copyto},
    **{x: partial(_by_request, x) for x in (einsum, tensordot, qmatmul, conv, *_OF_ROWS)},
}
