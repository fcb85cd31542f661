"""Writing the bytes of a packed operand, and reading its values back."""

import numpy as np

from matmill.cpu.encode.transfer import SOURCE_SLOT, Transfer
from matmill.cpu.runtime.memory import aligned_bytes
from matmill.cpu.runtime.threads import get_num_threads
from matmill.cpu.schedule.problem import Factor, Surveyed, View
from matmill.formats.blocks import WIDTH, Blocks
from matmill.formats.elements import DTYPES, Array, element_of
from matmill.formats.header import Header, lines_first
from matmill.formats.interchange import Interchange
from matmill.formats.panels import Panels
from matmill.jit.types import f32, i32
from matmill.layout.axes import Shape, compact_strides, round_up
from matmill.ops.launch import run_job
from matmill.targets import selection


def plain_factor(array: Array, side: str, slot: int = SOURCE_SLOT) -> Factor:
    """One side of a product, with strides for (*batch, lines)."""
    *lines, depth_stride = lines_first(array.strides, side, 0)
    if lines_first(array.shape, side)[-1] <= 1:
        depth_stride = array.itemsize
    view = View(slot, element_of(array.dtype), tuple(lines), not array.dtype.isnative)
    return Factor(view, depth_stride)


def packed_factor(header: Header, slot: int = SOURCE_SLOT) -> Factor:
    *batch, lines, depth = header.stored_shape
    layout = header.layout
    matrices = compact_strides(tuple(batch), layout.matrix_bytes(lines, depth))
    strides = (*matrices, layout.line_bytes(depth))
    view = View(slot, layout.element, strides, offset=header.data_offset)
    return Factor(view, layout.element.size, layout)


def scales_of(header: Header, memory: Array) -> Array:
    """The lines' scales, for the format "int8"."""
    return np.ndarray(header.stored_shape[:-1], np.float32, memory, header.scales_offset)


def measure_scales(array: Array, source: Factor, shape: Shape) -> Array:
    scales = np.ones(shape[:-1], np.float32)
    if all(shape):
        run_job(_transfer(source, shape).survey(f32, 0), array, scales)
    return scales


def write_panels(
    header: Header,
    array: Array,
    source: Factor,
    memory: Array | None = None,
    scales: Array | None = None,
    *,
    quantize: bool = False,
) -> Array:
    """The bytes for the values that `source` describes in `array`, or for those over `scales`."""
    assert isinstance(header.layout, Panels)
    memory, shape = begin(header, memory), header.stored_shape
    if all(shape):
        source = source._replace(surveyed=Surveyed(f32, 0) if quantize else None)
        for job in _transfer(source, shape).copy(header.layout, header.data_offset):
            run_job(job, array, memory, memory if scales is None else scales)
        if header.has_sums:
            job = _transfer(packed_factor(header), shape).survey(i32, header.sums_offset)
            run_job(job, memory, memory)
    if scales is not None:
        scales_of(header, memory)[...] = scales
    return seal(header, memory)


def write_blocks(kind: Interchange, rows: Array, memory: Array, offset: int) -> None:
    """Import `rows`, the bytes of whole lines. All but the last lot must fill whole panels."""
    shape = (len(rows), rows.shape[1] // kind.block_bytes)
    if all(shape):
        line = shape[1] * kind.blocks.step_bytes
        memory[offset + len(rows) // WIDTH * WIDTH * line :][
            : len(rows) % WIDTH and WIDTH * line
        ] = 0
        rows = rows if rows.strides[1] == 1 else rows.copy()
        source = plain_factor(rows, "lhs")._replace(depth_stride=kind.block_bytes)
        run_job(_transfer(source, shape).imported(kind, offset), rows, memory)


def begin(header: Header, memory: Array | None = None) -> Array:
    """Memory with all but the panels zeroed. It passes for a packed operand only once sealed."""
    memory = aligned_bytes(header.nbytes) if memory is None else memory[: header.nbytes]
    memory[: header.data_offset] = memory[header.data_end :] = 0
    return memory


def seal(header: Header, memory: Array) -> Array:
    memory[: header.data_offset] = np.frombuffer(header.to_bytes(), np.uint8)
    return memory


def read_lines(header: Header, memory: Array) -> Array:
    """The values, with shape (*batch, lines, depth)."""
    layout, transfer = header.layout, _transfer(packed_factor(header), header.stored_shape)
    *batch, lines, depth = shape = header.stored_shape
    if isinstance(layout, Blocks):
        padded = np.empty(
            (*batch, round_up(depth, layout.step_depth), round_up(lines, WIDTH)), "f4"
        )
        if padded.size:
            run_job(transfer.expand(layout), memory, padded)
        return padded[..., :depth, :lines].mT
    scaled = header.format == "int8"
    element = f32 if scaled else layout.element
    values = np.empty(shape, DTYPES[element])
    for job in transfer.copy(Panels(element, 1), 0) if values.size else ():
        run_job(job, memory, values)
    if scaled:
        values *= scales_of(header, memory)[..., None]
    return values


def take_lines(header: Header, memory: Array, wanted: Array) -> Array:
    """Some lines of one matrix, by their numbers."""
    layout, (lines, depth) = header.layout, header.stored_shape
    taken = layout.take(memory[header.data_offset : header.data_end], lines, depth, wanted)
    if isinstance(layout, Blocks):
        header = header._replace(shape=(len(wanted), depth), side="lhs")
        memory = np.concatenate([memory[: header.data_offset], taken])
        return read_lines(header, memory)
    return taken * scales_of(header, memory)[wanted, None] if header.format == "int8" else taken


def _transfer(source: Factor, shape: Shape) -> Transfer:
    return Transfer(source, shape, selection.current(), get_num_threads())
