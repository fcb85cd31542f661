"""An attention's plan as a job."""

import math

from matmill.cpu.abi.attention import KEY_BLOCK, Area, Attending, Multiplying, RowStrides
from matmill.cpu.abi.job import JOB_SLOT, Address
from matmill.cpu.abi.window import Staging
from matmill.cpu.encode.job import EncodedJob, Grid
from matmill.cpu.kernels.outer import OuterDot
from matmill.cpu.schedule.attention import AttentionPlan
from matmill.cpu.schedule.problem import View
from matmill.jit.compiler import Kernel, address_of
from matmill.layout.axes import CACHE_LINE, compact_strides, padded_pitch


def encode_attention(plan: AttentionPlan, free_slot: int) -> EncodedJob:
    """`free_slot` brings the array for the parts, if threads share the keys."""
    problem, size = plan.problem, plan.driver.working.size
    outer, rank = problem.outer, len(problem.outer)
    grid = Grid((*outer, plan.row_blocks, 1 if plan.driver.joins else plan.shares))
    grid.counter((*[0] * rank, plan.block_rows, 0))
    grid.counter((*[0] * rank, 0, 1))
    for view in (
        problem.q,
        problem.k,
        problem.v,
        problem.out,
        problem.scale,
        problem.mask,
        problem.lengths,
    ):
        strides = (*view.strides, *[0] * rank)[:rank] if view else (0,) * rank
        grid.operand(view.slot if view else JOB_SLOT, 0, (*strides, 0, 0))
    blocks = (*outer, plan.row_blocks)
    parts = compact_strides(blocks, plan.parts_bytes // math.prod(blocks))
    grid.operand(free_slot if plan.shares > 1 else JOB_SLOT, 0, (*parts, 0))

    width = plan.stage_k.destination.width
    sizes = {
        "scaled_q": (plan.block_rows, padded_pitch(problem.depth * size)),
        "panel": (max(problem.depth, KEY_BLOCK), width * size),
        "scores": (plan.block_rows, padded_pitch(min(problem.keys, KEY_BLOCK) * size)),
        "parts": (2 * plan.block_rows, plan.part_bytes),
    }
    areas, offset = {}, 0
    for name, (rows, pitch) in sizes.items():
        areas[name] = Area.pack(offset=offset, pitch=pitch)
        offset += padded_pitch(rows * pitch)

    def product(
        stage: Kernel | None, strides: tuple[int, ...], dots: tuple[OuterDot, ...], ahead: float
    ) -> bytes:
        staging = Staging.pack(
            kernel=address_of(stage) if stage else 0,
            line_stride=strides[0],
            depth_stride=strides[1],
            step_stride=width * size,
        )
        return Multiplying.pack(
            staging=staging,
            dots=b"".join(Address.pack(value=address_of(dot)) for dot in dots),
            vectors=dots[-1].vectors,
            ahead=min(max(int(ahead), 0), dots[-1].prefetches * CACHE_LINE),
        )

    k, v = problem.k.strides[-2:], problem.v.strides[-2:]
    details = Attending.pack(
        heads=problem.heads,
        queries=problem.queries,
        keys=problem.keys,
        depth=problem.depth,
        value_depth=problem.value_depth,
        causal=problem.causal,
        has_lengths=problem.lengths is not None,
        block_rows=plan.block_rows,
        tile_rows=plan.tile_rows,
        shares=plan.shares,
        q=_row_strides(problem.q),
        mask=_row_strides(problem.mask),
        out=_row_strides(problem.out),
        scoring=product(plan.stage_k, k, plan.score_dots, width * v[0] / max(problem.depth, 1)),
        mixing=product(plan.stage_v, v[::-1], plan.value_dots, width * k[0] / problem.value_depth),
        **areas,
    )
    return grid.job(plan.driver, details, plan.cycles, plan.threads)


def _row_strides(view: View | None) -> bytes:
    head, query, step = view.strides[-3:] if view else (0, 0, 0)
    return RowStrides.pack(head=head, query=query, step=step)
