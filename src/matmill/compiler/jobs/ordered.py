"""Plans the jobs in which order matters: jumps, cumulative totals, selections, sorts, searches."""

import math
from functools import lru_cache
from typing import Any

from matmill.compiler.buffers import Node
from matmill.compiler.jobs.actions import MOST_PLANS, Action, Machine, Planned, Spec, Storage
from matmill.cpu.runtime.grid import GridPlan
from matmill.cpu.runtime.jumps import When, plan_jump
from matmill.cpu.scan.cumulative import Cumulative, plan_cumulative
from matmill.cpu.scan.selection import plan_selection
from matmill.cpu.sort.plan import plan_mending, plan_search, plan_sort
from matmill.formats.elements import element_of
from matmill.formats.strided import Strided
from matmill.ir import operators as op
from matmill.jit.types import Type
from matmill.layout.axes import Axis

ORDERED = ("jump", "accumulate", "select", "sort", "mend", "search")


def lower_ordered(node: Node, storage: Storage, machine: Machine) -> list[Action]:
    if node.operation == "jump":
        jump = node.detail
        counter = jump.target if jump.when == "if a turn is left" else node
        read = node.inputs[0] if jump.when == "unless" else counter.whole
        return [Action(_plan_jump(jump.when, jump.length), [storage.location(read)], jump=node)]
    if not node.whole.size:
        return []
    first, *others = node.inputs[::-1] if node.operation == "search" else node.inputs
    tensors = first, node.whole, *others
    planned = _plan(node.operation, node.detail, tuple(map(storage.spec, tensors)), machine)
    return [Action(planned, list(map(storage.location, tensors)))]


@lru_cache(MOST_PLANS)
def _plan_jump(when: When, turns: int) -> Planned:
    return Planned(plan_jump(when, turns), 1)


@lru_cache(MOST_PLANS)
def _plan(operation: str, detail: Any, specs: tuple[Spec, ...], machine: Machine) -> Planned:
    (source, result, *others), target, threads = specs, machine.target, machine.threads
    size, element = math.prod(source.shape), element_of(source.dtype)
    match operation:
        case "accumulate":
            plan = _plan_cumulative(detail, source, result, machine)
        case "select":
            item = Type("uint", 8 * result.dtype.itemsize) if others else None
            plan = plan_selection(size, result.shape[0], item, target)
        case "sort":
            plan = plan_sort(*_as_rows(result), detail, element, target, threads)
        case "mend":
            plan = plan_mending(*_as_rows(result), detail, target, threads)
        case _:
            plan = plan_search(size, others[0].shape[0], element, detail, target, threads)
    return Planned(plan, len(specs))


def _as_rows(x: Spec) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


def _plan_cumulative(how: op.Cumulative, source: Spec, result: Spec, machine: Machine) -> GridPlan:
    axes = list(map(Axis, result.shape, zip(source.strides, result.strides, strict=True)))
    along, total = axes.pop(how.axis), element_of(how.total)
    sides = (Strided(element_of(x.dtype), swapped=not x.dtype.isnative) for x in (source, result))
    kernel = Cumulative(machine.target, how.function, total, *sides)
    return plan_cumulative(kernel, along, axes, machine.threads)
