"""ONNX files: their weights, their external data, and damage."""

import itertools

import numpy as np
import pytest
from onnx_graphs import Writer, helper, onnx, run

import matmill as mm
from matmill.cli.main import main

WEIGHT, FEED = np.arange(600, dtype="f4").reshape(20, 30), {"x": np.ones((1, 20), "f4")}
EXPECTED = WEIGHT.sum(0) + 1


def layer():
    g = Writer()
    bias = g.Constant(value=onnx.numpy_helper.from_array(np.ones(30, "f4")))
    return g.model(g.Add(g.MatMul(g.input("x", [None, 20]), WEIGHT), bias))


def with_external_data(folder, **changes):
    folder.mkdir(exist_ok=True)
    onnx.save(layer(), path := folder / "model.onnx", save_as_external_data=True, location="data")
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = changes.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_its_weights_load(tmp_path, capsys):
    path = with_external_data(tmp_path)
    bias, weight = mm.load(tmp_path).values()
    assert (bias == 1).all()
    np.testing.assert_array_equal(weight, WEIGHT)
    main(["info", str(path)])
    assert "float32" in capsys.readouterr().out


def test_the_links_of_a_download(tmp_path):
    with_external_data(blobs := tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for number, name in enumerate(("model.onnx", "data")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(number)))
    for _ in range(2):
        assert (run(snapshot / "model.onnx", FEED)[0] == EXPECTED).all()


def test_new_external_data_is_seen(tmp_path):
    run(path := with_external_data(tmp_path), FEED)
    (tmp_path / "data").unlink()
    (tmp_path / "data").write_bytes((2 * WEIGHT).tobytes())
    assert (run(path, FEED)[0] == 2 * EXPECTED - 1).all()


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("no '..'", {"location": "../x"}),
        ("no '..'", {"location": "a/../data"}),
        ("must be relative", {"location": "ABSOLUTE"}),
        ("leads out", {"location": "link"}),
        ("missing or empty", {"location": "none"}),
        ("missing or empty", {"location": "."}),
        ("beyond", {"offset": "2000"}),
        ("beyond", {"offset": "-1"}),
        ("cannot be read", {"length": "8"}),
    ],
)
def test_external_data_that_is_refused(message, changes, tmp_path):
    (outside := tmp_path / "x").write_bytes(WEIGHT.tobytes())
    changes = {key: x.replace("ABSOLUTE", str(outside)) for key, x in changes.items()}
    path = with_external_data(tmp_path / "model", **changes)
    (path.parent / "link").symlink_to(outside)
    for open_it in (mm.onnx.InferenceSession, mm.onnx.load, lambda x: dict(mm.load(x))):
        with pytest.raises(ValueError, match=message):
            open_it(path)


def test_bytes_have_no_external_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="given as bytes"):
        mm.onnx.InferenceSession(with_external_data(tmp_path).read_bytes())


def test_nodes_in_any_order_and_sparse_tensors():
    model = layer()
    model.graph.node.reverse()
    places = onnx.numpy_helper.from_array(np.arange(1, 600))
    values = onnx.numpy_helper.from_array(WEIGHT.ravel()[1:], model.graph.initializer.pop().name)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, WEIGHT.shape))
    assert (run(model.SerializeToString(), FEED)[0] == EXPECTED).all()


def calling_itself(model, times, depth):
    imports = [helper.make_opsetid("local", 1)]
    for level in range(depth):
        names = [f"v{i}" for i in range(times + 1)]
        calls = [
            helper.make_node(f"F{(level + 1) % depth}", [a], [b], domain="local")
            for a, b in itertools.pairwise(names)
        ]
        model.functions.append(
            helper.make_function("local", f"F{level}", names[:1], names[-1:], calls, imports)
        )
    model.graph.node.append(helper.make_node("F0", ["x"], ["z"], domain="local"))


DAMAGE = {
    "a cycle": lambda m: m.graph.node[1].input.__setitem__(0, m.graph.output[0].name),
    "which nothing defines": lambda m: m.graph.node[1].input.__setitem__(0, "ghost"),
    "twice": lambda m: m.graph.node.append(m.graph.node[1]),
    "3 inputs": lambda m: m.graph.node[1].input.append("x"),
    "does not take": lambda m: m.graph.node[1].attribute.append(helper.make_attribute("a", 1)),
    "cannot be read": lambda m: m.graph.initializer[0].dims.append(2**50),
    "has the shape": lambda m: m.graph.initializer[0].dims.append(-1),
    "no type of element": lambda m: setattr(m.graph.initializer[0], "data_type", 99),
    "lacks a graph or an opset": lambda m: m.ClearField("opset_import"),
    "must have an output": lambda m: m.graph.ClearField("output"),
    "32 deep": lambda m: calling_itself(m, 2, 3),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_malformed_model_is_refused(message):
    DAMAGE[message](model := layer())
    with pytest.raises(ValueError, match=message):
        mm.onnx.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(
    "content", [b"", b"not a model at all", b"version https://git-lfs.github.com/spec/v1", None]
)
def test_a_file_that_is_no_model(content, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(
        layer().SerializeToString()[:999] if content is None else content
    )
    with pytest.raises(ValueError, match=r"model\.onnx is"):
        mm.onnx.InferenceSession(path)


@pytest.mark.parametrize("length", [2**62, -5])
def test_an_absurd_size_is_refused(length):
    g = Writer()
    with pytest.raises(ValueError, match=r"ConstantOfShape .* no array can have"):
        run(g.bytes(g.ConstantOfShape([length, 4])), {})


def test_a_saved_program_whose_rank_depends_on_a_size(tmp_path):
    g = Writer()
    mm.onnx.load(g.bytes(g.Squeeze(g.Neg(g.input("x", ["n", 3]))))).save(tmp_path / "saved")
    for rows in (1, 4):
        (result,) = mm.Program.load(tmp_path / "saved")(x := np.ones((rows, 3), "f4")).values()
        np.testing.assert_array_equal(result, -x.squeeze(), strict=True)
