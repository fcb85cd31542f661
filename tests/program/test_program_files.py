"""A program's file: those of past releases open, and no other can do harm."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import matmill as mm
from matmill.frontends.numpy.pytrees import leaves
from matmill.ir import operators as op
from matmill.ir.stored.signatures import OPERANDS
from matmill.program import files
from matmill.weights.files import native
from matmill.weights.mapped import file_of

FROZEN = Path(__file__).parent.parent / "data" / "programs"


@pytest.mark.parametrize("name", ["numpy.program", "torch.program", "numpy.pickle", "onnx.program"])
def test_every_format_version(target, name):
    path = FROZEN / name
    program = pickle.loads(path.read_bytes()) if "pickle" in name else mm.Program.load(path)
    with np.load(path.with_suffix(".npz")) as arrays:
        results = program(**{x.name: arrays[x.name] for x in program.inputs})
        results = [x for x in leaves(results) if x is not None]
        assert len(results) + len(program.inputs) == len(arrays)
        for number, x in enumerate(results):
            np.testing.assert_allclose(x, arrays[f"arr_{number}"], 1e-4, 1e-4, strict=True)


def test_the_operators_keep_their_attributes():
    """Files name them. A new one needs a default, and any other change a migration."""
    frozen = json.loads((FROZEN / "operators.json").read_text("utf-8"))
    known = {x.__name__: x for x in OPERANDS}
    for name, fields in frozen.items():
        assert set(known[name]._fields) - set(known[name]._field_defaults) <= set(fields)
        assert set(fields) <= set(known[name]._fields)
    records = {x for x in vars(op).values() if isinstance(x, type) and x.__module__ == op.__name__}
    assert records - set(OPERANDS) == {op.Typing, op.RequireTrait}


@pytest.fixture
def path(tmp_path):
    w = np.arange(800, dtype="f4").reshape(20, 40)
    mm.export(lambda x: x @ w + w[0], np.ones((2, 20), "f4")).save(tmp_path / "file")
    return tmp_path / "file"


def test_it_is_safetensors_and_is_mapped(path):
    assert sorted(load_file(path)) == ["graph.0", "program", "weight.0", "weight.1"]
    packed, plain = mm.Program.load(path)._weights()
    assert packed._file is file_of(plain) is not None


def test_saving_over_a_loaded_file_and_overwriting_it(path):
    program, x = mm.Program.load(path), np.ones((2, 20), "f4")
    expected = program(x)
    program.save(path)
    assert (program(x) == expected).all()
    if os.name != "nt":
        program = mm.Program.load(path)
        os.truncate(path, 100)
        for use in (lambda: program(x), lambda: pickle.dumps(program)):
            with pytest.raises(ValueError, match="overwritten"):
                use()


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("not a whole", lambda x: x[:-9]),
        ("empty", lambda x: b""),
        ("claims a header", lambda x: b"\x7f" * 8 + x[8:]),
        ("checksum", lambda x: x.replace(b'"add"', b'"exp"')),
        ("format version '4'.*newer", lambda x: x.replace(b'program": "1"', b'program": "4"')),
        ("no program", lambda x: x.replace(b"matmill.program", b"another.program")),
        ("no valid program", lambda x: x.replace(b"weight.1", b"weight.2")),
    ],
)
def test_a_damaged_or_newer_file(path, message, change):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        mm.Program.load(path)


def write(path, operations, result, output=("float32", 1), weights=(), filters=()):
    """Its values 0 and 1 are 8 floats and 8 indices, and the weights follow."""
    outline = {
        "inputs": [["x", "float32", [8]], ["ids", "int64", [8]]],
        "outputs": [["y", output[0], ["n"] * output[1]]],
        **{"symbols": [], "nesting": 0, "graphs": [[]], "weights": len(weights)},
        "filters": filters,
    }
    graph = {"operations": operations, "results": [{"value": result}]}
    texts = [json.dumps(x).encode() for x in (outline, graph)]
    tensors = {"program": np.frombuffer(texts[0], "u1"), "graph.0": np.frombuffer(texts[1], "u1")}
    tensors |= {f"weight.{number}": x for number, x in enumerate(weights) if x is not None}
    metadata = {"matmill.program": "1", "matmill.program.sha256": files._checksum(texts)}
    with path.open("wb") as file:
        native.write(file, tensors.keys(), tensors.items(), metadata)
    return path


X, IDS, FLOATS, INDICES = {"value": 0}, {"value": 1}, ["float32", 1, False], ["int64", 1, False]
CHECKING = {"message": "{index.__class__} {length:>999999}", "error": {"error": "IndexError"}}
CHECK = ["CheckIndices", CHECKING, [IDS, 8], [INDICES]]
TAKE = ["Take", {"axis": 0}, [X, {"value": 2}], [FLOATS]]
F32 = {"dtype": "float32"}
TYPES = {
    "Typing": {"dtype": F32, "numbers": F32, "working": {"Type": {"kind": "float", "bits": 32}}}
}
NEVER = ["FromNumber", {"dtype": {"dtype": "bool"}}, [False], [["bool", 0, False]]]
BRANCHES = [{"region": [[], [CHECK], [X]]}, {"region": [[], [], [X]]}]
CONV = {"packing": [[64, 8, 1], "direct"], "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
SMALL = mm.pack_conv(np.ones((2, 8, 1), "f4"))


def squared(size, times):
    return squared({"size": ["mul", size, size]}, times - 1) if times else size


def test_a_handwritten_graph_runs_and_its_message_stays_text(tmp_path):
    program, x = mm.Program.load(write(tmp_path / "f", [CHECK, TAKE], 3)), np.arange(8, dtype="f4")
    assert (program(x, np.arange(8)[::-1]) == x[::-1]).all()
    with pytest.raises(IndexError) as raised:
        program(x, np.full(8, 8))
    assert str(raised.value) == CHECKING["message"]


@pytest.mark.parametrize(
    ("message", "operations", "result"),
    [
        ("checked indices", [CHECK, ["Assign", {}, [{"value": 2}, [], 1 << 40], []], TAKE], 3),
        ("an input", [["Store", {}, [X, IDS], []]], 0),
        ("stands for nothing", [NEVER, ["If", {}, [{"value": 2}, *BRANCHES], [FLOATS]]], 3),
        ("stands for nothing", [TAKE], 2),
        (
            "covers bytes",
            [["StridedView", {"shape": [9], "strides": [4], "offset": 0}, [X], [FLOATS]]],
            2,
        ),
        (
            "do not suit",
            [["StridedView", {"shape": [2], "strides": [4], "offset": 1}, [X], [FLOATS]]],
            2,
        ),
        ("do not suit", [["Elementwise", {"function": "input", "types": TYPES}, [X], [FLOATS]]], 2),
        ("do not suit", [["Full", {"dtype": F32}, [[8], None], [FLOATS]]], 2),
        ("do not suit", [["Pick", {"axis": 0}, [X, IDS], [FLOATS]]], 2),
        (r"shape \(-3,\)", [["Iota", {}, [-3], [INDICES]], TAKE], 3),
        ("more elements", [["Tile", {}, [X, [1 << 46]], [FLOATS]]], 2),
        ("64 bits", [["Iota", {}, [squared(9, 9)], [INDICES]], TAKE], 3),
        (
            "stands for nothing",
            [["FromNumber", {"dtype": F32}, [{"number": ["eval", 1, "1"]}], [FLOATS]]],
            2,
        ),
        (
            "1024 bits",
            [["Full", {"dtype": F32}, [[8], {"number": ["pow", 1, 9, 1 << 40]}], [FLOATS]]],
            2,
        ),
        ("unknown operator", [["__class__", {}, [], []]], 0),
        ("not those that it declares", [], 1),
        ("more than 100000 operations", [CHECK] * 100_001, 0),
    ],
)
def test_a_harmful_graph_is_refused(tmp_path, message, operations, result):
    with pytest.raises(ValueError, match=message):
        mm.Program.load(write(tmp_path / "f", operations, result))


@pytest.mark.parametrize("shape", [(2, 8, 1), (64, 8, 1)])
def test_a_convolution_cannot_read_past_its_weight(tmp_path, shape):
    operations = [
        ["Reshape", {}, [X, [8, 1]], [["float32", 2, False]]],
        [
            "Conv",
            CONV,
            [{"value": 5}, [{"value": i} for i in (2, 3, 4)], None],
            [["float32", 2, False]],
        ],
    ]
    parts = SMALL.matrix, SMALL._arranged, None
    write(tmp_path / "f", operations, 6, ("float32", 2), parts, [[0, shape, "direct"]])
    with pytest.raises(ValueError, match="does not suit"):
        mm.Program.load(tmp_path / "f")


def test_an_oversized_graph_is_not_read(tmp_path, monkeypatch):
    tensors = {"program": np.zeros(files.MOST_TEXT_BYTES + 1, "u1")}
    with (tmp_path / "f").open("wb") as file:
        native.write(file, tensors.keys(), tensors.items(), {"matmill.program": "1"})
    monkeypatch.setattr(files, "_checksum", None)
    with pytest.raises(ValueError, match="bytes of graphs"):
        mm.Program.load(tmp_path / "f")
