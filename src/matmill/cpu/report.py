"""A plan in words."""

import math
from typing import TypeAlias

from matmill.cpu.attention.plan import AttentionPlan
from matmill.cpu.conv.plan import ConvolutionPlan
from matmill.cpu.conv.report import convolution_facts, convolution_summary
from matmill.cpu.gate.plan import Mixing
from matmill.cpu.gather.kernels import Checker, Picker
from matmill.cpu.gather.plan import Lookup
from matmill.cpu.gemm.kernels.saturation_safe import Tame
from matmill.cpu.gemm.microkernels import dot_kernels, outlier_kernel
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.problem import Factor
from matmill.cpu.mirror.plan import Mirroring
from matmill.cpu.pack.blocks import Decode, Expand, QuantizeGroups
from matmill.cpu.pack.elements import Stage
from matmill.cpu.pack.plan import Sweep
from matmill.cpu.pack.selection import Stager
from matmill.cpu.transpose.plan import Tiling
from matmill.formats.blocks import Blocks
from matmill.formats.panels import Panels
from matmill.jit.compiler import Kernel
from matmill.layout.axes import ceil_div

#: Those of which one line says all.
_Brief: TypeAlias = Sweep | Lookup | AttentionPlan | Mirroring | Mixing
AnyPlan: TypeAlias = Plan | Tiling | ConvolutionPlan | _Brief


def facts(plan: AnyPlan) -> list[tuple[str, str]]:
    if isinstance(plan, ConvolutionPlan):
        return convolution_facts(plan)
    if isinstance(plan, _Brief):
        return [_gist(plan), ("threads", str(plan.threads))]
    if isinstance(plan, Tiling):
        mover = plan.mover
        stores = "streamed" if mover.streams else "stored"
        return [
            ("target", mover.target.name),
            ("permute", str(plan.permutation)),
            ("tile", f"{plan.rows.tile} x {plan.columns.tile}, {mover.fill} and {stores}"),
            ("threads", str(plan.threads)),
        ]
    problem, blocks = plan.problem, plan.blocks
    stack = f"{problem.matrices} x " if problem.matrices > 1 else ""
    how = ", computed as its transpose" if plan.transposed else ""
    how += ", one triangle of it" * problem.is_triangle
    rows = [
        ("target", plan.target.name),
        ("result", f"{stack}{problem.rows} x {problem.columns}{how}"),
    ]
    if plan.phase == "total":
        total = f"{problem.expression}, on the total of the segments"
        return [*rows, ("finish", total), ("threads", str(plan.threads))]
    sides = ("b", "a") if plan.transposed else ("a", "b")
    for number, (product, method) in enumerate(zip(problem.products, plan.methods, strict=True)):
        sources = list(map(_source, product.factors, method.stages))
        for side in (side for owner, side, _ in plan.staged_before if owner == number):
            sources[side] = "staged by an earlier step"
        segments = ceil_div(max(product.depth, 1), method.segment)
        cuts = f"chunks of {method.chunk}" + (f" in {segments} segments" if segments > 1 else "")
        lanes = "along k" if method.inner else "across columns"
        dot = plan.target.matrix_dots[method.dot] if method.on_matrix_unit else method.dot
        rows += [
            ("product", f"k = {product.depth} in {cuts}, by {dot}"),
            ("  tile", f"{method.tile_rows} x {method.tile_columns * method.span}, lanes {lanes}"),
            *((f"  {name}", source) for name, source in zip(sides, sources, strict=True)),
        ]
    size = f"{min(blocks.rows, problem.rows)} x {min(blocks.columns, problem.columns)}"
    finish = "stored by the dot kernel" if plan.finish is None else "after each block"
    finish = "by the next step" if plan.phase == "segments" else finish
    return [
        *rows,
        ("blocks", f"{blocks.rows // problem.rows} matrices" if plan.stacked else size),
        ("finish", f"{problem.expression}, {finish}"),
        ("threads", f"{plan.threads}" + (", sharing k" if blocks.split else "")),
    ]


