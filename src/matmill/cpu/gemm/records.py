"""A product's job, as the planner writes it and the driver reads it."""

from matmill.cpu.pack.records import Staging
from matmill.cpu.runtime.job import Address
from matmill.jit.function import Signature
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import i64, pointer

#: The grid's first operands count an item's first row, column and k. The finish's follow.
FIRST_ROW, FIRST_COLUMN, FIRST_K, FINISH_OPERANDS = range(4)
NO_OPERAND = -1
HELD_PER_PRODUCT = 4
#: Places in the table of dot kernels, after that for whole tiles. The first two add up.
NARROW, LEFTOVER, WIDE = 1, 2, 4


class Place(Record):
    """One operand of the dot kernel within a block: a `Rows`, and how it moves."""

    operand = Field()
    stride = Field()
    step = Field()
    next = Field()
    #: To the next panel of columns, and to the next chunk of k.
    panel = Field()
    chunk = Field()


class Held(Record):
    """In scratch: which lines of which matrix are staged."""

    matrix = Field(pointer)
    first_line = Field()


class Source(Record):
    """A kernel that reads one factor of a product. It may be null."""

    staging = Nested(Staging)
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
    """What prepares one factor: a survey of its lines, and then the staging, which may use that."""

    survey = Nested(Source)
    #: The operand that receives the survey.
    surveyed = Field()
    stage = Nested(Source)


#: add(its record, the rows' scales, the packed matrix, the sums, rows, first column, columns)
ADD_OUTLIERS = Signature((pointer, pointer, pointer, pointer, i64, i64, i64))


class Outliers(Record):
    """The kernel that adds what was clipped from int8 rows, or null, and what it must know."""

    kernel = Field(pointer)
    #: The operands that are the rows' scales and the packed matrix.
    scales = Field()
    matrix = Field()
    #: From the scales to the next plane of the survey.
    plane = Field()
    #: Of the matrix.
    lines = Field()
    depth = Field()
    #: Of the sums.
    row_stride = Field()
    column_stride = Field()


class Product(Record):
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
    #: If the dot kernel stores the result itself, with no finish.
    out = Nested(Place)
    addend = Nested(Place)
    #: Prefetch this far beyond what is being read. Zero: prefetch the panel that comes next.
    lookahead = Field()
    #: Or else whether each tile of a sideways walk prefetches one of the next rows of lhs.
    looks_below = Field()
    #: As in `DotCall`.
    warms = Field()
    #: From the start of rhs to its start for the next item.
    next_block = Field()
    #: From the total of the earlier segments, in `sums`, to the sums of the current one.
    segment_stride = Field()
    #: For a job that only totals segments: where they lie, and the kernel that adds two blocks.
    segments = Nested(Place)
    add = Field(pointer)
    outliers = Nested(Outliers)
    #: Transposes the sums, for a finish that runs down the columns.
    turn = Nested(Staging)
    turned = Field()


class Multiplication(Record):
    """The `details` of a job. Its products follow it, and then the finish's `BlockStrides`."""

    rows = Field()
    columns = Field()
    block_rows = Field()
    block_columns = Field()
    products = Field()
    #: Whether each segment of k is an item of its own.
    split = Field()
    finish = Field(pointer)
    finish_turned = Field()
