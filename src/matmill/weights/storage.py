"""Writing the bytes of a packed operand, and reading its values back."""

import numpy as np

from matmill.cpu.gemm.problem import Factor, Statistic
from matmill.cpu.pack.driver import encode_pack
from matmill.cpu.pack.factors import plain_factor, prepacked_factor
from matmill.cpu.pack.plan import PackPlan, Transfer
from matmill.cpu.runtime.code import FIRST_ARGUMENT, Step, assemble
from matmill.cpu.runtime.memory import aligned_bytes, this_thread
from matmill.cpu.runtime.pool import runner
from matmill.cpu.runtime.threads import get_num_threads
from matmill.formats.blocks import WIDTH, Blocks
from matmill.formats.catalog import Interchange
from matmill.formats.elements import DTYPES, Array
from matmill.formats.header import Header
from matmill.formats.panels import Panels
from matmill.jit.types import f32, i32
from matmill.layout.axes import Shape, round_up
from matmill.targets import selection


def run_sweep(
    sweep: PackPlan, source: Array, destination: Array, scales: Array | None = None
) -> None:
    bindings = [word for number in range(3) for word in (FIRST_ARGUMENT + number, 0)]
    code = assemble([Step(encode_pack(sweep), bindings)])
    scales = destination if scales is None else scales
    runner()(code.content, this_thread.scratch, source, destination, scales)


def scales_of(header: Header, memory: Array) -> Array:
    """The lines' scales, for the format "int8"."""
    return np.ndarray(header.stored_shape[:-1], np.float32, memory, header.scales_offset)


def measure_scales(array: Array, source: Factor, shape: Shape) -> Array:
    scales = np.ones(shape[:-1], np.float32)
    if all(shape):
        run_sweep(_transfer(source, shape).measure(f32, 0), array, scales)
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
        source = source._replace(statistic=Statistic(f32, 0) if quantize else None)
        for sweep in _transfer(source, shape).copy(header.layout, header.data_offset):
            run_sweep(sweep, array, memory, scales)
        if header.has_sums:
            sweep = _transfer(prepacked_factor(header), shape).measure(i32, header.sums_offset)
            run_sweep(sweep, memory, memory)
    if scales is not None:
        scales_of(header, memory)[...] = scales
    return seal(header, memory)


def repacked(old: Header, new: Header, memory: Array) -> Array:
    """The same values in other panels."""
    scales = scales_of(old, memory) if old.format == "int8" else None
    return write_panels(new, memory, prepacked_factor(old), scales=scales)


def write_blocks(kind: Interchange, rows: Array, memory: Array, offset: int) -> None:
    """Import `rows`, (*batch, lines, bytes). All but a matrix's last lot must fill whole panels."""
    if rows.size:
        rows = rows if rows.strides[-1] == 1 else rows.copy()
        source = plain_factor(rows, "lhs")._replace(depth_stride=kind.block_bytes)
        shape = (*rows.shape[:-1], rows.shape[-1] // kind.block_bytes)
        run_sweep(_transfer(source, shape).imported(kind, offset), rows, memory)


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
    layout, transfer = header.layout, _transfer(prepacked_factor(header), header.stored_shape)
    *batch, lines, depth = shape = header.stored_shape
    if isinstance(layout, Blocks):
        room = (*batch, round_up(depth, layout.step_depth), round_up(lines, WIDTH))
        padded = np.empty(room, np.float32)
        if padded.size:
            run_sweep(transfer.expand(layout), memory, padded)
        return padded[..., :depth, :lines].mT
    scaled = header.format == "int8"
    element = f32 if scaled else layout.element
    values = np.empty(shape, DTYPES[element])
    for sweep in transfer.copy(Panels(element, 1), 0) if values.size else ():
        run_sweep(sweep, memory, values)
    if scaled:
        values *= scales_of(header, memory)[..., None]
    return values


def _transfer(source: Factor, shape: Shape) -> Transfer:
    return Transfer(source, shape, selection.current(), get_num_threads())
