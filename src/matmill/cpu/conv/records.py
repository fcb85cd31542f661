"""A convolution's job, as the planner writes it and the drivers read it.

The result has four axes of *pixels*, of which the first has a single tap, and then its channels. An
item is a *box* of pixels, for some *columns*: output channels of one group. Its input is read where
it lies, or else from a *window*, which is a copy in scratch of just what the box reads.
"""

from matmill.cpu.pack.records import Packing
from matmill.cpu.runtime.job import Address, Integer
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import pointer

AXES = 4
#: The grid's operands. Before them come four that count the box's first pixel, and the first three
#: of these count too: the box, the column within its group, and the line of the weights' matrix.
BOX, FIRST_COLUMN, FIRST_LINE, X, WEIGHTS, TRANSFORMED, EPILOGUE_OPERANDS = range(AXES, AXES + 7)
#: What an axis of a box is to the epilogue: a loop around it, or a factor of its rows or columns.
LOOP, ROWS, COLUMNS = range(3)
#: The pixels of a tile, at most. So many are tested against the padding in one vector.
MOST_ROWS = 8
#: Of a box's pixels: the offsets of their sums and patches, and coordinates along three axes.
LISTS = 2 + AXES - 1
#: The input, a residual and two outputs.
MOST_STREAMS = 4


class HeldWindow(Record):
    """At the start of scratch: the box and the input for which the rest was last filled."""

    box = Field()
    x = Field(pointer)


class Sliding(Record):
    """One axis of pixels. The first members are those of an `Extent`."""

    length = Field()
    stride = Field()
    dilation = Field()
    before = Field()
    reach = Field()
    outputs = Field()
    block = Field()
    #: In bytes: to the next pixel of x, and to the next output's patch wherever that is read.
    step = Field()
    output_step = Field()
    #: As in a `WindowAxis`.
    segments = Field()
    spacing = Field()
    positions = Field()
    pitch = Field()
    segment_pitch = Field()
    #: Where in scratch it has a `Span` for each segment.
    spans = Field()


class Span(Record):
    """The positions of a window's segment that are not padding."""

    source = Field()
    destination = Field()
    count = Field()


class Tap(Record):
    """From a patch's corner: the bytes, and the pixels along each axis but the first."""

    offset = Field()
    distances = Nested(Integer, AXES - 1)


class Run(Record):
    """Consecutive k of a tile's patches. A row that lies in the padding points to zeros."""

    #: The first one's step in a panel of the weights, and how many k there are.
    step = Field()
    depth = Field()
    rows = Nested(Address, MOST_ROWS)


class Runs(Record):
    """A tile's part of the table. Taps that find nothing but padding have no run."""

    count = Field()
    runs = Nested(Run, 0)


class Stream(Record):
    """What is prefetched for a box: from which of the grid's operands, and the bytes per tile."""

    operand = Field()
    offset = Field()
    step = Field()
    #: Whether its lines are claimed for writing.
    writes = Field()


class EpilogueCall(Record):
    kernel = Field(pointer)
    roles = Nested(Integer, AXES + 1)
    #: From the job to the kernel's `BlockStrides`, and to all strides of each of its arrays.
    block_strides = Field()
    strides = Field()
    arrays = Field()
    #: Transposes the sums to `turned`, if the result has its channels first.
    turn = Nested(Packing)
    turned = Field()


class Transforming(Record):
    """For Winograd's method. All offsets but that of `matrices` are in scratch."""

    #: The outputs of a tile, down and across.
    tile = Nested(Integer, 2)
    to_points = Field(pointer)
    from_points = Field(pointer)
    #: By height, the kernels for whole panels and then for a narrow one.
    dots = Nested(Address, 2 * (MOST_ROWS + 1))
    most_rows = Field()
    #: How many points a tile has, and from the job to each one's offset in the weights.
    points = Field()
    matrices = Field()
    #: The tiles' inputs at each point, as (points, tiles, channels), and a panel of their products.
    inputs = Field()
    input_pitch = Field()
    input_point_pitch = Field()
    products = Field()
    product_point_pitch = Field()
    #: For the direct sums, which replace those that are not finite.
    direct = Field()


class Convolving(Record):
    """The `details` of a job."""

    axes = Nested(Sliding, AXES)
    #: Of one group: the input channels and the columns. Depthwise, each column has its own input.
    channels = Field()
    columns = Field()
    block_columns = Field()
    #: In bytes: to the next channel of x.
    channel_step = Field()
    #: Without a kernel there is no window. If it `joins`, all rows of an image are one copy.
    packing = Nested(Packing)
    joins = Field()
    window = Field()
    window_bytes = Field()
    zeros = Field()
    zero_bytes = Field()
    #: From the job to each `Tap`, or for planes to the offset of each k.
    tap_table = Field()
    taps = Field()
    #: So many taps are summed before the next panel's turn. So many neighbours can be one run.
    chunk = Field()
    joined_taps = Field()
    #: Depthwise: the bytes between the vectors of x that a tile reads.
    strip_step = Field()
    #: Of the weights: the lines of a matrix and of a panel, and the bytes of a line and of a step.
    lines = Field()
    width = Field()
    line_bytes = Field()
    step_bytes = Field()
    steps_per_tap = Field()
    tap_depth = Field()
    tile_rows = Field()
    #: For whole panels, and for a narrow one.
    dots = Nested(Address, 2)
    #: In scratch: the `LISTS`; each tile's `Runs`; the unfolded patches; the sums.
    pixels = Field()
    list_pitch = Field()
    table = Field()
    table_pitch = Field()
    #: For a matrix unit: a row for each patch, and how many it takes at once.
    unfolded = Field()
    unfolded_pitch = Field()
    matrix_rows = Field()
    sums = Field()
    sums_pitch = Field()
    sum_bytes = Field()
    stream_count = Field()
    streams = Nested(Stream, MOST_STREAMS)
    epilogue = Nested(EpilogueCall)
    winograd = Nested(Transforming)
