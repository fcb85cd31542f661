"""A plan as a job for the driver: kernels compiled, scratch laid out, strides worked out."""

import itertools
import math
from typing import NamedTuple

from matmill.cpu.gemm import records
from matmill.cpu.gemm.driver import Multiplier
from matmill.cpu.gemm.kernels.block import BlockStrides
from matmill.cpu.gemm.kernels.epilogue import Finish
from matmill.cpu.gemm.method import Method
from matmill.cpu.gemm.microkernels import (
    dot_table,
    lookahead,
    looks_below,
    outlier_kernel,
    warms,
)
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.problem import DEPTH_SLOT, Factor, Product, Surveyed, View
from matmill.cpu.gemm.records import (
    HELD_PER_PRODUCT,
    NO_OPERAND,
    Held,
    Multiplication,
    Outliers,
    Place,
    Side,
    Source,
)
from matmill.cpu.gemm.shared import Shared, shared_factor
from matmill.cpu.gemm.split_k import segments_of
from matmill.cpu.pack.elements import Stage
from matmill.cpu.pack.records import Staging
from matmill.cpu.pack.selection import Stager, plan_survey
from matmill.cpu.reduce.rows import RowTotals, kept_bytes
from matmill.cpu.reduce.topk import ABREAST, Selecting, Selector
from matmill.cpu.reduce.tournament import NODE_BYTES
from matmill.cpu.runtime.grid import EncodedJob, Grid, address_or_null
from matmill.cpu.runtime.job import JOB_SLOT, SCRATCH_BYTES, SCRATCH_SLOT, Job
from matmill.expr.expression import ExpressionBuilder
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.compiler import BASELINE, Kernel, address_of
from matmill.jit.records import WORD, pack_words
from matmill.jit.types import Type
from matmill.layout.axes import (
    CACHE_LINE,
    Gather,
    Strides,
    ceil_div,
    compact_strides,
    offset_table,
    padded_pitch,
    round_up,
)
from matmill.layout.sizes import largest, maximum
from matmill.targets.target import Target

#: Tournaments up to this size lie in scratch, within the room that blocks leave.
_SMALL_TOURNAMENTS = 256 << 10
_NOWHERE = Place.pack(operand=NO_OPERAND)
_NO_SOURCE = Source.pack(held=-1)
_NO_SIDE = Side.pack(survey=_NO_SOURCE, stage=_NO_SOURCE)


def encode_product(plan: Plan, free_slot: int) -> EncodedJob:
    """`free_slot` is the first slot after those that the plan names."""
    encoder = _Encoder(plan, free_slot)
    return encoder.job()._replace(shared_bytes=encoder.shared_bytes)


class _Sums(NamedTuple):
    """Where in scratch a product's sums lie."""

    offset: int
    stride: int
    step: int
    #: From the total of the earlier segments to the current one.
    segment_stride: int
    #: Where the finish finds them, and its stride there.
    final_offset: int
    final_stride: int


