"""Packs and quantizes an input once, if several products or many threads read it."""

import dataclasses
import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from matmill.compiler.buffers import BufferGraph, Node
from matmill.compiler.jobs.actions import MOST_PLANS, Action, Location, Planned
from matmill.compiler.memory import Buffer
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.shared import Shared, shared_factor
from matmill.cpu.runtime.job import FIRST_SLOT
from matmill.layout.sizes import typical

#: Packed rows of up to this size stay in the L2 cache. Larger ones pay only if they have shrunk.
SMALL_BYTES = 256 << 10


@dataclasses.dataclass(frozen=True, eq=False)  # Hashing the factor itself would be slow.
class _Packing:
    factor: Shared
    steps: list[Planned]


class _Use(NamedTuple):
    packing: _Packing
    source: Location
    #: How often the source's memory has been overwritten so far.
    version: int
    #: How many jumps come before it. What is packed before a jump may be stale or missing after it.
    block: int


class _Reader(NamedTuple):
    """A factor of one of a plan's products that could be shared."""

    product: int
    side: int
    slot: int
    packing: _Packing
    #: Whether the plan counts on that.
    insists: bool


def share_inputs(graph: BufferGraph, actions: list[Action], only_small: bool) -> list[Action]:
    versions: Counter[Node | None] = Counter()
    uses: list[list[tuple[_Reader, _Use]]] = []
    block = 0
    for action in actions:
        block += action.jump is not None
        uses.append([])
        for reader in _readers(action.planned):
            node, _ = source = action.locations[reader.slot - FIRST_SLOT]
            is_too_large = only_small and typical(reader.packing.factor.nbytes) > SMALL_BYTES
            if isinstance(node, Node) and (reader.insists or not is_too_large):
                use = _Use(reader.packing, source, versions[graph.memory_of(node)], block)
                uses[-1].append((reader, use))
        for node in action.stores_into:
            versions[graph.memory_of(node)] += 1

    counts = Counter(use for own in uses for _, use in own)
    buffers: dict[_Use, Buffer] = {}
    result = []
    for action, own in zip(actions, uses, strict=True):
        if shared := [(reader, use) for reader, use in own if reader.insists or counts[use] > 1]:
            for reader, use in shared:
                # Weights that many layers use are packed for each, or all would be kept at once.
                if use not in buffers or reader.side:
                    buffers[use] = Buffer(use.packing.factor.room)
                    result += _pack(use, buffers[use])
                action = action._replace(locations=[*action.locations, (buffers[use], 0)])
            factors = [reader[:2] for reader, _ in shared]
            action = action._replace(planned=_reading_shared(action.planned, *factors))
        result.append(action)
    return result


def _pack(use: _Use, buffer: Buffer) -> list[Action]:
    locations = [use.source, (buffer, 0), (buffer, use.packing.factor.statistic_offset)]
    return [Action(planned, locations) for planned in use.packing.steps]


@lru_cache(MOST_PLANS)
def _readers(planned: Planned) -> list[_Reader]:
    """The factors that the plan shares, and each lhs that another product could be glad of."""
    plan = planned.plan
    if not isinstance(plan, Plan) or plan.phase == "total":
        return []
    found = []
    for number, product in enumerate(plan.problem.products):
        for side, insists in enumerate(plan.blocks.shares):
            view, layout = product.factors[side].view, product.factors[side].layout
            is_wanted = insists or not (side or layout)
            if is_wanted and (factor := shared_factor(plan, number, side)):
                size, items = typical(factor.nbytes), typical(math.prod(factor.transfer.shape))
                if insists or size <= SMALL_BYTES or size < items * view.element.size:
                    found.append(_Reader(number, side, view.slot, _packing(factor), insists))
    return found


@lru_cache(MOST_PLANS)
def _packing(factor: Shared) -> _Packing:
    return _Packing(factor, [Planned(sweep, 3) for sweep in factor.sweeps()])


@lru_cache(MOST_PLANS)
def _reading_shared(planned: Planned, *factors: tuple[int, int]) -> Planned:
    """The plan, changed to read these (product, side) factors from extra arrays."""
    assert isinstance(planned.plan, Plan)
    slots = tuple((*x, slot) for slot, x in enumerate(factors, FIRST_SLOT + planned.arrays))
    plan = dataclasses.replace(planned.plan, packed_before=slots)
    return Planned(plan, planned.arrays + len(slots))
