"""Plans the jobs of a "paged" node."""

from functools import lru_cache

from matmill.compiler.buffers import Node
from matmill.compiler.jobs.actions import MOST_PLANS, Action, Machine, Planned, Spec, Storage
from matmill.compiler.memory import Buffer
from matmill.cpu.paged.plan import PagedProblem, plan_paged
from matmill.cpu.paged.records import OPERANDS, OUT, Heads
from matmill.formats.elements import element_of
from matmill.formats.pages import PAGE, PageLayout
from matmill.ir.operators import PagedAttention

#: The result and the inputs that are always there. The sinks and four rotations may follow.
_REQUIRED, _ROTATIONS = 8, 4
#: Longer than any sequence.
_NO_WINDOW = 1 << 47


def lower_paged(node: Node, storage: Storage, machine: Machine) -> list[Action]:
    if 0 in node.shape:
        return []
    arrays, optional = [node.whole, *node.inputs], len(node.inputs) + 1 - _REQUIRED
    has_sinks, rotates = optional % _ROTATIONS == 1, optional >= _ROTATIONS
    # The result stands in for what is missing, which no kernel reads.
    arrays[_REQUIRED:_REQUIRED] = [node.whole] * (not has_sinks)
    arrays += [node.whole] * (_ROTATIONS * (not rotates))
    specs, how = tuple(map(storage.spec, arrays)), node.detail._replace(layer=0)
    steps, parts_bytes = _plan(specs, how, has_sinks, rotates, machine)
    locations = list(map(storage.location, arrays))
    locations.append((Buffer(parts_bytes), 0) if parts_bytes else locations[0])
    return [Action(planned, locations, (node.inputs[0].node,)) for planned in steps]


@lru_cache(MOST_PLANS)
def _plan(
    specs: tuple[Spec, ...], how: PagedAttention, has_sinks: bool, rotates: bool, machine: Machine
) -> tuple[list[Planned], int]:
    out, cache, q, k, v, positions, sequences, table, sinks, *rotations = specs
    (groups, tokens, depth), most_keys = k.shape, table.shape[1] * PAGE
    groups, count = int(groups), int(q.shape[0] // groups)
    layout = PageLayout(element_of(cache.dtype), int(depth), int(v.shape[2]))
    strides = (
        (count * out.strides[1], out.strides[0]),
        (cache.strides[1], 0),
        (count * q.strides[0], q.strides[1]),
        *((x.strides[0], x.strides[1]) for x in (k, v)),
        *((0, x.strides[0]) for x in (positions, sequences)),
        (0, 0),
        (count * sinks.strides[0], 0),
        *((0, x.strides[1]) for x in rotations),
    )
    problem = PagedProblem(
        Heads(machine.target, layout, count, how.scale, how.softcap, has_sinks, rotates),
        groups,
        tokens,
        window=how.window or _NO_WINDOW,
        page_stride=cache.strides[0],
        table_stride=table.strides[0],
        q_head_stride=q.strides[0],
        strides=strides,
        most_keys=most_keys,
    )
    plans, parts_bytes = plan_paged(problem, machine.threads)
    return [Planned(plan, OPERANDS - OUT) for plan in plans], parts_bytes
