"""A mixing as a job."""

from matmill.cpu.gate.kernel import Mix, Offsets
from matmill.cpu.gate.plan import DESTINATION, SOURCE, Mixing
from matmill.cpu.runtime.grid import EncodedJob, Grid
from matmill.jit.records import pack_words
from matmill.layout.axes import ceil_div


def encode_mixing(plan: Mixing) -> EncodedJob:
    cut, block = plan.cut, plan.block
    grid = Grid([*(axis.length for axis in plan.outer), ceil_div(cut.length, block)])
    grid.counter((*[0] * len(plan.outer), block))
    for array, view in enumerate(plan.views):
        strides = [axis.strides[array] for axis in plan.outer]
        grid.operand(view.slot, view.offset, (*strides, block * cut.strides[array]))
    source_vectors, destination_vectors, elements = map(pack_words, plan.offsets)
    mix = Mix.pack(
        tiles=len(plan.tiles),
        last_first=cut.length - block,
        strides=Offsets.pack(source=cut.strides[SOURCE], destination=cut.strides[DESTINATION]),
        source_vectors=source_vectors,
        destination_vectors=destination_vectors,
        elements=elements,
    )
    tiles = pack_words([offset for tile in plan.tiles for offset in tile])
    return grid.job(plan.driver, mix + tiles, plan.cycles, plan.threads)
