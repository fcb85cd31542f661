"""Encodes the plan of a convolution as a job."""

import itertools
import math
from collections import Counter

import numpy as np

from matmill.cpu.conv import records
from matmill.cpu.conv.forms.across import Depthwise
from matmill.cpu.conv.forms.planes import Planes
from matmill.cpu.conv.forms.winograd import Winograd
from matmill.cpu.conv.plan import ConvolutionPlan
from matmill.cpu.conv.records import Convolving, EpilogueCall, HeldWindow, Sliding, Span
from matmill.cpu.gemm.kernels.epilogue import BlockStrides
from matmill.cpu.gemm.problem import View
from matmill.cpu.pack.records import Packing
from matmill.cpu.runtime.grid import EncodedJob, Grid, address_or_null
from matmill.cpu.runtime.job import JOB_SLOT, SCRATCH_BYTES, Job
from matmill.formats.elements import Array
from matmill.formats.winograd import POINTS, points_for
from matmill.jit.compiler import address_of
from matmill.jit.records import pack_words
from matmill.layout.axes import CACHE_LINE, compact_strides, round_up

#: In bytes along a long row. Several channels are read side by side, so a few lines are enough.
_AHEAD = 4 * CACHE_LINE


def encode_convolution(plan: ConvolutionPlan) -> EncodedJob:
    encoder = _Encoder(plan)
    details = encoder.details()
    return encoder.grid().job(plan.driver, details + encoder.tables, plan.cycles, plan.threads)


