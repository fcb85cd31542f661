"""The form for a matrix unit, which takes the place of patches wherever that has the dot."""

from collections.abc import Iterable

from matmill.cpu.conv import plan
from matmill.cpu.conv.forms.patches import Patches
from matmill.cpu.conv.kernels.unfolding_driver import UnfoldingConvolver
from matmill.cpu.conv.plan import COPIED, ROW, SINGLE, Areas, Cycles, Tile
from matmill.cpu.conv.problem import Convolution
from matmill.cpu.conv.records import MOST_ROWS
from matmill.cpu.gemm.kernels.matrix_unit import HEIGHT, WIDTH, AmxKernel
from matmill.cpu.gemm.microkernels import WORTH_PREFETCHING
from matmill.jit.compiler import Kernel
from matmill.layout.axes import ceil_div, padded_pitch, round_up
from matmill.layout.sizes import largest
from matmill.lazy import lazy
from matmill.targets.target import Target

#: In cycles: an instruction, with what its loads do not hide, and setting the unit up for a call.
_INSTRUCTION, _SETTING_UP = 24, 400


class Unfolded(Patches):
    form, manner = "unfolded", "directly, on the matrix unit"

    @classmethod
    def tiles_for(cls, problem: Convolution, target: Target) -> Iterable[Tile]:
        return [SINGLE] if problem.method.suits_matrix_unit(target) else []

    @property
    def driver(self) -> Kernel:
        return UnfoldingConvolver(self.target, self.problem.method.dot.lhs.size)

    @lazy
    def tile_rows(self) -> int:
        """Those of the table."""
        return MOST_ROWS

    @lazy
    def streams(self) -> list[tuple[int, int, int, bool]]:
        return []

    @property
    def dots(self) -> list[Kernel | None]:
        dot, passes = self.problem.method.dot, ceil_div(largest(self.pixels), self._matrix_rows)
        is_far = self._weight_bytes(self.columns) > WORTH_PREFETCHING

        def kernel(columns: int) -> Kernel:
            shape = self._matrix_rows, ceil_div(columns, self.lanes)
            return AmxKernel(self.target, dot, *shape, True, ceil_div(HEIGHT, passes) * is_far)

        return [kernel(columns) if columns else None for columns in self._widths]

    @property
    def areas(self) -> Areas:
        areas, rows = super().areas, self.pixels + self._matrix_rows
        unfolded = rows, padded_pitch(self.problem.chunk * self._tap_bytes + WIDTH)
        return areas | {"sums": (rows, areas["sums"][1]), "unfolded": unfolded}

    @property
    def details(self) -> dict[str, int]:
        return super().details | {"matrix_rows": self._matrix_rows}

    def summing(self) -> Cycles:
        taps, chunk = self.problem.taps, self.problem.chunk
        chunks, vectors = ceil_div(taps, chunk), ceil_div(chunk * self._tap_bytes, WIDTH)
        panels = ceil_div(self.block_columns, self.problem.method.layout.width)
        down = round_up(self.pixels, self._matrix_rows) // HEIGHT
        instructions = down * ceil_div(self.block_columns, self.lanes) * vectors
        spilt = plan.spilt(self.pixels * vectors * WIDTH, self.caches)
        work = chunks * (instructions * _INSTRUCTION + panels * (_SETTING_UP + spilt))
        work = self._beside_weights(work, self._weight_bytes(self.block_columns))
        unfolding = self.pixels * (chunks * vectors * COPIED + taps / self._joined_taps * ROW)
        if chunks > 1:
            return Cycles(work + unfolding, self._reading())
        return Cycles(work, self._reading() + unfolding)

    @property
    def _matrix_rows(self) -> int:
        return HEIGHT * (1 + (largest(self.pixels) > HEIGHT))

    @property
    def _tap_bytes(self) -> int:
        return self.problem.method.tap_depth * self.problem.method.dot.lhs.size

    def _weight_bytes(self, columns: int) -> int:
        method = self.problem.method
        return method.layout.matrix_bytes(columns, self.problem.taps * method.tap_depth)
