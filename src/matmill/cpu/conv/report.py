"""A convolution's plan in words."""

from collections.abc import Iterable

from matmill.cpu.conv.plan import SINGLE, ConvolutionPlan


def convolution_facts(plan: ConvolutionPlan) -> list[tuple[str, str]]:
    problem, method = plan.problem, plan.problem.method
    tiles = f" in tiles of {_times(plan.tile)}" * (plan.tile != SINGLE)
    source = "copied box by box" if plan.window else "read in place"
    return [
        ("target", plan.target.name),
        ("convolve", _sizes(plan)),
        ("  how", f"{plan.manner}{tiles}, by {method.dot}"),
        (
            "  x",
            f"{problem.x.element}, {source}" + ", and scaled pixel by pixel" * method.quantizes,
        ),
        ("boxes", f"{_times(plan.blocks)} pixels, {plan.block_columns} channels"),
        ("finish", f"{problem.finish.expression}, after each box"),
        ("threads", str(plan.threads)),
    ]


def convolution_summary(plan: ConvolutionPlan) -> str:
    return f"convolve {_sizes(plan)}, {plan.manner.partition(',')[0]}"


def _sizes(plan: ConvolutionPlan) -> str:
    problem, method = plan.problem, plan.problem.method
    groups = f"{method.groups} groups of " * (method.groups > 1)
    pixels, taps = _times(problem.finish.shape[:-1]), _times(x.taps for x in problem.extents)
    return f"{pixels} pixels, {taps} taps, {groups}{method.channels} to {method.outputs} channels"


def _times(lengths: Iterable[int]) -> str:
    return " x ".join(str(length) for length in lengths if length > 1) or "1"
