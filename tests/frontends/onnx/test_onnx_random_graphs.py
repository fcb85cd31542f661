"""Random small graphs, each at several sizes, against ONNX Runtime.

Each step makes a tensor of (batch, channels, height, width) of another.
`MATMILL_RANDOM_PROGRAMS=5000` makes the test longer.
"""

import os
import random

import numpy as np
import pytest
from onnx_graphs import LAST, Writer, assert_near, peer
from support import draws

import matmill as mm

UNARY = "Abs Erf HardSigmoid HardSwish LeakyRelu Mish Neg Relu Selu Sigmoid Sin Softplus Tanh"
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Sum SumSquare"


class Steps:
    def __init__(self, lots, writer, channels):
        self.channels = channels
        self.lots, self.g, self.one_of = lots, writer, lambda *options: lots.choice(options)
        self.rng = np.random.default_rng(lots.getrandbits(32))

    def weight(self, *shape):
        return self.rng.uniform(-0.5, 0.5, shape).astype("f4")

    def integers(self, low, high, count):
        return [self.lots.randint(low, high) for _ in range(count)]

    def length(self, x, axis):
        return self.g.Gather(self.g.Shape(x), [axis])

    def windows(self):
        kernel = self.integers(1, 3, 2)
        pads = [self.lots.randrange(n) for n in kernel * 2]
        padding = self.one_of(
            {"pads": pads}, {"auto_pad": self.one_of("SAME_UPPER", "SAME_LOWER", "VALID")}
        )
        strides = [self.lots.randint(1, n if "auto_pad" in padding else 3) for n in kernel]
        return {"kernel_shape": kernel, "strides": strides, **padding}

    def step_unary(self, x):
        return getattr(self.g, self.one_of(*UNARY.split()))(x)

    def step_binary(self, x):
        other = self.one_of(self.weight(), self.weight(self.channels, 1, 1), self.step_unary(x))
        return getattr(self.g, self.one_of("Add", "Sub", "Mul", "Max", "Min"))(
            *self.lots.sample([x, other], 2)
        )

    def step_reduce(self, x):
        axes = self.lots.sample([0, 1, -2, -1], self.lots.randint(1, 3))
        return self.g.Sub(
            x, getattr(self.g, f"Reduce{self.one_of(*REDUCTIONS.split())}")(self.g.Tanh(x), axes)
        )

    def step_softmax(self, x):
        return getattr(self.g, self.one_of("Softmax", "LogSoftmax"))(
            x, axis=self.lots.randrange(-4, 4)
        )

    def step_conv(self, x):
        windows, groups = self.windows(), self.one_of(1, 1, 2, self.channels)
        windows |= {"dilations": self.integers(1, 2, 2)} if "pads" in windows else {}
        w = self.weight(self.channels, self.channels // groups, *windows["kernel_shape"])
        return self.g.Conv(
            x, w, self.one_of(None, self.weight(self.channels)), group=groups, **windows
        )

    def step_transposed_conv(self, x):
        windows, groups = self.windows(), self.one_of(1, 1, 2, self.channels)
        if "pads" in windows:
            windows["output_padding"] = [self.lots.randrange(n) for n in windows["strides"]]
        w = self.weight(self.channels, self.channels // groups, *windows["kernel_shape"])
        return self.g.ConvTranspose(
            x, w, self.one_of(None, self.weight(self.channels)), group=groups, **windows
        )

    def step_transposed_rows(self, x):
        g, taps, stride = self.g, *self.integers(1, 5, 2)
        rows, w = g.Reshape(x, [0, 0, -1]), self.weight(self.channels, self.channels, taps)
        pads = [self.lots.randrange(taps), 0]
        y = g.ConvTranspose(rows, w, self.weight(self.channels), strides=[stride], pads=pads)
        return g.Unsqueeze(y, [2])

    def step_pool(self, x):
        windows = self.windows()
        windows["ceil_mode"] = self.one_of(0, 1) if "pads" in windows else 0
        x = self.g.Pad(x, [0, 0, 1, 1] * 2, mode="edge")  # A window must fit.
        if self.one_of(True, False):
            return self.g.MaxPool(x, **windows)
        return self.g.AveragePool(x, count_include_pad=self.one_of(0, 1), **windows)

    def step_resize(self, x):
        how = {"mode": self.one_of("nearest", "linear", "cubic")}
        how["coordinate_transformation_mode"] = self.one_of(
            "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
        )
        if how["mode"] != "nearest" and self.one_of(True, False):
            sizes = self.g.Add(self.g.Shape(x), [0, 0, *self.integers(1, 4, 2)])
            return self.g.Resize(x, None, None, sizes, **how)
        if how["coordinate_transformation_mode"] == "align_corners":
            how["mode"] = "linear"  # Rounding errors would decide its ties.
        how["nearest_mode"] = self.one_of(
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
        scales = [1.0, 1.0, self.one_of(1.0, 2.0, 3.0), self.one_of(2.0, 4.0)]
        return self.g.Resize(x, None, scales, **how)

    def step_pad(self, x):
        mode, (a, b, c, d) = self.one_of("constant", "edge", "reflect"), self.integers(0, 2, 4)
        a -= mode == "constant"
        return self.g.Pad(x, [0, 0, a, b, 0, 0, c, d], self.weight(), mode=mode)

    def step_slice(self, x):
        axis, step = self.one_of(0, 2, -1), self.one_of(1, 1, 2, -1, -2)
        half = self.g.Div(self.length(x, axis), [2])
        first, last = self.one_of([0], [1], [-3], half), self.one_of([LAST], [-1], [5], [2**31 - 1])
        if step < 0:
            first, last = self.one_of([-1], [9], half), self.one_of([-LAST], [-7], [0])
        return self.g.Slice(x, first, last, [axis], [step])

    def step_rearrange(self, x):
        g, (batch, height, width) = self.g, (self.length(x, axis) for axis in (0, 2, 3))
        flat = g.Reshape(
            g.Transpose(x, perm=[0, 1, 3, 2]), self.one_of([0, self.channels, -1], [-1], [0, -1])
        )
        lengths = self.one_of(
            (height, width), (width, height), ([-1], height), (g.Mul(height, width), [1])
        )
        return g.Reshape(flat, g.Concat(batch, [self.channels], *lengths, axis=0))

    def step_join(self, x):
        parts = self.g.Split(x, [1, self.channels - 1], axis=1, outputs=2)
        return self.g.Concat(
            self.g.Concat(*parts[::-1], axis=1), self.step_unary(x), axis=self.one_of(0, 2, -1)
        )

    def step_tile(self, x):
        spread = self.g.Expand(self.g.ReduceMax(x, [self.one_of(0, 2, 3)]), self.g.Shape(x))
        return self.g.Tile(self.g.Add(x, spread), [1, 1, *self.integers(1, 2, 2)])

    def step_positions(self, x):
        g, width = self.g, self.g.Gather(self.g.Shape(x), 3)
        floats = g.Range(0.0, g.Cast(width, to=1), 1.0)
        turned = g.Gather(x, g.Mod(g.Add(g.Range(0, width, 1), 2), width), axis=3)
        return g.Where(g.Less(floats, 2.0), turned, g.Div(floats, g.Sqrt(g.Cast(width, to=1))))

    def step_running(self, x):
        how = {"exclusive": self.one_of(0, 1), "reverse": self.one_of(0, 1)}
        return self.g.Trilu(
            self.g.CumSum(x, self.lots.randrange(4), **how),
            self.one_of(-1, 1),
            upper=self.one_of(0, 1),
        )

    def step_top(self, x):
        count = self.one_of([1], self.g.Min(self.length(x, 3), [3]))
        return self.g.TopK(x, count, largest=self.one_of(0, 1), outputs=2)[0]

    def step_mask(self, x):
        g = self.g
        places = g.Transpose(g.NonZero(g.Greater(x, 0.1234)))
        return g.ScatterND(
            x, places, g.Add(g.Tanh(g.GatherND(x, places)), 0.1234 - np.tanh(0.1234).item())
        )

    def step_product(self, x):
        g = self.g
        scores = g.Mul(g.MatMul(x, g.Transpose(x, perm=[0, 1, 3, 2])), 0.125)
        mixed = g.Transpose(g.MatMul(g.Softmax(scores), x), perm=[0, 3, 2, 1])
        return g.Transpose(
            g.MatMul(mixed, self.weight(self.channels, self.channels)), perm=[0, 3, 1, 2]
        )

    def step_norm(self, x):
        g, vectors = self.g, [self.weight(self.channels) for _ in range(3)]
        if self.one_of(True, False):
            return g.BatchNormalization(x, *vectors, np.abs(self.weight(self.channels)) + 0.5)
        return g.InstanceNormalization(x, *vectors[:2], epsilon=0.1)

    def step_recur(self, x):
        g, (cell, gates) = self.g, self.one_of(("LSTM", 4), ("GRU", 3), ("RNN", 1))
        rows = g.Reshape(g.Transpose(x, perm=[3, 0, 2, 1]), [0, -1, self.channels])
        ways = self.one_of(1, 2)
        how = {"direction": "bidirectional" if ways == 2 else self.one_of("forward", "reverse")}
        how |= {"linear_before_reset": self.one_of(0, 1)} if cell == "GRU" else {}
        size = self.channels // ways
        given = [self.weight(ways, gates * size, n) for n in (self.channels, size)] + [
            self.weight(ways, 2 * gates * size)
        ]
        if self.one_of(True, False):
            numbers = g.Range(0, g.Gather(g.Shape(rows), 1), 1)
            given.append(g.Cast(g.Add(g.Mod(numbers, self.length(rows, 0)), 1), to=6))
        hs = g.Transpose(getattr(g, cell)(rows, *given, hidden_size=size, **how), perm=[2, 1, 3, 0])
        shape = g.Gather(g.Shape(x), [0, 2, 1, 3])
        return g.Transpose(g.Reshape(hs, shape), perm=[0, 2, 1, 3])

    def step_branch(self, x):
        g, branches = self.g, {}
        for name in ("then_branch", "else_branch"):
            inner = Steps(self.lots, Writer(), self.channels)
            branches[name] = inner.g.graph((inner.any(x), "f4", None))
        by_size = g.Greater(self.length(x, 3), 4)
        return g.If(self.one_of(by_size, g.Greater(g.ReduceMean(x), 0.0123)), **branches)

    def step_loop(self, x):
        inner = Steps(self.lots, body := Writer(), self.channels)
        turn, goes_on, y = (
            body.input(f"{x}_{i}", *kind)
            for i, kind in enumerate([([], "i8"), ([], "?"), (None, "f4")])
        )
        condition = self.one_of(goes_on, body.Less(turn, 1))
        step = body.graph(
            (body.Identity(condition), "?", []),
            (inner.any(body.Tanh(y), is_plain=True), "f4", None),
        )
        turns = self.one_of(2, self.g.Mod(self.g.Gather(self.g.Shape(x), 3), 3))
        return self.g.Loop(turns, True, x, body=step)

    def any(self, x, is_plain=False):
        names = [
            x for x in dir(self) if x.startswith("step_") and not (is_plain and x == "step_loop")
        ]
        return getattr(self, self.lots.choice(names))(x)


@pytest.mark.parametrize("shard", range(4))
def test_as_onnx_runtime(shard):
    count, compared = int(os.environ.get("MATMILL_RANDOM_PROGRAMS", draws(120))), 0
    for seed in range(shard, count, 4):
        lots, writer = random.Random(seed), Writer()
        steps = Steps(lots, writer, channels := lots.choice([4, 8, 16]))
        x = writer.input("x", ["batch", channels, "height", "width"])
        x = steps.step_conv(x) if channels > 4 else x  # The channels then lie last.
        for _ in range(lots.randint(1, 4)):
            x = steps.any(x)
        model = writer.bytes(x)
        theirs, ours = peer(model), mm.onnx.InferenceSession(model, strict=True)
        for _ in range(4):
            feed = {"x": 4 * steps.weight(lots.randint(1, 3), channels, *steps.integers(1, 9, 2))}
            try:
                expected = theirs.run(None, feed)
            except Exception:  # The sizes do not suit the graph.
                continue
            try:
                if expected[0].size:
                    assert_near(ours.run(None, feed), expected, 1e-4)
                    compared += 1
            except Exception as error:
                error.add_note(
                    f"Seed {seed}, at {feed['x'].shape}: {[x.op_type for x in writer.nodes]}"
                )
                raise
    assert compared >= count // 2
