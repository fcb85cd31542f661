"""Plans one job for a fusion group: products or a convolution, and element-wise nodes."""

from functools import lru_cache
from typing import Any, NamedTuple

from matmill.compiler.buffers import Node, Tensor, owner_of
from matmill.compiler.fusion import FusionGroup, is_final
from matmill.compiler.jobs import actions
from matmill.compiler.jobs.actions import Action, Machine, Planned, Spec, Storage
from matmill.compiler.jobs.product import Argument, ProblemBuilder
from matmill.compiler.memory import Buffer
from matmill.compiler.ops.convolution import ConvolutionOptions
from matmill.compiler.ops.products import Frame, ProductOptions
from matmill.cpu.conv.plan import ConvolutionPlan
from matmill.cpu.conv.planner import plan_convolution
from matmill.cpu.conv.problem import Convolution
from matmill.cpu.gate.plan import GatePlan, is_better, plan_gate
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.problem import Problem, View
from matmill.cpu.gemm.split_k import split_k_plans
from matmill.cpu.mirror.plan import plan_mirrors
from matmill.cpu.pack.factors import prepacked_factor
from matmill.cpu.reduce.shards import sharded_plans
from matmill.cpu.runtime.job import FIRST_SLOT
from matmill.expr.reductions import BEST_INDEX, BEST_VALUE, REDUCTIONS
from matmill.formats.elements import DType, element_of
from matmill.jit.types import Type, i64
from matmill.targets.target import Target


class GroupKey(NamedTuple):
    """A fusion group as a cache key. Its values are numbered: first the arrays, then the terms."""

    frame: Frame
    arrays: tuple[Spec, ...]
    #: Of each node: its operation, its inputs' numbers, its detail and its types.
    terms: tuple[tuple[str, tuple[int, ...], Any, DType, Type | None], ...]
    #: Each a value's number, and where it is stored. Their slots follow those of the arrays.
    outputs: tuple[tuple[int, Spec], ...]


def lower_group(
    group: FusionGroup, stored: set[Node], storage: Storage, machine: Machine
) -> list[Action]:
    nodes = sorted(group.nodes, key=lambda node: node.number)
    shape = group.reduction[0] if group.reduction else nodes[-1].shape
    if 0 in shape:
        return []
    arrays = list(dict.fromkeys([*group.factors, *group.reads]))
    of_array = {x: number for number, x in enumerate(arrays)}
    of_node = {node: number for number, node in enumerate(nodes, len(arrays))}
    terms = []
    for node in nodes:
        inputs = tuple([of_node[x.node] if x.node in of_node else of_array[x] for x in node.inputs])
        terms.append((node.operation, inputs, node.detail, node.dtype, node.working))

    kept = [x.whole for x in nodes if x in stored]
    outputs = [(of_node[x.node], x) for x in kept]
    outputs += [(of_node[store.inputs[1].node], store.inputs[0]) for store in group.stores]
    frame = group.frame[0] if group.frame else Frame.of(shape)
    results = tuple([(value, storage.spec(x)) for value, x in outputs])
    key = GroupKey(frame, tuple(map(storage.spec, arrays)), tuple(terms), results)
    locations = [storage.location(x) for x in (*arrays, *[x for _, x in outputs])]
    stores_into = tuple([store.inputs[0].node for store in group.stores])
    donations = _donations([x for x in kept if not is_final(x.node)], group, storage)
    planned = plan_group(key, machine)
    pairs = zip(_mirrors(planned), locations[len(arrays) :], strict=False)
    mirrors = [Action(mirroring, [output], stores_into) for mirroring, output in pairs]
    if not (rounds := _in_rounds(planned, machine)):
        return [Action(planned, locations, stores_into, donations), *mirrors]
    first, second, size = rounds
    locations.append((Buffer(size), 0))
    return [*(Action(x, locations, stores_into) for x in (first, second)), *mirrors]


@lru_cache(actions.MOST_PLANS)
def _mirrors(planned: Planned) -> list[Planned]:
    """A mirroring job for each output, if the plan computes only a triangle."""
    if isinstance(planned.plan, Plan) and planned.plan.problem.is_triangle:
        return [Planned(mirroring, 1) for mirroring in plan_mirrors(planned.plan)]
    return []


@lru_cache(actions.MOST_PLANS)
def _in_rounds(planned: Planned, machine: Machine) -> tuple[Planned, Planned, int] | None:
    if not isinstance(planned.plan, Plan):
        return None
    if planned.plan.blocks.split:
        first, second, size = split_k_plans(planned.plan, FIRST_SLOT + planned.arrays)
    elif planned.plan.shards > 1:
        first, second, size = sharded_plans(planned.plan, FIRST_SLOT + planned.arrays)
    else:
        return None
    return Planned(first, planned.arrays + 1), Planned(second, planned.arrays + 1), size


