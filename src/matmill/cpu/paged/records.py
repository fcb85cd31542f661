"""The job of a paged attention, as the planner writes it and the kernels read it.

A *run* is some neighbouring tokens of one sequence, and a *row* is one head of one token. The grid
has an item for each token, but only the first of a run does anything. So one plan serves any way
in which sequences share the tokens out.

As in `cpu/attention`, each block of keys gives a row a part, and the parts are joined in order. The
blocks count from the sequence's start. So a token's bits do not depend on the rest of its batch.
"""

from typing import NamedTuple

from matmill.cpu.attention.records import PART_VALUES
from matmill.cpu.runtime.job import Integer
from matmill.formats.pages import PageLayout
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import f32
from matmill.layout.axes import CACHE_LINE, round_up
from matmill.targets.target import Target

#: The grid's operands. The first two only count, and the last five may be missing.
TOKEN, SHARE, OUT, CACHE, Q, K, V, POSITION, SEQUENCE, TABLE = range(10)
SINKS, Q_COS, Q_SIN, K_COS, K_SIN, PARTS = range(10, 16)
OPERANDS = 16


class Heads(NamedTuple):
    """What the kernels are generated for."""

    target: Target
    layout: PageLayout
    #: How many share a group's keys.
    sharing: int
    scale: float
    softcap: float | None
    has_sinks: bool
    #: Whether the queries and the new keys are still to be turned by their rotary angles.
    rotates: bool

    @property
    def query_bytes(self) -> int:
        return round_up(self.layout.depth * f32.size, CACHE_LINE)

    @property
    def part_bytes(self) -> int:
        return PART_VALUES + self.layout.padded(self.layout.value_depth) * f32.size


class PagedJob(Record):
    """The `details` of a job."""

    tokens = Field()
    #: A run ends at each multiple of this.
    longest_run = Field()
    #: A token sees so many keys at most, with its own.
    window = Field()
    #: Whether each run first stores its keys and values. Else an earlier job has.
    appends = Field()
    #: If above 1, so many items share the keys, and leave their parts for a later job to join.
    shares = Field()
    #: In those parts, from one block of keys to the next.
    block_stride = Field()
    page_stride = Field()
    #: From the pages of one sequence to those of the next.
    table_stride = Field()
    q_head_stride = Field()
    token_strides = Nested(Integer, OPERANDS)
