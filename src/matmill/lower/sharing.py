"""Products that read the same input stage it, and quantize it, once."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from matmill.cpu.abi.job import FIRST_SLOT
from matmill.cpu.schedule.product import Plan
from matmill.cpu.schedule.shared_rows import SharedRows, shared_rows
from matmill.graph.lifetimes import Buffer
from matmill.graph.nodes import Graph, Node
from matmill.lower.actions import MOST_PLANS, Action, Location, Planned

#: Staged rows of up to this size stay in the L2 cache. Larger ones pay only if they have shrunk.
SMALL_BYTES = 256 << 10


@dataclasses.dataclass(frozen=True, eq=False)  # Hashing the rows themselves would be slow.
class _Staging:
    rows: SharedRows
    steps: list[Planned]


class _Use(NamedTuple):
    staging: _Staging
    source: Location
    #: How often the source's memory has been overwritten so far.
    version: int


def share_inputs(graph: Graph, actions: list[Action], only_small: bool) -> list[Action]:
    versions: Counter[Node | None] = Counter()
    uses: list[dict[int, _Use]] = []
    for action in actions:
        uses.append({})
        for product, slot, staging in _stagings(action.planned):
            node, _ = source = action.locations[slot - FIRST_SLOT]
            if isinstance(node, Node) and not (only_small and staging.rows.nbytes > SMALL_BYTES):
                uses[-1][product] = _Use(staging, source, versions[graph.memory_of(node)])
        for node in action.stores_into:
            versions[graph.memory_of(node)] += 1

    counts: defaultdict[Hashable, int] = defaultdict(int)
    for own in uses:
        for use in own.values():
            counts[use] += 1
    buffers: dict[_Use, Buffer] = {}
    result = []
    for action, own in zip(actions, uses, strict=True):
        if shared := {product: use for product, use in own.items() if counts[use] > 1}:
            for use in shared.values():
                if use not in buffers:
                    buffers[use] = Buffer(use.staging.rows.nbytes)
                    result += _stage(use, buffers[use])
            locations = [*action.locations, *[(buffers[use], 0) for use in shared.values()]]
            action = action._replace(
                planned=_reading_shared(action.planned, *shared), locations=locations
            )
        result.append(action)
    return result


def _stage(use: _Use, buffer: Buffer) -> list[Action]:
    locations = [use.source, (buffer, 0), (buffer, use.staging.rows.survey_offset)]
    return [Action(planned, locations) for planned in use.staging.steps]


@lru_cache(MOST_PLANS)
def _stagings(planned: Planned) -> list[tuple[int, int, _Staging]]:
    """For each product whose lhs would be worth sharing: its number, that lhs's slot, and how."""
    plan, found = planned.plan, []
    if isinstance(plan, Plan):
        for number, product in enumerate(plan.problem.products):
            if rows := shared_rows(plan, number):
                source_bytes = math.prod(rows.transfer.shape) * product.lhs.view.element.size
                if rows.nbytes <= SMALL_BYTES or rows.nbytes < source_bytes:
                    found.append((number, product.lhs.view.slot, _staging(rows)))
    return found


@lru_cache(MOST_PLANS)
def _staging(rows: SharedRows) -> _Staging:
    return _Staging(rows, [Planned(sweep, 3) for sweep in rows.sweeps()])


@lru_cache(MOST_PLANS)
def _reading_shared(planned: Planned, *products: int) -> Planned:
    """The same plan, with one more array for each of those products."""
    assert isinstance(planned.plan, Plan)
    slots = tuple(
        (product, slot) for slot, product in enumerate(products, FIRST_SLOT + planned.arrays)
    )
    return Planned(
        dataclasses.replace(planned.plan, staged_before=slots), planned.arrays + len(slots)
    )
