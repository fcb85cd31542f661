"""What mypy says of a user's program."""

import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from matmill import typing
from matmill.expr.functions import FUNCTIONS
from matmill.expr.rounding import ROUNDINGS
from matmill.formats.catalog import ELEMENT_FORMATS, GGML

#: Each line that mypy must refuse ends with the code of its error.
PROGRAM = """
from typing import assert_type

import numpy as np

import matmill as mm
from matmill.typing import Array, Format

x = np.ones((3, 4), np.float32)
format: Format = "q4_0"
w = mm.pack(x.T, format, activations="exact")
assert_type(w, mm.Packed)
assert_type(w.T @ x.T, Array)
assert_type(mm.matmul(x, w, bias=[1.0] * 3, activation="gelu"), Array)
assert_type(mm.einsum("ij,jk", x, w), Array)
assert_type(mm.tensordot(x, x, ([0], [0])), Array)
assert_type(mm.permute(x, (1, 0)), Array)
assert_type(mm.conv(x, mm.pack_conv(x[None], "f16"), padding="same"), Array)
assert_type(mm.relu(mm.softmax(mm.layer_norm(x))), Array)
assert_type(mm.attention(x, x, x, causal=True), Array)
assert_type(mm.topk(x, 2), tuple[Array, Array])
assert_type(mm.rescale(3, *mm.fixed_point(0.5), rounding="up"), Array)
mm.torch.optimize
with mm.patch_numpy():
    pass


@mm.fuse
def layer(x: Array, scale: float = 1.0) -> tuple[Array, int]:
    return x * scale, 1


class Model:
    @mm.fuse(strict=True)
    def forward(self, x: Array) -> Array:
        return x


assert_type(layer(x, scale=2.0), tuple[Array, int])
assert_type(Model().forward(x), Array)
assert_type(Model().forward(x, out=x), Array)

mm.matmull(x, w)  # attr-defined
mm.pack(x, "q4_2")  # arg-type
mm.pack(x, side="left")  # arg-type
mm.pack_conv(x, "q4_0")  # arg-type
mm.load("model.gguf", activations="relu")  # arg-type
mm.matmul(x, w, activation="rellu")  # call-overload
mm.softmax(x).shapee  # attr-defined
mm.softmax(None)  # arg-type
layer(x, scale="2")  # call-overload
layer(x, skale=2.0)  # call-overload
Model().forward()  # call-overload
"""


def test_mypy_finds_the_mistakes_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    # The program uses none of their types, and reading them takes half a minute.
    others = "torch.*,dask.*,transformers.*"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{others}]\nfollow_imports = skip\n")
    cache = Path(__file__).parents[2] / ".pytest_cache" / "mypy"
    command = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={cache}", "program.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = re.findall(r"^program.py:(\d+): error: .*\[([\w-]+)\]$", said, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), start=1)
    assert found == [(str(n), line.split("# ")[1]) for n, line in lines if "# " in line], said


def test_the_names_are_those_that_work():
    assert set(get_args(typing.ElementFormat)) == set(ELEMENT_FORMATS)
    assert set(get_args(typing.BlockFormat)) == set(GGML)
    assert set(get_args(typing.Rounding)) == set(ROUNDINGS)
    assert set(get_args(typing.Activation)) <= set(FUNCTIONS)
