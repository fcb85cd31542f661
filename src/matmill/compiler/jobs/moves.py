"""Plans the jobs that only move values: stores, gathers and packing."""

from functools import lru_cache

from matmill.compiler.buffers import Node, Tensor
from matmill.compiler.fusion import FEW_ITEMS
from matmill.compiler.jobs import actions
from matmill.compiler.jobs.actions import Action, Machine, Planned, Spec, Storage
from matmill.compiler.jobs.fused import GroupKey, plan_group
from matmill.compiler.ops.gathering import Bounds
from matmill.compiler.ops.products import Frame
from matmill.cpu.gather.kernels import GatherKernel, Interpolator
from matmill.cpu.gather.plan import GatherPlan, plan_channels, plan_check, plan_gather
from matmill.cpu.pack.factors import plain_factor, prepacked_factor
from matmill.cpu.pack.plan import Transfer
from matmill.cpu.runtime.code import ErrorCallback
from matmill.cpu.transpose.plan import plan_transpose
from matmill.formats.elements import DType, element_of, has_element, is_real
from matmill.formats.header import Header
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.ir.errors import BadIndex
from matmill.jit.records import WORD
from matmill.jit.types import Type, i32
from matmill.layout.axes import Axis
from matmill.layout.permutation import plan_permutation
from matmill.layout.sizes import typical


def lower_move(node: Node, storage: Storage, machine: Machine) -> list[Action]:
    own = node.whole
    spec, inputs = storage.spec, node.inputs

    def action(planned: Planned, *tensors: Tensor) -> Action:
        stores_into = (inputs[0].node,) if node.operation in ("store", "put") else ()
        result = Action(planned, list(map(storage.location, tensors)), stores_into)
        if not node.may_raise:
            return result
        length, *error = node.detail
        return result._replace(on_error=ErrorCallback(BadIndex(*error), length))

    if not (inputs[-1].size and own.size):
        return []
    match node.operation, inputs:
        case "store", (destination, source):
            planned = _plan_store(spec(destination), spec(source), machine)
            return [action(planned, source, destination)]
        case "check", (indices,):
            planned = _plan_check(indices.size, indices.dtype, node.detail, machine)
            return [action(planned, indices, indices, own)]
        case "take", (table, indices):
            planned = _plan_gather(spec(table), spec(indices), spec(own), node.may_raise, machine)
            return [action(planned, table, indices, own)]
        case "put", (table, indices, source):
            planned = _plan_scatter(*map(spec, inputs), node.detail, machine)
            return [action(planned, table, indices, source)]
        case "blend", (table, indices, weights):
            planned = _plan_blend(spec(table), spec(indices), spec(own), machine)
            return [action(planned, table, indices, own, weights)]
        case "channels", (prepacked, indices):
            planned = _plan_channels(prepacked.header, indices.size, node.shape[-1], machine)
            return [action(planned, prepacked, indices, own)]
    (matrices,) = inputs
    copies, statistics = _plan_pack(spec(matrices), node.detail, machine)
    measuring = [action(x, own, own, own) for x in statistics]
    return [action(x, matrices, own, own) for x in copies] + measuring


def moves_in_tiles(destination: DType, source: DType) -> bool:
    """Whether the transpose kernel can copy from the one type to the other."""
    if source == destination:
        return not source.hasobject and source.itemsize in (1, 2, 4, 8, 16)
    converts = is_real(destination) and (is_real(source) or source.char in "bB")
    return converts and source.isnative and destination.isnative


@lru_cache(actions.MOST_PLANS)
def _plan_store(destination: Spec, source: Spec, machine: Machine) -> Planned:
    read, written = source.dtype, destination.dtype
    sizes = read.itemsize, written.itemsize
    permutation = plan_permutation(source.shape, source.strides, destination.strides, sizes)
    is_fill = not any(source.strides)
    is_small = typical(permutation.items) <= FEW_ITEMS
    if has_element(read) and (is_small or is_fill or not moves_in_tiles(written, read)):
        key = GroupKey(Frame.of(source.shape), (source,), (), ((0, destination),))
        return plan_group(key, machine)
    conversion = None if read == written else (element_of(read), element_of(written))
    plan = plan_transpose(permutation, conversion, machine.target, machine.caches, machine.threads)
    return Planned(plan, 2)


