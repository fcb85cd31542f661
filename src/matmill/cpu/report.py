"""Describes a plan in words, for `explain`."""

import math
from collections.abc import Iterable
from typing import TypeAlias

from matmill.cpu.attention.plan import AttentionPlan
from matmill.cpu.conv.plan import SINGLE, ConvolutionPlan
from matmill.cpu.gate.plan import GatePlan
from matmill.cpu.gather.kernels import GatherKernel, IndexChecker, Interpolator
from matmill.cpu.gather.plan import GatherPlan
from matmill.cpu.gemm.kernels.saturation_safe import SafePacker
from matmill.cpu.gemm.microkernels import microkernels_of, outlier_kernel
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.problem import Factor
from matmill.cpu.grouped.plan import GroupedPlan
from matmill.cpu.mirror.plan import MirrorPlan
from matmill.cpu.pack.blocks import Decode, Expand, QuantizeGroups
from matmill.cpu.pack.elements import Packer
from matmill.cpu.pack.plan import AnyPacker, PackPlan
from matmill.cpu.runtime.grid import GridPlan
from matmill.cpu.transpose.plan import TransposePlan
from matmill.formats.blocks import Blocks
from matmill.formats.panels import Panels
from matmill.jit.compiler import Kernel
from matmill.layout.axes import ceil_div

#: Those of which one line says all.
_Brief: TypeAlias = (
    PackPlan | GatherPlan | AttentionPlan | MirrorPlan | GatePlan | GridPlan | GroupedPlan
)
AnyPlan: TypeAlias = Plan | TransposePlan | ConvolutionPlan | _Brief


def convolution_facts(plan: ConvolutionPlan) -> list[tuple[str, str]]:
    problem, method = plan.problem, plan.problem.method
    tiles = f" in tiles of {_times(plan.tile)}" * (plan.tile != SINGLE)
    source = "copied box by box" if plan.window else "read in place"
    scaled = ", and scaled pixel by pixel" * method.quantizes
    return [
        ("target", plan.target.name),
        ("convolve", _sizes(plan)),
        ("  how", f"{plan.manner}{tiles}, by {method.dot}"),
        ("  x", f"{problem.x.element}, {source}{scaled}"),
        ("boxes", f"{_times(plan.blocks)} pixels, {plan.block_columns} channels"),
        ("epilogue", f"{problem.epilogue.expression}, after each box"),
        ("threads", str(plan.threads)),
    ]


def convolution_summary(plan: ConvolutionPlan) -> str:
    return f"convolve {_sizes(plan)}, {plan.manner.partition(',')[0]}"


def _sizes(plan: ConvolutionPlan) -> str:
    problem, method = plan.problem, plan.problem.method
    groups = f"{method.groups} groups of " * (method.groups > 1)
    pixels, taps = _times(problem.epilogue.shape[:-1]), _times(x.taps for x in problem.extents)
    return f"{pixels} pixels, {taps} taps, {groups}{method.channels} to {method.outputs} channels"


def _times(lengths: Iterable[int]) -> str:
    return " x ".join(str(length) for length in lengths if length > 1) or "1"


def facts(plan: AnyPlan) -> list[tuple[str, str]]:
    if isinstance(plan, ConvolutionPlan):
        return convolution_facts(plan)
    if isinstance(plan, _Brief):
        return [_gist(plan), ("threads", str(plan.threads))]
    if isinstance(plan, TransposePlan):
        kernel = plan.kernel
        stores = "streamed" if kernel.streams else "stored"
        return [
            ("target", kernel.target.name),
            ("permute", str(plan.permutation)),
            ("tile", f"{plan.rows.tile} x {plan.columns.tile}, {kernel.fill} and {stores}"),
            ("threads", str(plan.threads)),
        ]
    problem, blocks = plan.problem, plan.blocks
    stack = f"{problem.matrices} x " if problem.matrices > 1 else ""
    how = ", computed as its transpose" if plan.transposed else ""
    how += ", one triangle of it" * problem.is_triangle
    shape = f"{stack}{problem.rows} x {problem.columns}{how}"
    rows = [("target", plan.target.name), ("result", shape)]
    if plan.phase == "total":
        total = f"{problem.expression}, on the total of the segments"
        return [*rows, ("epilogue", total), ("threads", str(plan.threads))]
    sides = ("b", "a") if plan.transposed else ("a", "b")
    for number, (product, method) in enumerate(zip(problem.products, plan.methods, strict=True)):
        sources = list(map(_source, product.factors, method.packers))
        for side in (side for owner, side, _ in plan.packed_before if owner == number):
            sources[side] = "packed by an earlier step"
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
    epilogue = "stored by the microkernel" if plan.epilogue is None else "after each block"
    epilogue = "by the next step" if plan.phase == "segments" else epilogue
    return [
        *rows,
        ("blocks", f"{blocks.rows // problem.rows} matrices" if plan.stacked else size),
        ("epilogue", f"{problem.expression}, {epilogue}"),
        ("threads", f"{plan.threads}" + (", sharing k" if blocks.split else "")),
    ]


