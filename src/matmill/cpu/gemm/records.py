"""A product's job, as the planner writes it and the driver reads it."""

from matmill.cpu.pack.records import Packing
from matmill.cpu.runtime.job import Address
from matmill.jit.function import Signature
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import i64, pointer

#: The grid's first operands count an item's first row, column and k. The epilogue's follow.
FIRST_ROW, FIRST_COLUMN, FIRST_K, EPILOGUE_OPERANDS = range(4)
NO_OPERAND = -1
HELD_PER_PRODUCT = 4
#: Places in the table of microkernels, after that for whole tiles. The first two add up.
NARROW, LEFTOVER, WIDE = 1, 2, 4


class Place(Record):
    """One operand of the microkernel within a block: a `Rows`, and how it moves."""

    operand = Field()
    stride = Field()
    step = Field()
    next = Field()
    #: To the next panel of columns, and to the next chunk of k.
    panel = Field()
    chunk = Field()


class Held(Record):
    """In scratch: which lines of which matrix are packed."""

    matrix = Field(pointer)
    first_line = Field()


class FactorReader(Record):
    """A kernel that reads one factor of a product. It may be null."""

    packing = Nested(Packing)
    operand = Field()
    #: Where in scratch its `Held` lies, if all that it writes stays for the next item. Else -1.
    held = Field()
    #: If not zero, the factor is gathered in runs of so many k.
    run = Field()
    #: From the job to a table with each run's offset in the source.
    runs = Field()
    #: In the destination: what one k takes.
    k_bytes = Field()


class Side(Record):
    """The kernels that prepare one factor: one measures its lines, and the next packs them."""

    measure = Nested(FactorReader)
    #: The operand that receives the statistic.
    statistic = Field()
    packer = Nested(FactorReader)


#: add(its record, the rows' scales, the prepacked matrix, the sums, rows, first column, columns)
ADD_OUTLIERS = Signature((pointer, pointer, pointer, pointer, i64, i64, i64))


class Outliers(Record):
    """The kernel that adds what was clipped from int8 rows, or null, and what it must know."""

    kernel = Field(pointer)
    #: The operands that are the rows' scales and the prepacked matrix.
    scales = Field()
    matrix = Field()
    #: From the scales to the next plane of the statistic.
    plane = Field()
    #: Of the matrix.
    lines = Field()
    depth = Field()
    #: Of the sums.
    row_stride = Field()
    column_stride = Field()


class ProductRecord(Record):
    depth = Field()
    #: A sum along k is taken chunk by chunk within a segment, and then segment by segment.
    chunk = Field()
    segment = Field()
    #: How many k lie in one step of rhs.
    step_depth = Field()
    tile_rows = Field()
    panel_width = Field()
    #: For whole tiles, a narrow last panel, the rows left over, and both; then for `span` panels at
    #: once, which gives very few rows enough sums to work on and streams to read.
    dots = Nested(Address, 5)
    span = Field()
    lhs_side = Nested(Side)
    rhs_side = Nested(Side)
    lhs = Nested(Place)
    #: For whole panels and for a narrow last one.
    rhs = Nested(Place, 2)
    sums = Nested(Place)
    #: If the microkernel stores the result itself, with no epilogue.
    out = Nested(Place)
    addend = Nested(Place)
    #: As in `KernelCall`.
    claimed = Nested(Place)
    #: Prefetch this far beyond what is being read. Zero: prefetch the panel that comes next.
    lookahead = Field()
    #: Or else whether each tile of a sideways walk prefetches one of the next rows of lhs.
    looks_below = Field()
    #: As in `KernelCall`.
    warms = Field()
    #: From the start of rhs to its start for the next item.
    next_block = Field()
    #: From the total of the earlier segments, in `sums`, to the sums of the current one.
    segment_stride = Field()
    #: For a job that only totals segments: where they lie, and the kernel that adds two blocks.
    segments = Nested(Place)
    add = Field(pointer)
    outliers = Nested(Outliers)
    #: Transposes the sums, for an epilogue that runs down the columns.
    turn = Nested(Packing)
    turned = Field()


class GemmJob(Record):
    """The `details` of a job. Its products follow it, and then the epilogue's `BlockStrides`."""

    rows = Field()
    columns = Field()
    block_rows = Field()
    block_columns = Field()
    products = Field()
    #: Whether each segment of k is an item of its own.
    split = Field()
    epilogue = Field(pointer)
    epilogue_turned = Field()
