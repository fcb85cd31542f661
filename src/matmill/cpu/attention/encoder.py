"""Encodes the plan of an attention as a job."""

import math
from collections.abc import Sequence

from matmill.cpu.attention.panel_driver import PanelAttender
from matmill.cpu.attention.plan import AttentionPlan
from matmill.cpu.attention.records import KEY_BLOCK, Area, Attending, Multiplying, RowStrides
from matmill.cpu.attention.softmax import SPARE_LINES
from matmill.cpu.gemm.kernels.outer import OuterKernel
from matmill.cpu.gemm.problem import View
from matmill.cpu.pack.records import Packing
from matmill.cpu.runtime.grid import EncodedJob, Grid, address_or_null
from matmill.cpu.runtime.job import JOB_SLOT, Address, Integer
from matmill.jit.compiler import Kernel, address_of
from matmill.jit.records import pack_words
from matmill.layout.axes import CACHE_LINE, Strides, ceil_div, compact_strides, padded_pitch
from matmill.layout.sizes import largest

#: For each area of scratch, how many rows or panels it has, and their pitch.
_Sizes = dict[str, tuple[int, int]]


def encode_attention(plan: AttentionPlan, free_slot: int) -> EncodedJob:
    """`free_slot` brings the array for the parts, if threads share the keys."""
    problem = plan.problem
    in_panels = isinstance(plan.driver, PanelAttender)
    sizes, scoring, weighing = _for_panels(plan) if in_panels else _for_tiles(plan)
    arrays, areas, offset = (problem.q, problem.k, problem.v, problem.out), {}, 0
    for name, (count, pitch) in sizes.items():
        areas[name] = Area.pack(offset=offset, pitch=pitch)
        offset += padded_pitch(count * pitch)
    details = Attending.pack(
        heads=problem.heads,
        queries=problem.queries,
        keys=problem.keys,
        depth=problem.depth,
        value_depth=problem.value_depth,
        causal=problem.causal,
        has_lengths=problem.lengths is not None,
        ragged=problem.starts is not None,
        token_strides=pack_words([x.strides[-2] for x in arrays]),
        block_rows=plan.block_rows,
        row_step=plan.row_blocks * plan.block_rows,
        tile_rows=plan.tile_rows,
        shares=plan.shares,
        value_bytes=0 if in_panels else _read_in_order(plan),
        q=_row_strides(problem.q),
        mask=_row_strides(problem.mask),
        out=_row_strides(problem.out),
        scoring=scoring,
        weighing=weighing,
        **areas,
    )
    return _grid(plan, free_slot).job(plan.driver, details, plan.cycles, plan.threads)


def _grid(plan: AttentionPlan, free_slot: int) -> Grid:
    problem, rank = plan.problem, len(plan.problem.outer)
    blocks = (*problem.outer, plan.row_blocks)
    grid = Grid((*blocks, 1 if plan.joins else plan.shares))
    grid.counter((*[0] * rank, plan.block_rows, 0))
    grid.counter((*[0] * rank, 0, 1))
    arrays = problem.q, problem.k, problem.v, problem.out, problem.scale
    for view in (*arrays, problem.mask, problem.lengths, problem.starts):
        strides = (*view.strides, *[0] * rank)[:rank] if view else (0,) * rank
        grid.operand(view.slot if view else JOB_SLOT, 0, (*strides, 0, 0))
    parts = compact_strides(blocks, plan.parts_bytes // math.prod(blocks))
    grid.operand(free_slot if plan.shares > 1 else JOB_SLOT, 0, (*parts, 0))
    return grid


def _for_tiles(plan: AttentionPlan) -> tuple[_Sizes, bytes, bytes]:
    """Each product prefetches what the other reads next."""
    assert plan.k_packer
    problem, size, width = plan.problem, plan.driver.working.size, plan.k_packer.destination.width
    sizes = {
        "scaled_q": (plan.block_rows, padded_pitch(problem.depth * size)),
        "panel": (max(problem.depth, KEY_BLOCK), width * size),
        "scores": (plan.block_rows, padded_pitch(min(largest(problem.keys), KEY_BLOCK) * size)),
        "parts": (2 * plan.block_rows, plan.part_bytes),
    }
    k, v, step = problem.k.strides[-2:], problem.v.strides[-2:], width * size
    of_v = width * largest(v[0]) // max(problem.depth, 1)
    of_k = width * largest(k[0]) // problem.value_depth
    scoring = _product(plan.k_packer, k, plan.score_dots, of_v, step_stride=step)
    return sizes, scoring, _product(plan.v_packer, v[::-1], plan.value_dots, of_k, step_stride=step)


def _read_in_order(plan: AttentionPlan) -> int:
    depth, v, widest = plan.problem.value_depth, plan.problem.v, plan.value_dots[-1]
    is_cut_up = depth > 2 * widest.vectors * widest.lanes and v.strides[-1] == v.element.size
    return depth * v.element.size if is_cut_up and largest(plan.problem.keys) > KEY_BLOCK else 0


def _for_panels(plan: AttentionPlan) -> tuple[_Sizes, bytes, bytes]:
    """Each product prefetches the next block of its own operand, if that has no gaps."""
    problem, size = plan.problem, plan.driver.working.size
    tiles, line = plan.block_rows // plan.tile_rows, plan.tile_rows * size
    pitch = padded_pitch(max(problem.depth, problem.value_depth) * size)
    sizes = {
        "scaled_q": (tiles, (problem.depth + SPARE_LINES) * line),
        "panel": (2, KEY_BLOCK * pitch),
        "scores": (1, (KEY_BLOCK + SPARE_LINES) * line),
        "parts": (tiles + 1, (2 + problem.value_depth + SPARE_LINES) * line),
    }

    def product(
        view: View, depth: int, packer: Kernel | None, dots: tuple[OuterKernel, ...]
    ) -> bytes:
        strides, item = view.strides[-2:], view.element.size
        ahead = ceil_div(dots[-1].rows * item, tiles) * (strides[0] == depth * item)
        return _product(packer, strides, dots, ahead, panel_stride=pitch)

    scoring = product(problem.k, problem.depth, plan.k_packer, plan.score_dots)
    if plan.v_packer and plan.v_packer.destination.step_depth > 1:
        step = plan.v_packer.destination.step_stride(plan.v_packer.destination.width)
        strides = problem.v.strides[:-3:-1]
        return (
            sizes,
            scoring,
            _product(plan.v_packer, strides, plan.value_dots, 0, step_stride=step),
        )
    return sizes, scoring, product(problem.v, problem.value_depth, plan.v_packer, plan.value_dots)


def _product(
    packer: Kernel | None, strides: Strides, dots: Sequence[OuterKernel], ahead: int, **packed: int
) -> bytes:
    kernel = address_or_null(packer)
    return Multiplying.pack(
        packing=Packing.pack(
            kernel=kernel, line_stride=strides[0], depth_stride=strides[1], **packed
        ),
        dots=b"".join(Address.pack(value=address_of(dot)) for dot in dots),
        heights=b"".join(Integer.pack(value=dot.rows) for dot in dots),
        vectors=dots[-1].vectors,
        ahead=min(max(ahead, 0), dots[-1].prefetches * CACHE_LINE),
    )


def _row_strides(view: View | None) -> bytes:
    head, query, step = view.strides[-3:] if view else (0, 0, 0)
    return RowStrides.pack(head=head, query=query, step=step)
