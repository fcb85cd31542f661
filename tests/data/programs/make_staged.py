"""How `onnx.program` was made, with format version 2. It must never be made again.

It has a size, a branch and random numbers. Its answers are ONNX Runtime's.
"""

import sys
from pathlib import Path

import numpy as np

import matmill as mm

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1]))
from onnx_graphs import Writer, peer  # noqa: E402

rng, g, branches = np.random.default_rng(0), Writer(), {}
image = g.Conv(g.input("x", ["n", 3, 6, "w"]), rng.standard_normal((8, 3, 3, 3), "f4"))
image = g.Resize(g.Relu(image), None, [1, 1, 1.5, 2], mode="linear")
image = g.Add(image, g.Floor(g.RandomUniformLike(image, high=0.5)))
rows = g.Flatten(image, axis=3)
kept = g.Compress(rows, g.Greater(g.ReduceMax(rows, [1], keepdims=0), 4.0), axis=0)
for name, axis in (("then_branch", 0), ("else_branch", 1)):
    inner = Writer()
    branches[name] = inner.graph((inner.Concat(kept, kept, axis=axis), "f4", None))
joined = g.If(g.input("flag", [], "?"), **branches)
model = g.bytes((joined, "f4", None), (g.ReduceSum(kept), "f4", None))

feed = {"x": rng.standard_normal((3, 3, 6, 7), "f4"), "flag": np.array(False)}
mm.onnx.load(model).save(HERE / "onnx.program")
np.savez(HERE / "onnx.npz", *peer(model).run(None, feed), **feed)
