"""The jobs of a paged attention. They depend on the number of tokens, not on their sequences."""

from typing import NamedTuple

from matmill.cpu.attention.records import KEY_BLOCK
from matmill.cpu.paged import records as abi
from matmill.cpu.paged.kernels import Appender, PagedAttender, ShareJoiner
from matmill.cpu.paged.products import tile_rows
from matmill.cpu.paged.records import Heads, PagedJob
from matmill.cpu.runtime.grid import GridPlan
from matmill.cpu.runtime.job import COLD_BYTES_PER_CYCLE, threads_for
from matmill.jit.compiler import Kernel
from matmill.jit.records import pack_words
from matmill.jit.types import f32
from matmill.layout.axes import Axis, ceil_div, round_up
from matmill.layout.sizes import largest

#: The queries and totals of so many rows stay in L1 or near it, while the keys come from L2.
_ROWS_OF_A_RUN = 48
#: A token and the guesses that follow it read the keys only once.
_SHORTEST_RUN = 8
#: The number of keys is known only at run time. Threads are chosen for so many.
_USUAL_KEYS = 1024
_ITEMS_PER_THREAD = 2
#: In cycles, for each element of a key and for each part of a row.
_APPENDING, _JOINING = 6, 40


class PagedProblem(NamedTuple):
    heads: Heads
    groups: int
    tokens: int
    window: int
    page_stride: int
    table_stride: int
    q_head_stride: int
    #: For each operand from `OUT` to `K_SIN`: its strides along the groups and the tokens.
    strides: tuple[tuple[int, int], ...]
    #: No sequence has more.
    most_keys: int


def plan_paged(problem: PagedProblem, limit: int) -> tuple[list[GridPlan], int]:
    """The jobs, and the size of the array `PARTS`."""
    heads, layout, groups = problem.heads, problem.heads.layout, problem.groups
    height, most = tile_rows(heads.target), largest(problem.tokens)
    run = round_up(max(ceil_div(_ROWS_OF_A_RUN, heads.sharing), _SHORTEST_RUN), height)
    keys, depths = min(_USUAL_KEYS, problem.window), layout.depth + layout.value_depth
    reading = ceil_div(most, run) * layout.element.size / COLD_BYTES_PER_CYCLE
    cycles = groups * keys * depths * (reading + most * heads.sharing / heads.target.lanes(f32) / 2)
    threads, is_one_run = threads_for(cycles, limit), most <= run
    shares = 1
    if is_one_run and groups % threads:
        shares = round_up(ceil_div(_ITEMS_PER_THREAD * threads, groups), threads)

    token_bytes = heads.sharing * heads.part_bytes
    strides = (*problem.strides, (problem.tokens * token_bytes, token_bytes))
    block_stride = groups * problem.tokens * token_bytes
    details = PagedJob.pack(
        tokens=problem.tokens,
        longest_run=run,
        window=problem.window,
        appends=is_one_run,
        shares=shares,
        block_stride=block_stride,
        page_stride=problem.page_stride,
        table_stride=problem.table_stride,
        q_head_stride=problem.q_head_stride,
        token_strides=pack_words([0, 0, *(x for _, x in strides)]),
    )
    of_groups, of_tokens = zip(*strides, strict=True)

    def job(kernel: Kernel, verb: str, count: int, cycles: float) -> GridPlan:
        axes = (
            Axis(groups, (0, 0, *of_groups)),
            Axis(problem.tokens, (1, 0, *of_tokens)),
            Axis(count, (0, 1, *[0] * len(strides))),
        )
        shape = problem.tokens, groups * heads.sharing, layout.depth
        threads = threads_for(cycles, limit)
        return GridPlan(kernel, verb, shape, axes, details, cycles, threads, counters=abi.OUT)

    jobs = [job(PagedAttender(heads), "attend to a paged cache, with", shares, cycles)]
    if not is_one_run:
        appending = groups * most * depths * _APPENDING
        jobs.insert(0, job(Appender(heads), "append the keys and values for", 1, appending))
    if shares == 1:
        return jobs, 0
    joining = groups * most * heads.sharing * ceil_div(keys, KEY_BLOCK) * _JOINING
    jobs.append(job(ShareJoiner(heads), "join the shares of the keys for", 1, joining))
    return jobs, ceil_div(problem.most_keys, KEY_BLOCK) * block_stride
