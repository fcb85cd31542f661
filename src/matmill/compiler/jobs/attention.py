"""Plans the jobs of an attention node."""

from functools import lru_cache

from matmill.compiler.fusion import FusionGroup
from matmill.compiler.jobs.actions import MOST_PLANS, Action, Machine, Planned, Spec, Storage
from matmill.compiler.memory import Buffer
from matmill.compiler.ops.attention import AttentionOptions
from matmill.cpu.attention.plan import AttentionProblem, plan_attention
from matmill.cpu.gemm.problem import View
from matmill.cpu.runtime.job import FIRST_SLOT
from matmill.formats.elements import element_of

#: Its place among the arrays. The result, q, k and v come before it.
_SCALE = 4


def lower_attention(group: FusionGroup, storage: Storage, machine: Machine) -> list[Action]:
    (node,) = group.nodes
    if 0 in node.shape:
        return []
    stored = [store.inputs[0] for store in group.stores]
    out = stored[0] if stored else node.whole
    arrays = (out, *node.inputs)
    steps, parts_bytes = _plan(tuple(map(storage.spec, arrays)), node.detail, machine)
    locations = list(map(storage.location, arrays))
    if parts_bytes:
        locations.append((Buffer(parts_bytes), 0))
    return [Action(planned, locations, tuple(x.node for x in stored)) for planned in steps]


@lru_cache(MOST_PLANS)
def _plan(
    specs: tuple[Spec, ...], options: AttentionOptions, machine: Machine
) -> tuple[list[Planned], int]:
    out, q, k, *_ = specs
    *batch, heads, queries, value_depth = out.shape
    groups, lengths = k.shape[-3], len(specs) - 1 - options.ragged
    batch += specs[-1].shape * options.ragged

    def view(number: int, has_heads: bool = False) -> View:
        _, strides, dtype, _ = specs[number]
        if has_heads:
            strides = (*strides[:-3], strides[-3] * (heads // groups), *strides[-3:])
        if options.ragged and number < _SCALE:  # Each sequence finds its place at run time.
            strides = (0, *strides)
        return View(FIRST_SLOT + number, element_of(dtype), strides, not dtype.isnative)

    problem = AttentionProblem(
        outer=(*batch, groups),
        heads=heads // groups,
        queries=queries,
        keys=k.shape[-2],
        depth=q.shape[-1],
        value_depth=value_depth,
        causal=options.causal,
        narrows=options.narrows,
        out=view(0, has_heads=True),
        q=view(1, has_heads=True),
        k=view(2),
        v=view(3),
        scale=view(_SCALE),
        mask=view(5, has_heads=True) if options.has_mask else None,
        lengths=view(lengths) if options.has_lengths else None,
        starts=view(lengths + 1) if options.ragged else None,
    )
    plans = plan_attention(problem, machine.target, machine.threads)
    return [Planned(plan, len(specs)) for plan in plans], plans[0].parts_bytes