def summary(plan: AnyPlan) -> str:
    """One line."""
    if isinstance(plan, ConvolutionPlan):
        return convolution_summary(plan)
    if isinstance(plan, _Brief):
        return " ".join(_gist(plan))
    if isinstance(plan, Tiling):
        return str(plan.permutation)
    problem = plan.problem
    size = " x ".join(map(str, problem.shape))
    depths = ", ".join(str(product.depth) for product in problem.products)
    work = f"product {size}, k = {depths}" if depths else f"element-wise {size}"
    if plan.phase == "total":
        return f"total {size}, of the segments"
    if fold := problem.fold:
        return f"{work}, " + (f"the best {fold.size}" if fold.ranking else f"totals of {fold.kind}")
    return work


def _gist(plan: _Brief) -> tuple[str, str]:
    if isinstance(plan, Mirroring):
        return "mirror", f"the triangle of {' x '.join(map(str, plan.shape))}"
    if isinstance(plan, Mixing):
        size = f"{len(plan.driver.scatters)} x {len(plan.driver.gathers)}"
        return "apply", f"a matrix of {size} in one pass, by {plan.driver.dot}"
    if isinstance(plan, AttentionPlan):
        outer, heads, queries, keys, depth, *_ = plan.problem
        if plan.joins:
            return "join", f"the shares of {math.prod(outer) * heads * queries} rows"
        size = f"{math.prod(outer)} x {heads} heads, {queries} queries, {keys} keys, d = {depth}"
        return "attend", size + f", in {plan.shares} shares of the keys" * (plan.shares > 1)
    if isinstance(plan, Sweep):
        lines = f"{math.prod(plan.transfer.shape[:-2]) * (plan.end - plan.first)} lines"
        size = f"{lines} of {plan.transfer.shape[-1]}"
        if isinstance(plan.kernel, Stage | Decode | Expand | QuantizeGroups | Tame):
            return "stage", f"{size}, {_source(plan.transfer.source, plan.kernel)}"
        return "survey", size
    indices = f"{plan.indices.length} indices into {plan.entries}"
    if isinstance(plan.driver, Checker):
        return "check", indices
    stores = isinstance(plan.driver, Picker) and plan.driver.into_table
    return "store" if stores else "look up", f"{indices}, in runs of {plan.run.length}"


def kernels(plan: AnyPlan) -> list[Kernel]:
    """The dot kernels, then those that stage and finish."""
    if isinstance(plan, ConvolutionPlan):
        return plan.kernels()
    if isinstance(plan, AttentionPlan):
        needed = *plan.score_dots, *plan.value_dots, plan.stage_k, plan.stage_v, plan.driver
        return [kernel for kernel in needed if kernel is not None]
    if isinstance(plan, Sweep):
        return [plan.kernel]
    if isinstance(plan, Lookup):
        return [plan.driver, plan.packed.stage] if plan.packed else [plan.driver]
    if isinstance(plan, Tiling):
        return [plan.mover]
    if isinstance(plan, Mirroring | Mixing):
        return [plan.driver]
    dots = [kernel for number in range(len(plan.methods)) for kernel in dot_kernels(plan, number)]
    stages = [stage for method in plan.methods for stage in (method.stage_lhs, method.stage_rhs)]
    outliers = [outlier_kernel(plan, number) for number in range(len(plan.methods))]
    return [kernel for kernel in (*dots, *stages, *outliers, plan.finish) if kernel is not None]


def _source(factor: Factor, stage: Stager | None) -> str:
    stored = f"{factor.view.element}, {'packed' if factor.layout else 'plain'}"
    if isinstance(factor.layout, Blocks):
        stored = f"{factor.layout.bits}-bit codes in groups of {factor.layout.group_size}"
    if factor.gather:
        stored += f", gathered in runs of {factor.gather.run}"
    if factor.surveyed:
        stored += ", scaled line by line" if factor.quantizes else ", summed along k"
    if stage is None:
        return f"{stored}, read in place"
    if isinstance(stage, Tame):
        return f"{_source(factor, stage.rows)}, with their wild pairs apart"
    if isinstance(stage, Decode):
        return f"{stored}, decoded block by block into bytes"
    if isinstance(stage.destination, Panels):
        shape = "rows" if stage.destination.width == 1 else "panels"
        return f"{stored}, copied block by block into {stage.destination.element} {shape}"
    return f"{stored}, quantized to int8 group by group"
