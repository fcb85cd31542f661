"""An attention's job, as the planner writes it and the driver reads it.

A *row* is one query of one head. A group's rows are in the order (queries, heads), so that its
heads share each pass over the keys. An item is a block of those rows.

Keys are taken in blocks of a fixed length. Each gives a row a *part*, and the parts are joined in
order, whichever thread made them. That is all there is to the promise of the same bits.
"""

from matmill.cpu.pack.records import Packing
from matmill.cpu.runtime.job import Address, Integer
from matmill.jit.records import Field, Nested, Record
from matmill.layout.axes import CACHE_LINE

#: The grid's operands. The first two only count.
FIRST_ROW, SHARE, Q, K, V, OUT, SCALE, MASK, LENGTH, START, PARTS = range(11)

KEY_BLOCK = 256
MOST_ROWS = 192
#: A part is the largest score, the sum of the weights, and from here on the weighted values.
PART_VALUES = CACHE_LINE
#: How many widths of tile a product may have microkernels for.
WIDTHS = 4


class RowStrides(Record):
    head = Field()
    query = Field()
    step = Field()


class Area(Record):
    """Rows in scratch."""

    offset = Field()
    pitch = Field()


class Multiplying(Record):
    """One of the two products. Without a packing kernel, k or v is read in place."""

    packing = Nested(Packing)
    dots = Nested(Address, WIDTHS)
    #: The rows of each one's tile.
    heights = Nested(Integer, WIDTHS)
    #: The most vectors that a kernel takes.
    vectors = Field()
    #: The bytes that a kernel prefetches in each step.
    ahead = Field()


class Attending(Record):
    """The `details` of a job."""

    heads = Field()
    queries = Field()
    keys = Field()
    depth = Field()
    value_depth = Field()
    causal = Field()
    has_lengths = Field()
    #: Whether each length is that of a sequence, whose queries and keys lie at its `START`.
    ragged = Field()
    #: If so, from token to token of `Q`, `K`, `V` and `OUT`.
    token_strides = Nested(Integer, 4)
    block_rows = Field()
    #: From one of an item's blocks of rows to its next. Only a long sequence has a next.
    row_step = Field()
    tile_rows = Field()
    #: If above 1, so many items share the keys, and leave their parts for a later job to join.
    shares = Field()
    #: Of each key's values, to be read in order before they are taken in many narrow panels.
    #: Memory is slow in those, and drops prefetches that come so fast.
    value_bytes = Field()
    q = Nested(RowStrides)
    mask = Nested(RowStrides)
    out = Nested(RowStrides)
    scoring = Nested(Multiplying)
    weighing = Nested(Multiplying)
    scaled_q = Nested(Area)
    panel = Nested(Area)
    scores = Nested(Area)
    #: The parts that are joined so far, and then those of the current block.
    parts = Nested(Area)