@lru_cache(actions.MOST_PLANS)
def _plan_check(count: int, dtype: DType, bounds: Bounds, machine: Machine) -> Planned:
    limits = bounds.length, bounds.error is IndexError
    return Planned(plan_check(count, _access(dtype), *limits, machine.target, machine.threads), 3)


@lru_cache(actions.MOST_PLANS)
def _plan_gather(
    table: Spec, indices: Spec, picked: Spec, checks: bool, machine: Machine
) -> Planned:
    item, index = _bits_of(table.dtype), _access(indices.dtype)
    kernel = GatherKernel(machine.target, item, index, checks, "single", into_table=False)
    return Planned(_plan_by_indices(kernel, table, indices, picked, machine), 3)


@lru_cache(actions.MOST_PLANS)
def _plan_scatter(
    table: Spec, indices: Spec, source: Spec, function: str | None, machine: Machine
) -> Planned:
    item = element_of(table.dtype) if function else _bits_of(table.dtype)
    index = _access(indices.dtype)
    kernel = GatherKernel(machine.target, item, index, False, "single", True, function)
    return Planned(_plan_by_indices(kernel, table, indices, source, machine).in_order(), 3)


@lru_cache(actions.MOST_PLANS)
def _plan_blend(table: Spec, indices: Spec, result: Spec, machine: Machine) -> Planned:
    kernel = Interpolator(machine.target, element_of(table.dtype), indices.shape[-1], "single")
    return Planned(_plan_by_indices(kernel, table, indices, result, machine), 4)


def _plan_by_indices(
    kernel: GatherKernel | Interpolator, table: Spec, indices: Spec, picked: Spec, machine: Machine
) -> GatherPlan:
    strides = zip(table.strides, indices.strides, picked.strides, strict=False)
    axes, indexed = list(map(Axis, picked.shape, strides)), (table.shape[-1], table.strides[-1])
    if not (isinstance(kernel, GatherKernel) and kernel.into_table):  # Its order does not matter.
        axes.sort(key=lambda axis: -abs(axis.strides[-1]))
    return plan_gather(kernel, axes, indexed, machine.threads)


def _access(dtype: DType) -> Strided:
    return Strided(element_of(dtype), swapped=not dtype.isnative)


def _bits_of(dtype: DType) -> Type:
    return Type("uint", 8 * dtype.itemsize)


@lru_cache(actions.MOST_PLANS)
def _plan_channels(header: Header, count: int, row_length: int, machine: Machine) -> Planned:
    element = element_of(header.dtype)
    lines, depth = header.stored_shape
    rows = Axis(count, (0, WORD, row_length * element.size))
    factor = prepacked_factor(header)
    plan = plan_channels(factor, (lines, depth), rows, element, machine.target, machine.threads)
    return Planned(plan, 3)


@lru_cache(actions.MOST_PLANS)
def _plan_pack(
    matrices: Spec, header: Header, machine: Machine
) -> tuple[list[Planned], list[Planned]]:
    """Plan the copies into panels, and then the row sums if the layout keeps those."""
    assert isinstance(header.layout, Panels)
    if matrices.header:
        source = prepacked_factor(matrices.header)
    else:
        source = plain_factor(matrices, header.side)
    transfer = Transfer(source, header.stored_shape, machine.target, machine.threads)
    copies = [Planned(sweep, 3) for sweep in transfer.copy(header.layout, header.data_offset)]
    if not header.has_sums:
        return copies, []
    measure = transfer._replace(source=prepacked_factor(header)).measure(i32, header.sums_offset)
    return copies, [Planned(measure, 3)]