class _Encoder:
    def __init__(self, plan: Plan, free_slot: int) -> None:
        self.plan, self.problem, self.blocks = plan, plan.problem, plan.blocks
        self.free_slot = free_slot
        self.shared = {
            (number, side): (factor, slot)
            for number, side, slot in plan.staged_before
            if (factor := shared_factor(plan, number, side))
        }
        self.shared_bytes = self.tables_offset = 0
        self.tables = b""
        #: For each survey that has been placed, the bytes from one of its planes to the next.
        self.planes: dict[Surveyed, int] = {}
        self.scratch_used = round_up(HELD_PER_PRODUCT * len(plan.methods) * Held.size, CACHE_LINE)
        self.holds = itertools.count(step=Held.size)
        *self.batch, self.rows, self.columns = plan.problem.shape
        if plan.stacked:
            self.rows *= self.batch.pop()
        counts = ceil_div(self.rows, self.blocks.rows), ceil_div(self.columns, self.blocks.columns)
        outer, inner = counts[::-1] if self.blocks.downwards else counts
        if self.blocks.strip:
            lengths = outer, plan.strips, self.blocks.strip
        else:
            lengths = segments_of(plan).number if self.blocks.split else 1, outer, inner
        self.grid = Grid((*self.batch, *lengths))

    def job(self) -> EncodedJob:
        plan, problem, blocks = self.plan, self.problem, self.blocks
        still = (0,) * len(self.batch)
        self.grid.counter((*still, *self._in_order(blocks.rows, 0)))
        self.grid.counter((*still, *self._in_order(0, blocks.columns)))
        self.grid.counter((*still, *self._in_order(0, 0, blocks.split and plan.methods[0].segment)))

        pairs = list(zip(problem.products, plan.methods, strict=True))
        sums = [self._place_sums(*pair) for pair in pairs]
        finish_strides = []
        if plan.finish or problem.surveys:
            for each in sums:
                self.grid.operand(SCRATCH_SLOT, each.final_offset)
                finish_strides.append(BlockStrides.pack(row=each.final_stride))
            for surveyed, of_rows in problem.surveys:
                size = surveyed.result.size
                self._place_survey(surveyed, blocks.rows if of_rows else blocks.columns)
                finish_strides.append(BlockStrides.pack(row=0 if of_rows == plan.turned else size))
        if plan.finish:
            folded = [False] * len(problem.operands) + problem.folded_outputs
            for view, is_folded in zip((*problem.operands, *problem.outputs), folded, strict=True):
                self._folded(view) if is_folded else self._moving(view)
                row, column = view.strides[:-3:-1] if plan.turned else view.strides[-2:]
                finish_strides.append(BlockStrides.pack(row=row, column=column))
            finish_strides += self._finish_memory()

        header_bytes = Multiplication.size + len(pairs) * records.Product.size
        self.tables_offset = Job.size + header_bytes + sum(map(len, finish_strides))
        products = [self._product(i, *pair, sums[i]) for i, pair in enumerate(pairs)]
        header = Multiplication.pack(
            rows=self.rows,
            columns=self.columns,
            block_rows=blocks.rows,
            block_columns=blocks.columns,
            products=len(products),
            split=blocks.split,
            finish=address_or_null(plan.finish),
            finish_turned=plan.turned,
        )
        details = b"".join([header, *products, *finish_strides, self.tables])
        driver = Multiplier(BASELINE, blocks.sideways, problem.is_triangle)
        return self.grid.job(driver, details, plan.cycles, plan.threads, blocks.strip or 1)

    def _finish_memory(self) -> list[bytes]:
        """Add the operands that a fold's kernel has to itself, and give their records."""
        fold, blocks = self.problem.fold, self.blocks
        if isinstance(self.plan.finish, RowTotals):
            self.grid.operand(SCRATCH_SLOT, self._allocate(kept_bytes(blocks.columns)))
        if not (fold and isinstance(self.plan.finish, Selector)):
            return []
        across, kept = -3 - fold.axis, fold.size * NODE_BYTES
        lines, block = blocks[:2][across], blocks[:2][fold.axis]
        padding = 2 * ABREAST * self.plan.target.vector_bytes
        self.grid.operand(SCRATCH_SLOT, self._allocate(block * WORD + padding))
        if largest(lines * kept) <= _SMALL_TOURNAMENTS:
            self.grid.operand(SCRATCH_SLOT, self._allocate(lines * kept))
        else:
            tasks = (*self.batch, ceil_div(self.problem.shape[across], lines), self.plan.strips)
            self.shared_bytes = math.prod(tasks) * lines * kept
            self.grid.operand(self.free_slot, 0, (*compact_strides(tasks, lines * kept), 0))
        length = self.problem.shape[fold.axis]
        record = Selecting.pack(count=fold.size, strip=block * blocks.strip, length=length)
        return [BlockStrides.pack(), BlockStrides.pack(row=kept), record]

    def _product(self, number: int, product: Product, method: Method, sums: _Sums) -> bytes:
        plan, problem = self.plan, self.problem
        lhs_side, lhs = self._lhs(number, product, method)
        rhs_side, rhs, next_block = self._rhs(number, product, method)
        out = addend = segments = _NOWHERE
        add = turn = None
        if plan.phase == "segments":
            view, stride, _ = segments_of(plan)
            out = self._in_place(view, method, stride)
        elif plan.phase == "total":
            view, stride, _ = segments_of(plan)
            pitch = view.strides[-1 if plan.turned and method.inner else -2]
            segments = Place.pack(operand=self._moving(view), stride=pitch, next=stride)
            add = _adder(product.accumulator, plan.target)
        elif not plan.finish:  # The dot kernel stores the result, and adds any operand.
            out = self._in_place(problem.outputs[0], method)
            if problem.operands:
                addend = self._in_place(problem.operands[0], method)
            elif problem.surveys:
                addend = self._survey_in_place(method)
        if plan.turned and not method.inner:
            turn = Stage(
                plan.target, Strided(product.accumulator), False, Panels(product.accumulator, 1)
            )

        return records.Product.pack(
            depth=product.depth,
            chunk=method.chunk,
            segment=method.segment,
            step_depth=method.rhs.step_depth,
            tile_rows=method.tile_rows,
            panel_width=method.tile_columns,
            dots=pack_words(dot_table(plan, number, address_of)),
            span=method.span,
            lhs_side=lhs_side,
            rhs_side=rhs_side,
            lhs=lhs,
            rhs=rhs,
            sums=Place.pack(
                operand=self.grid.operand(SCRATCH_SLOT, sums.offset),
                stride=sums.stride,
                step=sums.step,
                next=sums.stride * method.tile_rows,
                panel=sums.step * method.tile_columns,
            ),
            out=out,
            addend=addend,
            lookahead=lookahead(plan.at_largest, number),
            looks_below=looks_below(plan.at_largest, number),
            warms=warms(plan.at_largest, number),
            next_block=next_block,
            segment_stride=sums.segment_stride,
            segments=segments,
            add=address_or_null(add),
            outliers=self._outliers(number, product, sums),
            turn=Staging.pack(
                kernel=address_or_null(turn),
                line_stride=sums.step,
                depth_stride=sums.stride,
                panel_stride=sums.final_stride,
            ),
            turned=records.FINISH_OPERANDS + number,
        )

    def _outliers(self, number: int, product: Product, sums: _Sums) -> bytes:
        kernel, surveyed = outlier_kernel(self.plan, number), product.lhs.surveyed
        if not (kernel and surveyed):
            return Outliers.pack()
        return Outliers.pack(
            kernel=address_or_null(kernel),
            scales=self._survey_operand(surveyed),
            matrix=self._matrix(product.rhs.view),
            plane=self.planes[surveyed],
            lines=self.columns,
            depth=product.depth,
            row_stride=sums.stride,
            column_stride=sums.step,
        )

    def _survey_operand(self, surveyed: Surveyed) -> int:
        return records.FINISH_OPERANDS + len(self.plan.methods) + surveyed.number

    def _matrix(self, view: View) -> int:
        """An operand that points to the start of each block's matrix."""
        return self.grid.operand(view.slot, view.offset, (*view.strides[:-2], 0, 0, 0))

    def _place_sums(self, product: Product, method: Method) -> _Sums:
        rows, columns, size = self.blocks.rows, self.blocks.columns, product.accumulator.size
        across, down = padded_pitch(columns * size), padded_pitch(rows * size)
        if self.plan.turned and method.inner:  # This kernel stores through any strides.
            stride, step, length = size, down, down * columns
        else:
            stride, step, length = across, size, across * rows
        depth = largest(product.depth)
        if not self.plan.finish and depth <= method.chunk:
            length = 0
        turns = self.plan.turned and not method.inner
        size = length * (2 if method.chunk < method.segment < depth else 1)
        offset = self._allocate(size + (down * columns if turns else 0))
        final = (offset + size * turns, down if self.plan.turned else across)
        return _Sums(offset, stride, step, size - length, *final)

    def _place_survey(self, surveyed: Surveyed, lines: int) -> None:
        result = surveyed.result
        for (number, side), (factor, slot) in self.shared.items():
            if self.problem.products[number].factors[side].surveyed == surveyed:
                self._moving(factor.survey(slot, result, side))
                self.planes[surveyed] = factor.plane
                return
        plane = self.planes[surveyed] = lines * result.size + CACHE_LINE
        self.grid.operand(SCRATCH_SLOT, self._allocate(plane * surveyed.planes))

    def _shared(self, factor: Shared, slot: int, side: int, method: Method) -> bytes:
        step = factor.width * method.rhs.step_bytes if factor.width > 1 else factor.pitch
        return Place.pack(
            operand=self._moving(factor.staged(slot, method.dot.lhs, side)),
            stride=step,
            step=factor.pitch * factor.width,
            next=0 if side else factor.pitch * method.tile_rows,
            panel=factor.pitch * method.tile_columns if side else 0,
            chunk=factor.bytes_along(method.chunk),
        )

    def _lhs(self, number: int, product: Product, method: Method) -> tuple[bytes, bytes]:
        if shared := self.shared.get((number, 0)):
            return _NO_SIDE, self._shared(*shared, 0, method)
        factor, view = product.lhs, product.lhs.view
        if not method.stage_lhs:
            place = Place.pack(
                operand=self._moving(view),
                stride=view.strides[-2],
                step=factor.depth_stride,
                next=self._next_tile(view, method),
                chunk=method.chunk * factor.depth_stride,
            )
            return self._side(product, -2, None), place
        pitch = _row_pitch(method.lhs_bytes, factor)
        held = self.blocks.holds[0]
        operand, chunk = self._staged(pitch * self.blocks.rows, held, product, method)
        source = self._side(product, -2, method.stage_lhs, held, pitch, 0)
        return source, Place.pack(
            operand=operand, stride=pitch, next=pitch * method.tile_rows, chunk=chunk
        )

    def _rhs(self, number: int, product: Product, method: Method) -> tuple[bytes, bytes, int]:
        moves_on = not self.blocks.downwards and largest(self.columns) > largest(
            self.blocks.columns
        )
        if shared := self.shared.get((number, 1)):
            next_block = self.blocks.columns * shared[0].pitch * moves_on
            return _NO_SIDE, 2 * self._shared(*shared, 1, method), next_block
        factor, view, layout, width = product.rhs, product.rhs.view, method.rhs, method.tile_columns
        if method.stage_rhs:
            if method.inner:
                stride = panel = _row_pitch(method.rhs_bytes, factor)
            else:
                stride, panel = (
                    layout.step_stride(layout.width),
                    padded_pitch(layout.width * method.rhs_bytes),
                )
            held, tile = self.blocks.holds[1], panel * (width // layout.width)
            operand, chunk = self._staged(
                tile * (self.blocks.columns // width), held, product, method
            )
            source = self._side(
                product, -1, method.stage_rhs, held, panel, stride * (not method.inner)
            )
            place = Place.pack(operand=operand, stride=stride, step=panel, panel=tile, chunk=chunk)
            return source, 2 * place, 0

        operand, line = self._moving(view), view.strides[-1]
        next_tile = view.strides[-3] if self.plan.stacked else 0
        places = b""
        for lines in (width, self.columns % width):
            step = layout.step_stride(lines) if factor.in_panels else factor.depth_stride
            places += Place.pack(
                operand=operand,
                stride=line if method.inner else step,
                step=layout.width * line,
                next=next_tile,
                panel=width * line,
                chunk=method.chunk // layout.step_depth * step,
            )
        return self._side(product, -1, None), places, self.blocks.columns * line if moves_on else 0

    def _staged(self, size: int, held: bool, product: Product, method: Method) -> tuple[int, int]:
        """Room for chunks of `size` bytes: its operand, and the stride from chunk to chunk."""
        chunks = ceil_div(maximum(product.depth, 1), method.chunk) if held else 1
        return self.grid.operand(SCRATCH_SLOT, self._allocate(size * chunks)), size if held else 0

    def _side(
        self,
        product: Product,
        axis: int,
        stage: Stager | None,
        held: bool = False,
        panel_stride: int = 0,
        step_stride: int = 0,
    ) -> bytes:
        factor = product.lhs if axis == -2 else product.rhs
        view, surveyed = factor.view, factor.surveyed
        if self.plan.phase == "segments":  # The next job has the finish, which wants the survey.
            surveyed = None
        if not (stage or surveyed):
            return _NO_SIDE
        matrix = self._matrix(view)

        gather = self._gather(factor.gather) if factor.gather else {}

        def source(kernel: Kernel | None, held: bool, k_bytes: int, to_panel: int) -> bytes:
            staging = Staging.pack(
                kernel=address_or_null(kernel),
                lines=self.problem.shape[axis],
                depth=product.depth,
                line_stride=view.strides[axis],
                depth_stride=factor.depth_stride,
                panel_stride=to_panel,
                step_stride=step_stride,
            )
            hold = next(self.holds) if held else -1
            return Source.pack(
                staging=staging, operand=matrix, held=hold, k_bytes=k_bytes, **gather
            )

        to = stage.destination if isinstance(stage, Stage) else None
        staged = source(stage, held, to.width * to.element.size if to else 0, panel_stride)
        if not surveyed:
            return Side.pack(survey=_NO_SOURCE, stage=staged)
        kernel = plan_survey(factor, view.strides[axis], surveyed.result, self.plan.target)
        survey = source(kernel, True, 0, self.planes[surveyed])
        return Side.pack(survey=survey, surveyed=self._survey_operand(surveyed), stage=staged)

    def _gather(self, gather: Gather) -> dict[str, int]:
        runs = self.tables_offset + len(self.tables)
        self.tables += pack_words(offset_table(gather.outer))
        return {"run": gather.run, "runs": runs}

    def _in_place(self, view: View, method: Method, segment: int = 0) -> bytes:
        stride, step = view.strides[-2:]
        return Place.pack(
            operand=self._moving(view, segment),
            stride=stride,
            step=step,
            next=self._next_tile(view, method),
            panel=step * method.tile_columns,
        )

    def _survey_in_place(self, method: Method) -> bytes:
        """The only survey of the only product, as an addend."""
        ((surveyed, of_rows),) = self.problem.surveys
        stride, step = (surveyed.result.size, 0) if of_rows else (0, surveyed.result.size)
        moves = {"next": stride * method.tile_rows, "panel": step * method.tile_columns}
        operand = records.FINISH_OPERANDS + 1
        return Place.pack(operand=operand, stride=stride, step=step, **moves)

    def _next_tile(self, view: View, method: Method) -> int:
        return view.strides[-3] if self.plan.stacked else view.strides[-2] * method.tile_rows

    def _moving(self, view: View, segment: int = 0) -> int:
        """An operand that points to the corner of each block of `view`, and to each segment's."""
        if view.slot == DEPTH_SLOT:
            record = Job.size + Multiplication.size + view.offset * records.Product.size
            return self.grid.operand(JOB_SLOT, record + records.Product.offset_of("depth"))
        *batch, row, column = view.strides
        down = (
            batch.pop() * (self.blocks.rows // self.problem.rows)
            if self.plan.stacked
            else row * self.blocks.rows
        )
        strides = (*batch, *self._in_order(down, column * self.blocks.columns, segment))
        return self.grid.operand(view.slot, view.offset, strides)

    def _folded(self, view: View) -> int:
        """An operand that points to a fold's results for each block, or for each strip."""
        fold = self.problem.fold
        assert fold
        across = -3 - fold.axis
        lines = view.strides[across] * self.blocks[:2][across]
        results = view.strides[fold.axis] * (fold.size if self.blocks.strip else 1)
        steps = (results, lines) if fold.kind == "columns" else (lines, results)
        last = (*steps, 0) if self.blocks.strip else (0, *steps)
        return self.grid.operand(view.slot, view.offset, (*view.strides[:-2], *last))

    def _in_order(self, down: int, across: int, segment: int = 0) -> Strides:
        """The grid's last three strides, for an operand that moves so far from block to block."""
        outer, inner = (across, down) if self.blocks.downwards else (down, across)
        strip = self.blocks.strip
        return (outer, inner * strip, inner) if strip else (segment, outer, inner)

    def _allocate(self, size: int) -> int:
        offset = self.scratch_used
        self.scratch_used += round_up(size, CACHE_LINE)
        if self.scratch_used > SCRATCH_BYTES:
            raise MemoryError(f"the plan needs more scratch than a thread has: {self.plan}")
        return offset


def _adder(type: Type, target: Target) -> Finish:
    expression, dense = ExpressionBuilder(), Strided(type)
    total = expression.apply("add", type, expression.input(0, type), expression.input(1, type))
    return Finish(target, expression.build(total), (dense, dense), (dense,))


def _row_pitch(size: int, factor: Factor) -> int:
    """A gathered run may start anywhere in a row, and is written in whole vectors."""
    return padded_pitch(size + CACHE_LINE * bool(factor.gather))
