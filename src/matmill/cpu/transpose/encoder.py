"""A tiling as a job for the mover."""

from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.cpu.runtime.job import FIRST_SLOT
from matmill.cpu.transpose.kernel import Move
from matmill.cpu.transpose.plan import LARGEST_ITEM, LONGEST_SIDE, Tiling
from matmill.jit.records import WORD
from matmill.layout.axes import padded_pitch, round_up
from matmill.layout.permutation import DESTINATION, SOURCE
from matmill.layout.sizes import largest


def encode_tiling(tiling: Tiling) -> EncodedJob:
    """The job, which takes the source and then the destination."""
    permutation, mover = tiling.permutation, tiling.mover
    rows, columns = tiling.rows, tiling.columns
    others = [axis for axis in permutation.axes if axis not in (*rows.axes, *columns.axes)]
    # Neighbouring tiles share cache lines and pages, on either side.
    others.sort(key=lambda axis: min(largest(abs(x)) for x in axis.strides), reverse=True)
    steps = (rows.blocks, columns.blocks)
    grid, still = Grid([axis.length for axis in (*others, *steps)]), (0,) * len(others)
    grid.counter((*still, rows.tile, 0))
    grid.counter((*still, 0, columns.tile))
    for array in (SOURCE, DESTINATION):
        strides = tuple(axis.strides[array] for axis in (*others, *steps))
        grid.operand(FIRST_SLOT + array, permutation.offsets[array], strides)

    by_column = b"" if mover.fill in ("direct", "deinterleaved") else columns.offsets(SOURCE)
    tables = (by_column, rows.offsets(SOURCE), rows.offsets(DESTINATION))
    pitch = padded_pitch(round_up(columns.tile, max(mover.side * mover.squares, 4)) * mover.size)
    if mover.joins_rows:
        pitch = columns.tile * mover.size
    start = Move.size + LONGEST_SIDE * WORD
    following = next(
        (a.strides for a in reversed((*others, *steps)) if largest(a.length) > 1), (0, 0)
    )
    move = Move.pack(
        rows=rows.length,
        columns=columns.length,
        tile_rows=rows.tile,
        tile_columns=columns.tile,
        buffer=LONGEST_SIDE * pitch + 4 * LARGEST_ITEM,
        pitch=pitch,
        step=permutation.axes[-1].strides[DESTINATION],
        following=following[SOURCE],
        source_columns=start,
        source_rows=start + len(tables[0]),
        destination_rows=start + len(tables[0]) + len(tables[1]),
    )
    return grid.job(mover, b"".join([move, *tables]), tiling.cycles, tiling.threads)
