"""What was released keeps working. The pickles in `data` were made by 3b6fab2."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_alike
from test_docs import PAGES, ROOT, program_in, run_program

import matmill as mm

RELEASE = "3b6fab2"
DATA = Path(__file__).parent / "data"
MANUAL = "api files formats fusion permutation pytorch quantization tensors threads"


def values(*shape):
    """What the pickled weights were made of."""
    return (np.arange(np.prod(shape)) * 7 % 11 - 5).reshape(shape).astype("f4")


def loaded(name):
    return pickle.loads((DATA / f"{name}.pickle").read_bytes())


def test_packed_operands():
    operands = loaded("packed")
    assert list(operands) == [None, "bf16", "int8", "q4_0"]
    for format, packed in operands.items():
        assert_alike(packed, mm.pack(values(32, 5), format))


def test_packed_convolutions():
    weights, x = loaded("packed_conv"), values(1, 4, 6, 6)
    assert_alike(mm.conv(x, weights["dense"]), mm.conv(x, values(3, 4, 3, 3)))
    assert_alike(mm.conv(x, weights["depthwise"]), mm.conv(x, values(4, 1, 3, 3), groups=4))


def test_an_optimized_model():
    torch = pytest.importorskip("torch")
    model, table = loaded("model"), values(6, 8)
    with torch.no_grad():
        scores = model["head"](model["table"](torch.arange(6)))
        features = model["conv"](torch.from_numpy(values(1, 32, 5)))
    assert_alike(scores.numpy(), table @ table.T + values(6))
    assert_alike(features.numpy(), mm.conv(values(1, 32, 5), values(32, 32, 4), values(32)))


def test_functions_and_classes():
    functions = loaded("functions")
    assert functions.pop("fused")(np.ones(3), np.ones(3)) == 3
    assert {"matmul", "Packed", "fuse", "load", "num_threads"} < functions.keys()
    assert all(function is getattr(mm, name) for name, function in functions.items())


def test_a_pickle_opens_before_matmill_is_imported():
    code = "import pickle; print(pickle.load(open('packed.pickle', 'rb'))[None].shape)"
    assert "(32, 5)" in subprocess.check_output([sys.executable, "-c", code], cwd=DATA, text=True)


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in MANUAL.split())])
def test_the_programs_of_the_released_manual(page, tmp_path):
    try:
        text = subprocess.check_output(
            ["git", "show", f"{RELEASE}:{page}"], cwd=ROOT, encoding="utf-8"
        )
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and the history back to {RELEASE}")
    program = program_in(text)
    assert program
    if program != program_in(PAGES[ROOT / page]):  # Else the test of today's manual runs it.
        run_program(program, tmp_path)