def summary(plan: AnyPlan) -> str:
    """The plan in one line."""
    if isinstance(plan, ConvolutionPlan):
        return convolution_summary(plan)
    if isinstance(plan, _Brief):
        return " ".join(_gist(plan))
    if isinstance(plan, TransposePlan):
        return str(plan.permutation)
    problem = plan.problem
    size = " x ".join(map(str, problem.shape))
    depths = ", ".join(str(product.depth) for product in problem.products)
    work = f"product {size}, k = {depths}" if depths else f"element-wise {size}"
    if plan.phase == "total":
        return f"total {size}, of the segments"
    if reduction := problem.reduction:
        what = f"the best {reduction.size}" if reduction.ranking else f"totals of {reduction.kind}"
        return f"{work}, {what}"
    return work


def _gist(plan: _Brief) -> tuple[str, str]:
    if isinstance(plan, GridPlan):
        verb, _, rest = f"{plan.verb} {_times(plan.shape) * bool(plan.shape)}".partition(" ")
        return verb, rest.strip()
    if isinstance(plan, GroupedPlan):
        size = f"{plan.rows} x {plan.columns}, k = {plan.depth}"
        return "product", f"{size}, in {plan.groups} groups of rows"
    if isinstance(plan, MirrorPlan):
        return "mirror", f"the triangle of {' x '.join(map(str, plan.shape))}"
    if isinstance(plan, GatePlan):
        size = f"{len(plan.driver.scatters)} x {len(plan.driver.gathers)}"
        return "apply", f"a matrix of {size} in one pass, by {plan.driver.dot}"
    if isinstance(plan, AttentionPlan):
        outer, heads, queries, keys, depth, *_ = plan.problem
        if plan.joins:
            return "join", f"the shares of {math.prod(outer) * heads * queries} rows"
        size = f"{math.prod(outer)} x {heads} heads, {queries} queries, {keys} keys, d = {depth}"
        return "attend", size + f", in {plan.shares} shares of the keys" * (plan.shares > 1)
    if isinstance(plan, PackPlan):
        lines = f"{math.prod(plan.transfer.shape[:-2]) * (plan.end - plan.first)} lines"
        size = f"{lines} of {plan.transfer.shape[-1]}"
        if isinstance(plan.kernel, Packer | Decode | Expand | QuantizeGroups | SafePacker):
            return "pack", f"{size}, {_source(plan.transfer.source, plan.kernel)}"
        return "measure", size
    indices = f"{plan.indices.length} indices into {plan.entries}"
    if isinstance(plan.driver, IndexChecker):
        return "check", indices
    verb = "blend" if isinstance(plan.driver, Interpolator) else "look up"
    if isinstance(plan.driver, GatherKernel) and plan.driver.into_table:
        verb = plan.driver.function or "store"
    return verb, f"{indices}, in runs of {plan.run.length}"


def kernels(plan: AnyPlan) -> list[Kernel]:
    """The microkernels, then the packers and the epilogue."""
    if isinstance(plan, ConvolutionPlan):
        return plan.kernels()
    if isinstance(plan, AttentionPlan):
        needed = *plan.score_dots, *plan.value_dots, plan.k_packer, plan.v_packer, plan.driver
        return [kernel for kernel in needed if kernel is not None]
    if isinstance(plan, GroupedPlan):
        return list(dict.fromkeys(kernel for x in plan.products for kernel in kernels(x)))
    if isinstance(plan, PackPlan):
        return [plan.kernel]
    if isinstance(plan, GatherPlan):
        return [plan.driver, plan.prepacked.packer] if plan.prepacked else [plan.driver]
    if isinstance(plan, TransposePlan):
        return [plan.kernel]
    if isinstance(plan, MirrorPlan | GatePlan | GridPlan):
        return [plan.driver]
    dots = [x for number in range(len(plan.methods)) for x in microkernels_of(plan, number)]
    packers = [packer for method in plan.methods for packer in method.packers]
    outliers = [outlier_kernel(plan, number) for number in range(len(plan.methods))]
    return [kernel for kernel in (*dots, *packers, *outliers, plan.epilogue) if kernel is not None]


def _source(factor: Factor, packer: AnyPacker | None) -> str:
    stored = f"{factor.view.element}, {'prepacked' if factor.layout else 'plain'}"
    if isinstance(factor.layout, Blocks):
        stored = f"{factor.layout.bits}-bit codes in groups of {factor.layout.group_size}"
    if factor.gather:
        stored += f", gathered in runs of {factor.gather.run}"
    if factor.statistic:
        stored += ", scaled line by line" if factor.quantizes else ", summed along k"
    if packer is None:
        return f"{stored}, read in place"
    if isinstance(packer, SafePacker):
        return f"{_source(factor, packer.rows)}, with their saturating pairs apart"
    if isinstance(packer, Decode):
        return f"{stored}, decoded block by block into bytes"
    if isinstance(packer.destination, Panels):
        shape = "rows" if packer.destination.width == 1 else "panels"
        return f"{stored}, copied block by block into {packer.destination.element} {shape}"
    return f"{stored}, quantized to int8 group by group"