class _Encoder:
    def __init__(self, plan: ConvolutionPlan) -> None:
        self.plan, self.problem, self.method = plan, plan.problem, plan.problem.method
        self.tables, self._scratch_used = b"", round_up(HeldWindow.size, CACHE_LINE)
        #: Zero for an area that the plan's form does not have.
        self.offsets, self.pitches = Counter[str](), Counter[str]()
        for name, (count, pitch) in plan.areas.items():
            self.offsets[name], self.pitches[name] = self._allocate(count * pitch), pitch
        self.line_bytes = self.method.layout.line_bytes(self.problem.taps * self.method.tap_depth)
        #: Of the weights at one of Winograd's points.
        self.point_bytes = self.method.outputs * self.method.channels * self.method.sums.size

    def grid(self) -> Grid:
        plan, problem, method, x = self.plan, self.problem, self.method, self.problem.x
        grid, still, columns = Grid(plan.grid), (0,) * records.AXES, plan.block_columns
        for axis, block in enumerate(plan.blocks):
            grid.counter(tuple(block * (other == axis) for other in range(len(plan.grid))))
        grid.counter((*compact_strides(plan.grid[: records.AXES], 1), 0, 0))
        grid.counter((*still, 0, columns))
        grid.counter((*still, int(method.is_depthwise), columns))

        def add(view: View | None, *strides: int) -> None:
            grid.operand(*(view.slot, view.offset) if view else (JOB_SLOT, 0), strides)

        channel = x.strides[-1]
        add(x, *still, method.channels * channel, columns * channel * isinstance(plan, Depthwise))
        matrix = 0 if method.is_depthwise else method.outputs * self.line_bytes
        add(problem.weights, *still, matrix, 0)
        stored_points = math.prod(POINTS if size > 1 else 1 for size in plan.tile)
        add(problem.transformed, *still, stored_points * self.point_bytes, 0)
        for view in problem.arrays:
            *steps, channel = view.strides
            boxes = (step * block for step, block in zip(steps, plan.blocks, strict=True))
            add(view, *boxes, method.outputs * channel, columns * channel)
        return grid

    def details(self) -> bytes:
        plan, problem, method, layout = self.plan, self.problem, self.method, self.method.layout
        offsets, pitches, window = self.offsets, self.pitches, plan.window
        packing = Packing.pack(
            kernel=address_or_null(plan.packer),
            line_stride=problem.x.strides[-2] * (window.axes[-1].spacing if window else 1),
            depth_stride=problem.x.strides[-1],
            panel_stride=window.axes[-1].pitch if window else 0,
            step_stride=self._ahead(),
        )
        return Convolving.pack(
            axes=b"".join(map(self._sliding, range(records.AXES))),
            channels=method.channels,
            columns=plan.columns,
            block_columns=plan.block_columns,
            channel_step=problem.x.strides[-1],
            packing=packing,
            joins=bool(window and window.joins),
            window=offsets["window"],
            window_bytes=pitches["window"],
            zeros=offsets["zeros"],
            zero_bytes=pitches["zeros"],
            tap_table=self._table(self._taps()),
            taps=problem.taps,
            lines=method.lines,
            width=layout.width,
            line_bytes=self.line_bytes,
            step_bytes=layout.step_bytes,
            steps_per_tap=method.tap_depth // layout.step_depth,
            tap_depth=method.tap_depth,
            dots=_words(*map(address_or_null, plan.dots)),
            pixels=offsets["pixels"],
            list_pitch=pitches["pixels"],
            table=offsets["table"],
            table_pitch=pitches["table"],
            unfolded=offsets["unfolded"],
            unfolded_pitch=pitches["unfolded"],
            sums=offsets["sums"],
            sums_pitch=pitches["sums"],
            sum_bytes=method.sums.size,
            stream_count=len(plan.streams),
            streams=_words(*itertools.chain.from_iterable(plan.streams)),
            epilogue=self._epilogue_call(),
            winograd=self._winograd(plan) if isinstance(plan, Winograd) else b"",
            **plan.details,
        )

    def _sliding(self, axis: int) -> bytes:
        extent, step = self.problem.extents[axis], self.problem.x.strides[axis]
        packed = {"pitch": self.plan.pitches[axis]}
        if self.plan.window:
            own = self.plan.window.axes[axis]
            packed = own._asdict() | {"spans": self._allocate(own.segments * Span.size)}
        return Sliding.pack(
            length=extent.length,
            stride=extent.stride,
            dilation=extent.dilation,
            before=extent.before,
            reach=extent.reach,
            outputs=extent.outputs,
            block=self.plan.blocks[axis],
            step=step,
            output_step=self.plan.output_step(axis),
            **packed,
        )

    def _ahead(self) -> int:
        """How many bytes ahead the packer prefetches within a channel."""
        window, (*_, down, across, _) = self.plan.window, self.problem.x.strides
        if window and not window.joins and window.axes[-2].positions > 1:
            return down * window.axes[-2].spacing
        return _AHEAD if across > 0 else -_AHEAD

    def _taps(self) -> bytes:
        extents, window = self.problem.extents, self.plan.window
        taps = np.indices([extent.taps for extent in extents], np.int64).reshape(records.AXES, -1)
        distances = taps * np.array([[extent.dilation] for extent in extents])
        offsets: Array = (distances.T * self.problem.x.strides[:-1]).sum(axis=1)
        if window:
            axes = zip(window.axes, extents, taps, strict=True)
            offsets = np.sum([axis.offsets(extent, own) for axis, extent, own in axes], axis=0)
        if isinstance(self.plan, Planes):
            plane = window.nbytes if window else self.problem.x.strides[-1]
            table = np.add.outer(offsets, np.arange(self.method.channels) * plane)
        else:
            table = np.column_stack([offsets, *distances[1:]])
        return pack_words(table.ravel().tolist())

    def _epilogue_call(self) -> bytes:
        plan, arrays, pitch = self.plan, self.problem.arrays, self.pitches["sums"]
        rows, columns = plan.axis_in(records.ROWS), plan.axis_in(records.COLUMNS)
        if isinstance(plan, Planes) and rows < records.AXES:
            pitch = plan.pitches[rows]
        block_strides = [
            BlockStrides.pack(row=self.pitches["turned"] if plan.turn else pitch),
            *(BlockStrides.pack(row=x.strides[rows], column=x.strides[columns]) for x in arrays),
        ]
        return EpilogueCall.pack(
            kernel=address_of(plan.epilogue),
            roles=_words(*plan.roles),
            block_strides=self._table(b"".join(block_strides)),
            strides=self._table(b"".join(_words(*x.strides) for x in arrays)),
            arrays=len(arrays),
            turn=Packing.pack(
                kernel=address_or_null(plan.turn),
                line_stride=self.method.sums.size,
                depth_stride=pitch,
                panel_stride=self.pitches["turned"],
            ),
            turned=self.offsets["turned"],
        )

    def _winograd(self, plan: Winograd) -> bytes:
        method = self.method
        across = POINTS if plan.tile[1] > 1 else 1
        points = itertools.product(*map(points_for, plan.tile))
        matrices = [(i * across + j) * self.point_bytes for i, j in points]
        next_panel = method.layout.width * method.channels * method.sums.size
        to_points, from_points = map(address_of, plan.transforms)
        return records.Transforming.pack(
            tile=_words(*plan.tile),
            to_points=to_points,
            from_points=from_points,
            dots=_words(*map(address_or_null, plan.point_dots)),
            most_rows=plan.most_rows,
            points=len(matrices),
            matrices=self._table(_words(*matrices, next_panel)),
            inputs=self.offsets["inputs"],
            input_pitch=plan.input_pitch,
            input_point_pitch=self.pitches["inputs"],
            products=self.offsets["products"],
            product_point_pitch=self.pitches["products"],
            direct=self.offsets["direct"],
        )

    def _table(self, content: bytes) -> int:
        """Put it after the details, and give its offset from the job."""
        self.tables += content
        return Job.size + Convolving.size + len(self.tables) - len(content)

    def _allocate(self, size: int) -> int:
        offset = self._scratch_used
        self._scratch_used += round_up(size, CACHE_LINE)
        assert self._scratch_used <= SCRATCH_BYTES
        return offset


def _words(*numbers: int) -> bytes:
    return pack_words(numbers)
