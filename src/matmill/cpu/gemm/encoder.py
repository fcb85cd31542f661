"""Encodes a plan as a job: it compiles the kernels, lays out scratch and works out strides."""

import itertools
import math
from typing import NamedTuple

from matmill.cpu.gemm import microkernels, records
from matmill.cpu.gemm.driver import GemmDriver
from matmill.cpu.gemm.kernels.epilogue import BlockStrides, Epilogue
from matmill.cpu.gemm.method import Method
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.problem import DEPTH_SLOT, Factor, Product, Statistic, View
from matmill.cpu.gemm.records import FactorReader, GemmJob, Held, Outliers, Place, Side
from matmill.cpu.gemm.shared import Shared, shared_factor
from matmill.cpu.gemm.split_k import segments_of
from matmill.cpu.pack.elements import Packer
from matmill.cpu.pack.plan import AnyPacker, plan_statistic
from matmill.cpu.pack.records import Packing
from matmill.cpu.reduce.topk import ABREAST, TopKEpilogue, TopKJob
from matmill.cpu.reduce.totals import RowReduction, kept_bytes
from matmill.cpu.reduce.tournament import NODE_BYTES
from matmill.cpu.runtime.grid import EncodedJob, Grid, WeightReads, address_or_null
from matmill.cpu.runtime.job import JOB_SLOT, SCRATCH_BYTES, SCRATCH_SLOT, Job
from matmill.expr.expression import ExpressionBuilder
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.compiler import BASELINE, Kernel, address_of
from matmill.jit.records import WORD, pack_words
from matmill.jit.types import Type
from matmill.layout import axes
from matmill.layout.axes import Gather, Strides
from matmill.layout.sizes import largest, maximum
from matmill.targets.target import Target

#: Tournaments up to this size lie in scratch, within the room that blocks leave.
_SMALL_TOURNAMENTS = 256 << 10
_NOWHERE = Place.pack(operand=records.NO_OPERAND)
_NO_SOURCE = FactorReader.pack(held=-1)
_NO_SIDE = Side.pack(measure=_NO_SOURCE, packer=_NO_SOURCE)


def encode_product(plan: Plan, free_slot: int) -> EncodedJob:
    """`free_slot` is the first slot after those that the plan names."""
    encoder = _Encoder(plan, free_slot)
    return encoder.job()._replace(shared_bytes=encoder.shared_bytes, weights=_weight_reads(plan))


def _weight_reads(plan: Plan) -> WeightReads | None:
    """None, unless its weights have left the cores' own caches since the last call."""
    if not (plan.is_layer and plan.problem.products[0].rhs.layout) or plan.phase == "total":
        return None
    problem, blocks = plan.at_largest.problem, plan.at_largest.blocks
    view = problem.products[0].rhs.view
    is_by_columns = blocks.downwards or blocks.rows >= problem.rows
    count = axes.ceil_div(problem.columns, blocks.columns) if is_by_columns else 1
    return WeightReads(view.slot, count, blocks.columns * view.strides[-1])


class _Sums(NamedTuple):
    """Where in scratch a product's sums lie."""

    offset: int
    stride: int
    step: int
    #: From the total of the earlier segments to the current one.
    segment_stride: int
    #: Where the epilogue finds them, and its stride there.
    final_offset: int
    final_stride: int