def _donations(
    kept: list[Tensor], group: FusionGroup, storage: Storage
) -> tuple[tuple[Node, Node], ...]:
    pairs = []
    for old in group.reads:
        if not old.node.is_given and old.is_whole:
            users = (*group.factors, *group.reads, *[store.inputs[0] for store in group.stores])
            if [owner_of(x.node) for x in users].count(old.node) == 1:
                spec = storage.spec(old)
                pairs += [(new.node, old.node) for new in kept if storage.spec(new) == spec]
    return tuple(pairs)


@lru_cache(actions.MOST_PLANS)
def plan_group(key: GroupKey, machine: Machine) -> Planned:
    problem, convolved = problem_of(key, machine.target)
    arrays = len(key.arrays) + len(key.outputs)
    if convolved:
        return Planned(_plan_convolution(*convolved, problem, machine), arrays)
    if problem.products and len(key.terms) == 1:
        return Planned(_plan_lone_product(problem, key.terms[0][2], machine), arrays)
    return Planned(machine.plan(problem), arrays)


def problem_of(
    key: GroupKey, target: Target
) -> tuple[Problem, tuple[list[Argument], ConvolutionOptions] | None]:
    """With the inputs and the options of a convolution, if the problem is its epilogue."""
    problems = ProblemBuilder(key.frame, target)
    arguments = [Argument(spec, slot) for slot, spec in enumerate(key.arrays, FIRST_SLOT)]
    positions: dict[int, int] = {}
    builder, reduction, convolved = problems.expression, None, None

    def position(number: int) -> int:
        if number not in positions:
            positions[number] = problems.array(arguments[number])
        return positions[number]

    def rounded(number: int) -> int:
        """A half is computed in float32. What reads it must see what a half would hold."""
        if number < len(arguments):
            return position(number)
        element = element_of(key.terms[number - len(arguments)][3])
        return builder.cast(positions[number], element) if element.is_half else positions[number]

    def stored(number: int, out: Spec) -> int:
        """A store into the same type rounds by itself."""
        is_term = number >= len(arguments)
        is_alike = is_term and key.terms[number - len(arguments)][3] == out.dtype
        return position(number) if is_alike else rounded(number)

    for number, (operation, inputs, detail, dtype, working) in enumerate(key.terms, len(arguments)):
        if operation == "product":
            positions[number] = problems.matmul([arguments[i] for i in inputs], dtype, detail)
            continue
        assert working
        if operation == "convolution":
            convolved = [arguments[i] for i in inputs], detail
            positions[number] = builder.cast(problems.sums(detail.method.sums), working)
            continue
        operands = list(map(rounded, inputs))
        if operation == BEST_VALUE:
            positions[number] = builder.reduction(operation, working, *operands)
        elif operation in REDUCTIONS:
            type, reduction = i64 if operation == BEST_INDEX else working, detail
            values = builder.cast(operands[0], working)
            positions[number] = builder.reduction(operation, type, values)
        else:
            positions[number] = builder.apply(operation, working, *operands, detail=detail)

    slots = enumerate(key.outputs, FIRST_SLOT + len(arguments))
    views = [problems.view(Argument(spec, slot)) for slot, (_, spec) in slots]
    results = [stored(*output) for output in key.outputs]
    return problems.problem(results, views, reduction), convolved


def _plan_lone_product(
    problem: Problem, options: ProductOptions, machine: Machine
) -> Plan | GatePlan:
    gate = plan_gate(problem, machine.target, machine.caches, machine.threads)
    if gate and options.is_gate:
        return gate
    plan = machine.plan(problem._replace(is_triangle=options.is_symmetric))
    return gate if gate and is_better(gate, plan) else plan


def _plan_convolution(
    inputs: list[Argument], options: ConvolutionOptions, epilogue: Problem, machine: Machine
) -> ConvolutionPlan:
    def channels_last(view: View) -> View:
        others = list(view.strides)
        channel = others.pop(options.channel_axis)
        return view._replace(strides=(*others, channel))

    (_, strides, dtype, _), slot, *_ = inputs[0]
    x = channels_last(View(slot, element_of(dtype), strides, not dtype.isnative))
    weights, *transformed = (
        prepacked_factor(x.header, at).view for x, at, *_ in inputs if x.header
    )
    epilogue = epilogue._replace(
        shape=(*(x.outputs for x in options.extents), epilogue.shape[options.channel_axis]),
        operands=tuple(map(channels_last, epilogue.operands)),
        outputs=tuple(map(channels_last, epilogue.outputs)),
    )
    matrices = weights, transformed[0] if transformed else None
    problem = Convolution(options.extents, options.method, x, *matrices, epilogue)
    return plan_convolution(problem, machine.target, machine.caches, machine.threads)
