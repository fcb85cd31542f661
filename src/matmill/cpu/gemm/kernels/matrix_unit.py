"""The microkernel for Intel's matrix unit, AMX. It reads the same panels as `OuterKernel`.

The unit has eight registers of up to 16 rows of one vector. One instruction multiplies 16 rows of
lhs by 16 steps of a panel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from matmill.cpu.gemm.kernels.tile import MICROKERNEL, KernelCall, Rows, StartOf, Tile, each_tile
from matmill.jit.function import Function, Variable, signed
from matmill.jit.types import i8, i64, u8
from matmill.jit.values import Operand, Value
from matmill.jit.vectors import load_vector
from matmill.layout.axes import CACHE_LINE, ceil_div
from matmill.targets.target import Dot, Target

#: A register's rows, and the bytes of each.
HEIGHT, WIDTH = 16, 64
#: Of the eight registers, these come first and hold sums. Those of lhs and then of rhs follow.
_SUMS, _REGISTERS = 4, 8
_ROW = u8.vector(WIDTH)


def abreast(rows: int) -> int:
    """How many vectors of a tile with so many rows are summed together."""
    return _SUMS // ceil_div(rows, HEIGHT)


class AmxKernel(NamedTuple):
    """Tiles of `rows` x `vectors`. The sums are 1 x 4 registers, or else 2 x 2 at a time."""

    target: Target
    dot: Dot
    rows: int
    vectors: int
    #: Whether the last vector lies wholly inside the result.
    whole: bool
    #: Cache lines to prefetch for each register of rhs that is loaded.
    prefetches: int = 0

    @property
    def heights(self) -> list[int]:
        """The number of rows in each register for lhs."""
        return [min(HEIGHT, self.rows - row) for row in range(0, self.rows, HEIGHT)]

    @property
    def abreast(self) -> int:
        return abreast(self.rows)

    @signed(MICROKERNEL)
    def generate(self, fn: Function) -> None:
        call = KernelCall(fn.arguments[0])
        of_sums = [height for height in self.heights for _ in range(self.abreast)]
        heights = [*of_sums, *self.heights, *[HEIGHT] * _REGISTERS][:_REGISTERS]
        with configured(fn, heights), each_tile(fn, call) as start_of:
            ahead = fn.variable(start_of(call.ahead))
            for first in range(0, self.vectors, self.abreast):
                part = _Part(fn, self, call, start_of, first)
                part.accumulate(ahead)
                part.store()


@contextmanager
def configured(fn: Function, heights: list[int]) -> Iterator[None]:
    """The former shapes come back, since other libraries set theirs once for each thread."""
    palette, widths = [1] + [0] * 15, [WIDTH, 0] * _REGISTERS + [0] * 16
    former, ours = fn.stack(WIDTH), fn.stack(WIDTH)
    ours.store(fn.table(u8, palette + widths + heights + [0] * 8))
    fn.intrinsic("x86.sttilecfg", None, former)
    fn.intrinsic("x86.ldtilecfg", None, ours)
    yield
    fn.intrinsic("x86.ldtilecfg", None, former)


class _Part:
    """The vectors of one tile whose sums the registers hold together."""

    def __init__(
        self, fn: Function, spec: AmxKernel, call: KernelCall, start_of: StartOf, first: int
    ) -> None:
        self.fn, self.spec, self.call, self.start_of, self.first = fn, spec, call, start_of, first
        self.down, self.across = len(spec.heights), min(spec.abreast, spec.vectors - first)
        self.cells = [(row, column) for row in range(self.down) for column in range(self.across)]
        self.is_cut = not spec.whole and first + self.across == spec.vectors

    def accumulate(self, ahead: Variable) -> None:
        fn, call, dot = self.fn, self.call, self.spec.dot
        lhs, rhs = self.start_of(call.lhs), self.start_of(call.rhs) + self.first * WIDTH
        strides, ahead_step = (call.lhs.stride, call.rhs.stride), call.ahead.stride
        for cell in self.cells:
            self._issue("tilezero", self._sums(*cell))
        size = call.depth * dot.lhs.size
        whole = size - size % WIDTH
        steps = fn.variable(rhs)
        with fn.loop(whole, step=WIDTH) as offset:
            self._multiply(lhs + offset, steps.value, *strides)
            steps.value += strides[1] * HEIGHT
            for line in range(self.spec.prefetches * self.across):
                (ahead.value + line * CACHE_LINE).prefetch(level=2)
            ahead.value += ahead_step * (HEIGHT * self.across // self.spec.vectors)
        with fn.when(whole < size):
            self._multiply_rest(lhs + whole, steps.value, size - whole)

    def _multiply(self, lhs: Value, rhs: Value, lhs_stride: Operand, rhs_stride: Operand) -> None:
        instruction, first_rhs = self.spec.target.matrix_dots[self.spec.dot], _SUMS + self.down
        for column in range(self.across):
            weights = first_rhs + column % (_REGISTERS - first_rhs)
            # This load leaves L1 to lhs.
            self._move("tileloaddt164", weights, rhs + column * WIDTH, rhs_stride)
            for row in range(self.down):
                if not column:
                    start = lhs + lhs_stride * (row * HEIGHT)
                    self._move("tileloadd64", _SUMS + row, start, lhs_stride)
                self._issue(instruction, self._sums(row, column), _SUMS + row, weights)

    def _multiply_rest(self, lhs: Value, rhs: Value, size: Value) -> None:
        """The last bytes along k fill no register, so they are copied and followed by zeros."""
        fn, call, spec = self.fn, self.call, self.spec
        rows = fn.stack(spec.rows * WIDTH, CACHE_LINE)
        steps = fn.stack(HEIGHT * _SUMS * WIDTH, CACHE_LINE)
        with fn.loop(spec.rows) as row:
            (rows + row * WIDTH).store(load_vector(fn, lhs + row * call.lhs.stride, _ROW, size))
        with fn.loop(HEIGHT) as step:
            count = (step * (WIDTH // HEIGHT) < size).select(WIDTH, 0)
            for offset in range(0, self.across * WIDTH, WIDTH):
                vector = load_vector(fn, rhs + (step * call.rhs.stride + offset), _ROW, count)
                (steps + (step * (_SUMS * WIDTH) + offset)).store(vector)
        self._multiply(rows, steps, WIDTH, _SUMS * WIDTH)

    def store(self) -> None:
        fn, call = self.fn, self.call
        if self.is_cut:
            self._store_by_rows()
            return
        with fn.branch((call.partial.start == 0) & (call.addend.start == 0)) as (alone, added):
            with alone:
                self._spill(self.start_of(call.out) + self.first * WIDTH, call.out.stride)
            with added:
                self._store_by_rows()

    def _store_by_rows(self) -> None:
        fn, call, spec = self.fn, self.call, self.spec
        lanes, pitch = spec.target.lanes(spec.dot.accumulator), self.across * WIDTH
        type, spilled = spec.dot.accumulator.vector(lanes), fn.stack(spec.rows * pitch, CACHE_LINE)
        last = call.columns - (spec.vectors - 1) * lanes if self.is_cut else None
        self._spill(spilled, pitch)
        with fn.loop(spec.rows) as row:
            sums = Tile(fn, type, 1, self.across)
            for cell in sums.cells:
                sums[cell] = (spilled + (row * pitch + cell[1] * WIDTH)).load(type)

            def start_of(rows: Rows) -> Value:
                return self.start_of(rows) + (rows.stride * row + rows.step * (self.first * lanes))

            sums.store(fn, call, start_of, last)

    def _spill(self, start: Value, stride: Operand) -> None:
        for row, column in self.cells:
            address = start + (stride * (row * HEIGHT) + column * WIDTH)
            self._move("tilestored64", self._sums(row, column), address, stride)

    def _sums(self, row: int, column: int) -> int:
        return row * self.spec.abreast + column

    def _issue(self, name: str, *registers: int) -> None:
        self.fn.intrinsic(f"x86.{name}", None, *(self.fn.constant(i8, x) for x in registers))

    def _move(self, name: str, register: int, address: Value, stride: Operand) -> None:
        operands = self.fn.constant(i8, register), address, self.fn.coerce(stride, i64)
        self.fn.intrinsic(f"x86.{name}", None, *operands)
