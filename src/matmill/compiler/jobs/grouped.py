"""Plans the job of a "grouped" node."""

from dataclasses import replace
from functools import lru_cache

from matmill.compiler.buffers import Node
from matmill.compiler.jobs.actions import MOST_PLANS, Action, Machine, Planned, Spec, Storage
from matmill.compiler.jobs.fused import GroupKey, problem_of
from matmill.compiler.ops.products import Frame, ProductOptions
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.grouped.plan import TALLEST, GroupedPlan, Operand, block_columns
from matmill.formats.elements import arithmetic, element_of
from matmill.formats.header import PER_LINE
from matmill.formats.parts import Part, Spacing
from matmill.layout.sizes import largest

#: Blocks of a plain matrix are whole tiles on any target.
_PLAIN_UNIT = 64


def lower_grouped(node: Node, storage: Storage, machine: Machine) -> list[Action]:
    if 0 in node.shape:
        return []
    x, stack, *numbers, ends = node.inputs
    specs = tuple(map(storage.spec, (x, stack, *numbers, node.whole)))
    locations = list(map(storage.location, (x, stack, *numbers, node.whole, ends)))
    if stack.header:
        locations[1] = stack.node, Part(stack.header, stack.offset).entry(0).offset
    return [Action(_plan(specs, node.detail, machine), locations)]


@lru_cache(MOST_PLANS)
def _plan(specs: tuple[Spec, ...], extras: tuple[str, ...], machine: Machine) -> Planned:
    x, stack, *numbers, out = specs
    groups, rows, header = stack.shape[0], x.shape[0], stack.header
    shape = depth, columns = int(stack.shape[1]), int(stack.shape[2])
    unit = header.layout.width if header else _PLAIN_UNIT
    width = block_columns(largest(groups), largest(rows), shape, unit, machine.threads)
    if header:
        block = header._replace(shape=(depth, width), apart=None)
        matrix = Spec(block.shape, (), stack.dtype, block)
        moving = Operand(0, Spacing.of(header).panels, header.layout.line_bytes(depth))
    else:
        matrix = Spec((depth, width), tuple(map(int, stack.strides[1:])), stack.dtype)
        moving = Operand(0, stack.strides[0], matrix.strides[1])
    x_strides, size = tuple(map(int, x.strides)), out.dtype.itemsize
    operands = (
        Operand(x_strides[0], 0, 0),
        moving,
        *(Operand(0, each.strides[0], PER_LINE) for each in numbers),
        Operand(columns * size, 0, size),
    )
    per_line = [Spec((width,), (PER_LINE,), each.dtype) for each in numbers]

    def product(height: int) -> Plan:
        arrays = Spec((height, depth), x_strides, x.dtype), matrix, *per_line
        frame, working = Frame((height, width)), arithmetic(element_of(out.dtype))
        options, inputs = ProductOptions(frame, extras=extras), tuple(range(len(arrays)))
        terms = (("product", inputs, options, out.dtype, working),)
        result = len(arrays), Spec(frame.shape, (columns * size, size), out.dtype)
        return _plan_piece(GroupKey(frame, arrays, terms, (result,)), machine)

    products = tuple(map(product, range(1, min(largest(rows), TALLEST) + 1)))
    plan = GroupedPlan(groups, rows, depth, columns, width, products, operands, machine.threads)
    return Planned(plan, len(specs) + 1)


@lru_cache(MOST_PLANS)
def _plan_piece(key: GroupKey, machine: Machine) -> Plan:
    return replace(machine, threads=1).plan(problem_of(key, machine.target)[0])
