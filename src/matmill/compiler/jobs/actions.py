"""What lowering yields: plans for one machine, and the memory on which each is to run."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, TypeAlias

from matmill.compiler.buffers import Node
from matmill.compiler.memory import Buffer
from matmill.compiler.ops.packed_parts import origin_of
from matmill.cpu.attention.encoder import encode_attention
from matmill.cpu.attention.plan import AttentionPlan
from matmill.cpu.conv.encoder import encode_convolution
from matmill.cpu.conv.plan import ConvolutionPlan
from matmill.cpu.gate.encoder import encode_mixing
from matmill.cpu.gate.plan import Mixing
from matmill.cpu.gather.encoder import encode_lookup
from matmill.cpu.gather.plan import Lookup
from matmill.cpu.gemm.encoder import encode_product
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.planner import plan_product
from matmill.cpu.gemm.problem import Problem
from matmill.cpu.mirror.encoder import encode_mirroring
from matmill.cpu.mirror.plan import Mirroring
from matmill.cpu.pack.encoder import encode_sweep
from matmill.cpu.report import AnyPlan
from matmill.cpu.runtime.code import ErrorCallback
from matmill.cpu.runtime.grid import EncodedJob
from matmill.cpu.runtime.job import FIRST_SLOT
from matmill.cpu.runtime.threads import get_num_threads
from matmill.cpu.transpose.encoder import encode_tiling
from matmill.cpu.transpose.plan import Tiling
from matmill.lazy import lazy
from matmill.targets import host, selection
from matmill.targets.host import Caches
from matmill.targets.target import Target

#: How many plans each planner remembers, so that layers that are alike are planned once.
MOST_PLANS = 1024


@dataclass(frozen=True, eq=False)  # There is one of each, so it is hashed by its address.
class Machine:
    target: Target
    caches: Caches
    threads: int
    #: Whether packed operands have left the caches by the time that they are used again.
    is_cold: bool = field(default=False, kw_only=True)

    def plan(self, problem: Problem) -> Plan:
        return plan_product(problem, self.target, self.caches, self.threads, self.is_cold)

    def for_weights(self, nbytes: int) -> "Machine":
        """As it is to a program that reads so many packed bytes in each call."""
        room = self.caches.l3 if self.caches.is_l3_quick else self.caches.l2 * self.threads
        return self._cold if nbytes > room and self.threads > 1 else self

    @lazy
    def _cold(self) -> "Machine":
        return replace(self, is_cold=True)


_machine = cache(Machine)


def this_machine() -> Machine:
    """With the current limit on threads."""
    return _machine(selection.current(), host.caches(), get_num_threads())


class Planned:
    """A plan for so many arrays. Nothing is compiled until its job is asked for."""

    __slots__ = ("_job", "arrays", "plan")

    def __init__(self, plan: AnyPlan, arrays: int) -> None:
        self.plan, self.arrays = plan, arrays
        self._job: EncodedJob | None = None

    def job(self) -> EncodedJob:
        if self._job is None:
            self._job = self._encode()
        return self._job

    def _encode(self) -> EncodedJob:
        match self.plan:
            case Plan() as plan:
                return encode_product(plan, FIRST_SLOT + self.arrays)
            case AttentionPlan() as attention:
                return encode_attention(attention, FIRST_SLOT + self.arrays)
            case ConvolutionPlan() as convolution:
                return encode_convolution(convolution)
            case Tiling() as tiling:
                return encode_tiling(tiling)
            case Lookup() as lookup:
                return encode_lookup(lookup)
            case Mirroring() as mirroring:
                return encode_mirroring(mirroring)
            case Mixing() as mixing:
                return encode_mixing(mixing)
            case sweep:
                return encode_sweep(sweep)


#: A node's memory or a buffer that no node stands for, and an offset into it.
Location: TypeAlias = tuple[Node | Buffer, int]


class Action(NamedTuple):
    """A step whose memory is not placed yet."""

    planned: Planned
    #: For each of the plan's slots.
    locations: list[Location]
    #: The nodes whose memory it overwrites.
    stores_into: tuple[Node, ...] = ()
    #: Pairs of a node that it computes and one that it reads in step, whose memory could serve.
    donations: tuple[tuple[Node, Node], ...] = ()
    on_error: ErrorCallback = ErrorCallback()
    #: Each moves one of the locations, by a stride for each unit of a checked index.
    moves: tuple[tuple[int, int, Node], ...] = ()

    @property
    def owners(self) -> list[Node | Buffer]:
        """Of all the memory that it uses."""
        return [owner for owner, _ in self.locations] + [index for _, _, index in self.moves]

    def without_picks(self) -> "Action":
        """The same, with each "pick" node as the memory of its stack, and a move."""
        locations, moves = [], []
        for number, (owner, offset) in enumerate(self.locations):
            if isinstance(owner, Node):
                owner, start, own = origin_of(owner)
                moves += [(number, spacing.panels, index) for index, spacing in own]
                offset += start
            locations.append((owner, offset))
        return self._replace(locations=locations, moves=tuple(moves))