class _Encoder:
    def __init__(self, plan: Plan, free_slot: int) -> None:
        self.plan, self.problem, self.blocks = plan, plan.problem, plan.blocks
        self.free_slot = free_slot
        self.shared = {
            (number, side): (factor, slot)
            for number, side, slot in plan.packed_before
            if (factor := shared_factor(plan, number, side))
        }
        self.shared_bytes = self.tables_offset = 0
        self.tables = b""
        #: For each statistic that has been placed, the bytes from one of its planes to the next.
        self.planes: dict[Statistic, int] = {}
        self.scratch_used = axes.round_up(
            records.HELD_PER_PRODUCT * len(plan.methods) * Held.size, axes.CACHE_LINE
        )
        self.holds = itertools.count(step=Held.size)
        *self.batch, self.rows, self.columns = plan.problem.shape
        if plan.stacked:
            self.rows *= self.batch.pop()
        counts = (
            axes.ceil_div(self.rows, self.blocks.rows),
            axes.ceil_div(self.columns, self.blocks.columns),
        )
        outer, inner = counts[::-1] if self.blocks.downwards else counts
        if self.blocks.shard:
            lengths = outer, plan.shards, self.blocks.shard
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
        epilogue_strides = []
        if plan.epilogue or problem.statistics:
            for each in sums:
                self.grid.operand(SCRATCH_SLOT, each.final_offset)
                epilogue_strides.append(BlockStrides.pack(row=each.final_stride))
            for statistic, of_rows in problem.statistics:
                size = statistic.result.size
                self._place_statistic(statistic, blocks.rows if of_rows else blocks.columns)
                row = 0 if of_rows == plan.turned else size
                epilogue_strides.append(BlockStrides.pack(row=row))
        if plan.epilogue:
            reduced = [False] * len(problem.operands) + problem.reduced_outputs
            views = *problem.operands, *problem.outputs
            for view, is_reduced in zip(views, reduced, strict=True):
                self._reduced(view) if is_reduced else self._moving(view)
                row, column = view.strides[:-3:-1] if plan.turned else view.strides[-2:]
                epilogue_strides.append(BlockStrides.pack(row=row, column=column))
            epilogue_strides += self._epilogue_memory()

        header_bytes = GemmJob.size + len(pairs) * records.ProductRecord.size
        self.tables_offset = Job.size + header_bytes + sum(map(len, epilogue_strides))
        products = [self._product(i, *pair, sums[i]) for i, pair in enumerate(pairs)]
        header = GemmJob.pack(
            rows=self.rows,
            columns=self.columns,
            block_rows=blocks.rows,
            block_columns=blocks.columns,
            products=len(products),
            split=blocks.split,
            epilogue=address_or_null(plan.epilogue),
            epilogue_turned=plan.turned,
        )
        details = b"".join([header, *products, *epilogue_strides, self.tables])
        driver = GemmDriver(BASELINE, blocks.sideways, problem.is_triangle)
        return self.grid.job(driver, details, plan.cycles, plan.threads, blocks.shard or 1)

    def _epilogue_memory(self) -> list[bytes]:
        """Add the operands that a reduction's kernel has to itself, and give their records."""
        reduction, blocks = self.problem.reduction, self.blocks
        if isinstance(self.plan.epilogue, RowReduction):
            self.grid.operand(SCRATCH_SLOT, self._allocate(kept_bytes(blocks.columns)))
        if not (reduction and isinstance(self.plan.epilogue, TopKEpilogue)):
            return []
        across, kept = -3 - reduction.axis, reduction.size * NODE_BYTES
        lines, block = blocks[:2][across], blocks[:2][reduction.axis]
        padding = 2 * ABREAST * self.plan.target.vector_bytes
        self.grid.operand(SCRATCH_SLOT, self._allocate(block * WORD + padding))
        if largest(lines * kept) <= _SMALL_TOURNAMENTS:
            self.grid.operand(SCRATCH_SLOT, self._allocate(lines * kept))
        else:
            tasks = (
                *self.batch,
                axes.ceil_div(self.problem.shape[across], lines),
                self.plan.shards,
            )
            self.shared_bytes = math.prod(tasks) * lines * kept
            self.grid.operand(self.free_slot, 0, (*axes.compact_strides(tasks, lines * kept), 0))
        length = self.problem.shape[reduction.axis]
        record = TopKJob.pack(count=reduction.size, shard=block * blocks.shard, length=length)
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
        elif not plan.epilogue:  # The microkernel stores the result, and adds any operand.
            out = self._in_place(problem.outputs[0], method)
            if problem.operands:
                addend = self._in_place(problem.operands[0], method)
            elif problem.statistics:
                addend = self._statistic_in_place(method)
        if plan.turned and not method.inner:
            type = product.accumulator
            turn = Packer(plan.target, Strided(type), False, Panels(type, 1))

        return records.ProductRecord.pack(
            depth=product.depth,
            chunk=method.chunk,
            segment=method.segment,
            step_depth=method.rhs.step_depth,
            tile_rows=method.tile_rows,
            panel_width=method.tile_columns,
            dots=pack_words(microkernels.kernel_table(plan, number, address_of)),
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
            claimed=self._claimed(number, method),
            lookahead=microkernels.lookahead(plan.at_largest, number),
            looks_below=microkernels.looks_below(plan.at_largest, number),
            warms=microkernels.warms(plan.at_largest, number),
            next_block=next_block,
            segment_stride=sums.segment_stride,
            segments=segments,
            add=address_or_null(add),
            outliers=self._outliers(number, product, sums),
            turn=Packing.pack(
                kernel=address_or_null(turn),
                line_stride=sums.step,
                depth_stride=sums.stride,
                panel_stride=sums.final_stride,
            ),
            turned=records.EPILOGUE_OPERANDS + number,
        )

    def _claimed(self, number: int, method: Method) -> bytes:
        if number or (output := microkernels.claimed_output(self.plan.at_largest)) is None:
            return _NOWHERE
        view = self.problem.outputs[output]
        across = view.strides[-1] * method.tile_columns
        moves = {"next": self._next_tile(view, method), "panel": across}
        return Place.pack(operand=self._moving(view), stride=view.strides[-2], step=across, **moves)

    def _outliers(self, number: int, product: Product, sums: _Sums) -> bytes:
        kernel, statistic = microkernels.outlier_kernel(self.plan, number), product.lhs.statistic
        if not (kernel and statistic):
            return Outliers.pack()
        return Outliers.pack(
            kernel=address_or_null(kernel),
            scales=self._statistic_operand(statistic),
            matrix=self._matrix(product.rhs.view),
            plane=self.planes[statistic],
            lines=self.columns,
            depth=product.depth,
            row_stride=sums.stride,
            column_stride=sums.step,
        )

    def _statistic_operand(self, statistic: Statistic) -> int:
        return records.EPILOGUE_OPERANDS + len(self.plan.methods) + statistic.number

    def _matrix(self, view: View) -> int:
        """An operand that points to the start of each block's matrix."""
        return self.grid.operand(view.slot, view.offset, (*view.strides[:-2], 0, 0, 0))

    def _place_sums(self, product: Product, method: Method) -> _Sums:
        rows, columns, size = self.blocks.rows, self.blocks.columns, product.accumulator.size
        across, down = axes.padded_pitch(columns * size), axes.padded_pitch(rows * size)
        if self.plan.turned and method.inner:  # This kernel stores through any strides.
            stride, step, length = size, down, down * columns
        else:
            stride, step, length = across, size, across * rows
        depth = largest(product.depth)
        if not self.plan.epilogue and depth <= method.chunk:
            length = 0
        turns = self.plan.turned and not method.inner
        size = length * (2 if method.chunk < method.segment < depth else 1)
        offset = self._allocate(size + (down * columns if turns else 0))
        final = (offset + size * turns, down if self.plan.turned else across)
        return _Sums(offset, stride, step, size - length, *final)

    def _place_statistic(self, statistic: Statistic, lines: int) -> None:
        result = statistic.result
        for (number, side), (factor, slot) in self.shared.items():
            if self.problem.products[number].factors[side].statistic == statistic:
                self._moving(factor.measure(slot, result, side))
                self.planes[statistic] = factor.plane
                return
        plane = self.planes[statistic] = lines * result.size + axes.CACHE_LINE
        self.grid.operand(SCRATCH_SLOT, self._allocate(plane * statistic.planes))

    def _shared(self, factor: Shared, slot: int, side: int, method: Method) -> bytes:
        step = factor.width * method.rhs.step_bytes if factor.width > 1 else factor.pitch
        return Place.pack(
            operand=self._moving(factor.packed(slot, method.dot.lhs, side)),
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
        if not method.lhs_packer:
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
        operand, chunk = self._packed(pitch * self.blocks.rows, held, product, method)
        source = self._side(product, -2, method.lhs_packer, held, pitch, 0)
        place = Place.pack(
            operand=operand, stride=pitch, next=pitch * method.tile_rows, chunk=chunk
        )
        return source, place

    def _rhs(self, number: int, product: Product, method: Method) -> tuple[bytes, bytes, int]:
        is_cut = largest(self.columns) > largest(self.blocks.columns)
        moves_on = is_cut and not self.blocks.downwards
        if shared := self.shared.get((number, 1)):
            next_block = self.blocks.columns * shared[0].pitch * moves_on
            return _NO_SIDE, 2 * self._shared(*shared, 1, method), next_block
        factor, view, layout, width = product.rhs, product.rhs.view, method.rhs, method.tile_columns
        if method.rhs_packer:
            if method.inner:
                stride = panel = _row_pitch(method.rhs_bytes, factor)
            else:
                stride = layout.step_stride(layout.width)
                panel = axes.padded_pitch(layout.width * method.rhs_bytes)
            held, tile = self.blocks.holds[1], panel * (width // layout.width)
            tiles = self.blocks.columns // width
            operand, chunk = self._packed(tile * tiles, held, product, method)
            step = 0 if method.inner else stride
            source = self._side(product, -1, method.rhs_packer, held, panel, step)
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

    def _packed(self, size: int, held: bool, product: Product, method: Method) -> tuple[int, int]:
        """Room for chunks of `size` bytes: its operand, and the stride from chunk to chunk."""
        chunks = axes.ceil_div(maximum(product.depth, 1), method.chunk) if held else 1
        return self.grid.operand(SCRATCH_SLOT, self._allocate(size * chunks)), size if held else 0

    def _side(
        self,
        product: Product,
        axis: int,
        packer: AnyPacker | None,
        held: bool = False,
        panel_stride: int = 0,
        step_stride: int = 0,
    ) -> bytes:
        factor = product.lhs if axis == -2 else product.rhs
        view, statistic = factor.view, factor.statistic
        if self.plan.phase == "segments":  # The epilogue is in the next job.
            statistic = None
        if not (packer or statistic):
            return _NO_SIDE
        matrix = self._matrix(view)

        gather = self._gather(factor.gather) if factor.gather else {}

        def source(kernel: Kernel | None, held: bool, k_bytes: int, to_panel: int) -> bytes:
            packing = Packing.pack(
                kernel=address_or_null(kernel),
                lines=self.problem.shape[axis],
                depth=product.depth,
                line_stride=view.strides[axis],
                depth_stride=factor.depth_stride,
                panel_stride=to_panel,
                step_stride=step_stride,
            )
            hold = next(self.holds) if held else -1
            where = {"operand": matrix, "held": hold, "k_bytes": k_bytes}
            return FactorReader.pack(packing=packing, **where, **gather)

        to = packer.destination if isinstance(packer, Packer) else None
        packed = source(packer, held, to.width * to.element.size if to else 0, panel_stride)
        if not statistic:
            return Side.pack(measure=_NO_SOURCE, packer=packed)
        kernel = plan_statistic(factor, view.strides[axis], statistic.result, self.plan.target)
        measure = source(kernel, True, 0, self.planes[statistic])
        operand = self._statistic_operand(statistic)
        return Side.pack(measure=measure, statistic=operand, packer=packed)

    def _gather(self, gather: Gather) -> dict[str, int]:
        runs = self.tables_offset + len(self.tables)
        self.tables += pack_words(axes.offset_table(gather.outer))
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

    def _statistic_in_place(self, method: Method) -> bytes:
        """The only statistic of the only product, as an addend."""
        ((statistic, of_rows),) = self.problem.statistics
        stride, step = (statistic.result.size, 0) if of_rows else (0, statistic.result.size)
        moves = {"next": stride * method.tile_rows, "panel": step * method.tile_columns}
        operand = records.EPILOGUE_OPERANDS + 1
        return Place.pack(operand=operand, stride=stride, step=step, **moves)

    def _next_tile(self, view: View, method: Method) -> int:
        return view.strides[-3] if self.plan.stacked else view.strides[-2] * method.tile_rows

    def _moving(self, view: View, segment: int = 0) -> int:
        """An operand that points to the corner of each block of `view`, and to each segment's."""
        if view.slot == DEPTH_SLOT:
            record = Job.size + GemmJob.size + view.offset * records.ProductRecord.size
            return self.grid.operand(JOB_SLOT, record + records.ProductRecord.offset_of("depth"))
        *batch, row, column = view.strides
        rows = self.blocks.rows
        down = batch.pop() * (rows // self.problem.rows) if self.plan.stacked else row * rows
        strides = (*batch, *self._in_order(down, column * self.blocks.columns, segment))
        return self.grid.operand(view.slot, view.offset, strides)

    def _reduced(self, view: View) -> int:
        """An operand that points to a reduction's results for each block, or for each shard."""
        reduction = self.problem.reduction
        assert reduction
        across = -3 - reduction.axis
        lines = view.strides[across] * self.blocks[:2][across]
        results = view.strides[reduction.axis] * (reduction.size if self.blocks.shard else 1)
        steps = (results, lines) if reduction.kind == "columns" else (lines, results)
        last = (*steps, 0) if self.blocks.shard else (0, *steps)
        return self.grid.operand(view.slot, view.offset, (*view.strides[:-2], *last))

    def _in_order(self, down: int, across: int, segment: int = 0) -> Strides:
        """The grid's last three strides, for an operand that moves so far from block to block."""
        outer, inner = (across, down) if self.blocks.downwards else (down, across)
        shard = self.blocks.shard
        return (outer, inner * shard, inner) if shard else (segment, outer, inner)

    def _allocate(self, size: int) -> int:
        offset = self.scratch_used
        self.scratch_used += axes.round_up(size, axes.CACHE_LINE)
        if self.scratch_used > SCRATCH_BYTES:
            raise MemoryError(f"the plan needs more scratch than a thread has: {self.plan}")
        return offset


def _adder(type: Type, target: Target) -> Epilogue:
    expression, dense = ExpressionBuilder(), Strided(type)
    total = expression.apply("add", type, expression.input(0, type), expression.input(1, type))
    return Epilogue(target, expression.build(total), (dense, dense), (dense,))


def _row_pitch(size: int, factor: Factor) -> int:
    """A gathered run may start anywhere in a row, and is written in whole vectors."""
    return axes.padded_pitch(size + axes.CACHE_LINE * bool(factor.gather))
