"""The planned steps of a program, and the layouts and locations of their operands."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, TypeAlias

from matmill.compiler.buffers import Node, Tensor
from matmill.compiler.fusion import FusionGroup
from matmill.compiler.layouts import channels_last_nodes
from matmill.compiler.memory import Buffer
from matmill.compiler.ops.packed_parts import origin_of
from matmill.cpu.attention.encoder import encode_attention
from matmill.cpu.attention.plan import AttentionPlan
from matmill.cpu.conv.encoder import encode_convolution
from matmill.cpu.conv.plan import ConvolutionPlan
from matmill.cpu.gate.plan import GatePlan, encode_gate
from matmill.cpu.gather.plan import GatherPlan, encode_gather
from matmill.cpu.gemm.encoder import encode_product
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.planner import WARM, Weights, plan_product
from matmill.cpu.gemm.problem import Problem
from matmill.cpu.grouped.plan import GroupedPlan, encode_grouped
from matmill.cpu.mirror.plan import MirrorPlan, encode_mirror
from matmill.cpu.pack.driver import encode_pack
from matmill.cpu.report import AnyPlan
from matmill.cpu.runtime.code import ErrorCallback
from matmill.cpu.runtime.grid import EncodedJob, GridPlan
from matmill.cpu.runtime.job import FIRST_SLOT
from matmill.cpu.runtime.threads import get_num_threads
from matmill.cpu.transpose.plan import TransposePlan, encode_transpose
from matmill.formats.elements import DType
from matmill.formats.header import Header
from matmill.layout.axes import Shape, Strides
from matmill.targets import host, selection
from matmill.targets.host import Caches
from matmill.targets.target import Target

#: How many plans each planner remembers, so that layers that are alike are planned once.
MOST_PLANS = 1024


class Spec(NamedTuple):
    """All that a plan may know of a tensor."""

    shape: Shape
    strides: Strides
    dtype: DType
    header: Header | None = None


@dataclass(frozen=True, eq=False)  # There is one of each, so it is hashed by its address.
class Machine:
    target: Target
    caches: Caches
    threads: int
    weights: Weights = field(default=WARM, kw_only=True)

    def plan(self, problem: Problem) -> Plan:
        return plan_product(problem, self.target, self.caches, self.threads, self.weights)

    def for_weights(self, sizes: Collection[int], has_loops: bool) -> "Machine":
        """The machine as a program sees it whose prepacked weights have these `sizes` in bytes."""
        nbytes, own = sum(sizes), self.caches.l2 * self.threads
        room = self.caches.l3 if self.caches.is_l3_quick else own
        if not nbytes:
            return self
        if has_loops and nbytes <= self.caches.l2 // 2:
            return _with_weights(self, Weights("resident"))
        are_layers = len(sizes) > 1 and nbytes > own
        return _with_weights(self, Weights("cold" if nbytes > room else "warm", are_layers))


@cache
def _with_weights(machine: Machine, weights: Weights) -> Machine:
    return machine if weights == machine.weights else replace(machine, weights=weights)


_machine = cache(Machine)


def this_machine() -> Machine:
    """The current target, caches and limit on threads."""
    return _machine(selection.current(), host.caches(), get_num_threads())


class Planned:
    """A plan and the number of its arrays. Its kernels are compiled when `job` is first called."""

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
            case TransposePlan() as tiling:
                return encode_transpose(tiling)
            case GatherPlan() as lookup:
                return encode_gather(lookup)
            case MirrorPlan() as mirroring:
                return encode_mirror(mirroring)
            case GatePlan() as gate:
                return encode_gate(gate)
            case GroupedPlan() as grouped:
                return encode_grouped(grouped)
            case GridPlan() as simple:
                return simple.encoded()
            case sweep:
                return encode_pack(sweep)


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
    #: The "jump" node that it stands for.
    jump: Node | None = None

    @property
    def owners(self) -> list[Node | Buffer]:
        """The nodes and buffers whose memory it uses."""
        return [owner for owner, _ in self.locations] + [index for _, _, index in self.moves]

    def without_picks(self) -> "Action":
        """This action, with each "pick" node replaced by its stack and a run-time offset."""
        locations, moves = [], []
        for number, (owner, offset) in enumerate(self.locations):
            if isinstance(owner, Node):
                owner, start, own = origin_of(owner)
                moves += [(number, spacing.panels, index) for index, spacing in own]
                offset += start
            locations.append((owner, offset))
        return self._replace(locations=locations, moves=tuple(moves))


class Storage:
    def __init__(self, nodes: list[Node], groups: list[FusionGroup], results: list[Node]) -> None:
        self._turns = channels_last_nodes(nodes, groups, results)

    def spec(self, x: Tensor) -> Spec:
        x = self._turned(x)
        return Spec(x.shape, x.strides, x.dtype, x.header)

    def location(self, x: Tensor) -> Location:
        return x.node, self._turned(x).offset

    def _turned(self, x: Tensor) -> Tensor:
        if x.node not in self._turns:
            return x
        view = self._turns[x.node].view(x)
        assert view
        return x._replace(strides=view[0], offset=view[1])
