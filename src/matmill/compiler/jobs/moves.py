"""Plans the jobs that only move values: stores, gathers and packing."""

from functools import lru_cache, partial
from typing import NoReturn

from matmill.compiler.buffers import Node, Tensor
from matmill.compiler.fusion import FEW_ITEMS
from matmill.compiler.jobs import actions
from matmill.compiler.jobs.actions import Action, Machine, Planned, Spec, Storage
from matmill.compiler.jobs.fused import GroupKey, plan_group
from matmill.compiler.ops.indexing import Bounds
from matmill.compiler.ops.products import Frame
from matmill.cpu.gather.plan import plan_channels, plan_check, plan_gather
from matmill.cpu.pack.plan import Transfer
from matmill.cpu.runtime.code import ErrorCallback
from matmill.cpu.transpose.plan import plan_transpose
from matmill.formats.elements import DType, element_of, has_element, is_real
from matmill.formats.header import Header
from matmill.formats.panels import Panels
from matmill.jit.records import WORD
from matmill.jit.types import i32
from matmill.layout.axes import Axis
from matmill.layout.permutation import plan_permutation
from matmill.layout.sizes import typical


def lower_move(node: Node, storage: Storage, machine: Machine) -> list[Action]:
    own = node.whole
    spec, inputs = storage.spec, node.inputs

    def action(planned: Planned, *tensors: Tensor) -> Action:
        stores_into = (inputs[0].node,) if node.operation in ("store", "put") else ()
        return Action(planned, list(map(storage.location, tensors)), stores_into)

    if not (inputs[-1].size and own.size):
        return []
    match node.operation, inputs:
        case "store", (destination, source):
            planned = _plan_store(spec(destination), spec(source), machine)
            return [action(planned, source, destination)]
        case "check", (indices,):
            check = action(_plan_check(indices.size, node.detail), indices, indices, own)
            length, *error = node.detail
            return [check._replace(on_error=ErrorCallback(partial(_raise, *error), length))]
        case (("take" | "put"), (table, indices, *source)):
            picked = source[0] if source else own
            specs = spec(table), spec(indices), spec(picked)
            planned = _plan_gather(*specs, node.detail, bool(source), machine)
            return [action(planned, table, indices, picked)]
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
def _plan_check(count: int, bounds: Bounds) -> Planned:
    return Planned(plan_check(count, bounds.length, bounds.error is IndexError), 3)


@lru_cache(actions.MOST_PLANS)
def _plan_gather(
    table: Spec, indices: Spec, picked: Spec, axis: int, into_table: bool, machine: Machine
) -> Planned:
    before, after = table.strides[:axis], table.strides[axis + 1 :]
    of_table = (*before, *[0] * len(indices.shape), *after)
    of_indices = (*[0] * len(before), *indices.strides, *[0] * len(after))
    axes = list(map(Axis, picked.shape, zip(of_table, of_indices, picked.strides, strict=True)))
    indexed, size = (table.shape[axis], table.strides[axis]), table.dtype.itemsize
    plan = plan_gather(axes, indexed, size, into_table, machine.target, machine.threads)
    return Planned(plan.in_order() if into_table else plan, 3)


@lru_cache(actions.MOST_PLANS)
def _plan_channels(header: Header, count: int, row_length: int, machine: Machine) -> Planned:
    element = element_of(header.dtype)
    lines, depth = header.stored_shape
    rows = Axis(count, (0, WORD, row_length * element.size))
    factor = actions.prepacked_factor(header)
    plan = plan_channels(factor, (lines, depth), rows, element, machine.target, machine.threads)
    return Planned(plan, 3)


@lru_cache(actions.MOST_PLANS)
def _plan_pack(
    matrices: Spec, header: Header, machine: Machine
) -> tuple[list[Planned], list[Planned]]:
    """Plan the copies into panels, and then the row sums if the layout keeps those."""
    assert isinstance(header.layout, Panels)
    if matrices.header:
        source = actions.prepacked_factor(matrices.header)
    else:
        source = actions.plain_factor(matrices, header.side)
    transfer = Transfer(source, header.stored_shape, machine.target, machine.threads)
    copies = [Planned(sweep, 3) for sweep in transfer.copy(header.layout, header.data_offset)]
    if not header.has_sums:
        return copies, []
    measure = transfer._replace(source=actions.prepacked_factor(header)).measure(
        i32, header.sums_offset
    )
    return copies, [Planned(measure, 3)]


def _raise(message: str, error: type[Exception], failure: bytes) -> NoReturn:
    index, length = memoryview(failure).cast("q")
    raise error(message.format(index=index, length=length, last=length - 1))
