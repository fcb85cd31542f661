"""`InferenceSession` as a stand-in: its descriptions, its errors, its options and its cache."""

import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
from onnx_graphs import Writer, assert_near, helper, one_node, peer, run, steps
from support import run_python

import matmill as mm
from matmill.jit import disk_cache
from matmill.program import converted, stage

ONES = np.ones((2, 3), "f4")


def layer(weight=1.0, size=3):
    g = Writer()
    x, bias = g.input("x", ["batch", size]), g.input("bias", [None])
    y = g.Add(g.MatMul(x, np.full((size, size), weight, "f4")), bias)
    model = g.model((y, "f4", ["batch", size]), (g.Shape(y), "i8", [2]), producer_name="a test")
    helper.set_model_props(model, {"labels": "a\nb"})
    return model.SerializeToString()


def test_it_describes_the_model_as_onnx_runtime_does():
    ours, theirs = mm.onnx.InferenceSession(model := layer()), peer(model)
    for ports in ("get_inputs", "get_outputs"):
        mine, other = (
            [(x.name, x.type, x.shape) for x in getattr(y, ports)()] for y in (ours, theirs)
        )
        assert mine == other
    metadata = asdict(ours.get_modelmeta())
    assert metadata.pop("version") == 0
    assert metadata == {name: getattr(theirs.get_modelmeta(), name) for name in metadata}
    assert ours.get_providers() == ["CPUExecutionProvider"]


def test_outputs_by_name_and_feeds_of_any_layout():
    session = mm.onnx.InferenceSession(layer())
    first, second = (x.name for x in session.get_outputs())
    for x in (ONES, ONES.astype(">f4"), np.ones((3, 4), "f4").T[::2], ONES.tolist()):
        shape, y = session.run([second, first], {"bias": [1], "x": x})
        assert (shape.tolist(), y.tolist()) == ([2, 3], [[4] * 3] * 2)


@pytest.mark.parametrize(
    ("error", "message", "feed"),
    [
        (ValueError, "lacks the input 'x'", {}),
        (ValueError, "no input 'y'", {"x": ONES, "y": ONES}),
        (TypeError, "'x' is of float64", {"x": ONES.astype("f8")}),
        (TypeError, "'x' is", {"x": None}),
        (TypeError, "'x' is no array", {"x": [[1], [1, 2]]}),
        (ValueError, r"'x' has shape \(3,\), but must have \(batch, 3\)", {"x": ONES[0]}),
        (ValueError, r"'x' has shape \(3, 2\)", {"x": ONES.T}),
        (ValueError, r"Add node .* \(2, 3\) and \(2,\)", {"x": ONES, "bias": ONES[:, 0]}),
    ],
)
def test_a_wrong_feed_is_named(error, message, feed):
    session, good = mm.onnx.InferenceSession(layer()), {"x": ONES, "bias": ONES[0]}
    for _ in range(2):
        with pytest.raises(error, match=message):
            session.run(None, {"bias": ONES[0]} | feed)
        assert (session.run(None, good)[0] == 4).all()
    with pytest.raises(ValueError, match="no output 'z'"):
        session.run(["z"], good)


def test_faults_in_values_raise():
    with pytest.raises(IndexError, match="index 5"):
        run(*one_node("Gather", ONES, np.array([5]), fed=2))
    with pytest.raises(ValueError, match="by zero"):
        run(*one_node("Div", np.array([1]), np.array([0]), fed=2))


def test_results_are_the_callers_own():
    g = Writer()
    x, constant = g.input("x", [2, 3]), g.Identity(ONES)
    session = mm.onnx.InferenceSession(g.bytes(x, g.Identity(x), constant))
    for _ in range(2):
        for result in session.run(None, {"x": ONES}):
            assert (result == 1).all()
            result[...] = 7


def test_one_name_may_have_two_lengths_and_a_rank_may_be_unknown():
    g = Writer()
    parts = g.input("a", ["n"]), g.input("b", ["n"]), g.Reshape(g.input("c", None), [-1])
    session = mm.onnx.InferenceSession(g.bytes(g.Concat(*parts, axis=0)))
    for a, b, c in ((2, 2, (1,)), (2, 3, (2, 2)), (4, 4, ()), (0, 1, (1,))):
        feed = {"a": np.zeros(a, "f4"), "b": np.ones(b, "f4"), "c": np.full(c, 2, "f4")}
        assert session.run(None, feed)[0].tolist() == [0] * a + [1] * b + [2] * feed["c"].size


def test_an_initializer_may_be_fed():
    g = Writer()
    name = g.input(g.name_of([1.0]), [1])
    session = mm.onnx.InferenceSession(g.bytes(g.Neg(name)))
    assert (session.get_inputs(), session.get_overridable_initializers()[0].name) == ([], name)
    assert [session.run(None, x)[0].item() for x in ({}, {name: [5]}, {})] == [-1, -5, -1]


def test_what_cannot_run_is_named_when_it_is_opened():
    g, inner = Writer(), Writer()
    branch = inner.graph(inner.Mine(g.input("x", [2, 2]), domain="local"))
    y = g.If(True, then_branch=branch, else_branch=branch)
    with pytest.raises(
        NotImplementedError, match=r"MaxRoiPool, com.microsoft.Gelu with wild, local.Mine"
    ):
        mm.onnx.InferenceSession(
            g.bytes(g.MaxRoiPool(g.Gelu(y, domain="com.microsoft", wild=1), y, pooled_shape=[1, 1]))
        )
    model, feed = one_node("Det", np.float32([[1, 2], [3, 4]]))
    assert "Det node" in repr(steps(model, feed))
    for refuse in (mm.onnx.load, lambda x: mm.onnx.InferenceSession(x, strict=True)):
        with pytest.raises(NotImplementedError, match="Det"):
            refuse(model)


def test_the_number_of_threads_counts():
    model, feed = layer(size=512), {"x": np.ones((256, 512), "f4"), "bias": [0]}
    with mm.num_threads(2):
        for threads, expected in ((1, 1), (0, 2)):
            options = mm.onnx.SessionOptions()
            options.intra_op_num_threads = threads
            assert steps(model, feed, sess_options=options).plans[0].threads == expected
            assert mm.get_num_threads() == 2


def test_many_threads_at_once():
    g = Writer()
    session = mm.onnx.InferenceSession(g.bytes(g.NonZero(g.input("x", ["n"], "i8"))))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: session.run(None, {"x": np.arange(n)})[0], range(40))
    assert [x.tolist() for x in results] == [[list(range(1, n))] for n in range(40)]


@pytest.mark.parametrize(("format", "error"), [("f16", 1e-3), ("int8", 3e-2), ("q4_0", 0.2)])
def test_a_format_packs_the_weights(format, error, rng):
    g, feed = Writer(), {"x": rng.standard_normal((2, 32, 5, 5), "f4")}
    y = g.Conv(g.input("x", [None, 32, 5, 5]), rng.standard_normal((32, 32, 3, 3), "f4"))
    model = g.bytes(g.Gemm(g.Flatten(y), rng.standard_normal((16, 288), "f4"), transB=1))
    program = mm.onnx.load(model, format)
    assert format in {x.format for x in program._weights()}
    for results in (run(model, feed, format=format), program(**feed).values()):
        assert_near(results, peer(model).run(None, feed), error)
    with pytest.raises(ValueError, match="format"):
        mm.onnx.InferenceSession(model, format="f8")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MATMILL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


STARTING = """
import sys, numpy as np, matmill.onnx
session = matmill.onnx.InferenceSession({path!r})
y, _ = session.run(None, {{"x": np.ones((3, 3), "f4"), "bias": np.zeros(3, "f4")}})
print(y[0, 0], any(x in sys.modules for x in ("onnx", "matmill.compiler.lowering")))
"""


def test_a_second_start_needs_neither_onnx_nor_the_compiler(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(layer())

    def start():
        code = [sys.executable, "-c", STARTING.format(path=str(path))]
        environment = os.environ | {"MATMILL_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(code, text=True, env=environment).split()

    assert (start(), start()) == (["3.0", "True"], ["3.0", "False"])
    status = path.stat()
    path.write_bytes(layer(2.0))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert start() == ["6.0", "True"]


def test_a_damaged_or_unwritable_cache_only_costs_time(own_cache, monkeypatch):
    model, feed = layer(), {"x": ONES, "bias": [0]}
    run(model, feed)
    (kept,) = disk_cache.files("model")
    content = kept.read_bytes()
    kept.unlink()
    kept.write_bytes(content[:-9])
    assert (run(model, feed)[0] == 3).all()
    monkeypatch.setenv("MATMILL_CACHE_DIR", str(kept / "below a file"))
    assert (run(model, feed)[0] == 3).all()


def test_the_cache_is_bounded(own_cache, monkeypatch):
    monkeypatch.setattr(converted, "MOST_BYTES", 100_000)
    for weight in range(5):
        run(layer(weight, 96), {"x": np.ones((1, 96), "f4"), "bias": [0]})
    assert len(disk_cache.files("model")) == 2


def test_prepare(own_cache, monkeypatch):
    session = mm.onnx.InferenceSession(layer())
    with pytest.raises(ValueError, match="needs a bound"):
        session.prepare(batch=4)
    session.prepare(batch=9, bias_0=3)
    monkeypatch.setattr(stage.Stage, "_planner", None)
    for batch in range(10):
        assert (
            session.run(None, {"x": np.ones((batch, 3), "f4"), "bias": ONES[0]})[0].sum()
            == 12 * batch
        )


SCRIPT = """
import numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
session = ort.InferenceSession("model.onnx", options, providers=ort.get_available_providers())
y, _ = session.run(None, {"x": np.ones((1, 3), "f4"), "bias": [1]})
assert type(session).__module__ == "matmill.onnx" and y.tolist() == [[4] * 3]
for add in (
    lambda: options.add_initializer("weight", ort.OrtValue.ortvalue_from_numpy(y)),
    lambda: ort.RunOptions().add_active_adapter(ort.LoraAdapter()),
):
    try:
        add()
    except (NotImplementedError, AttributeError):
        continue
    raise AssertionError("it would be ignored")
"""


def test_a_script_runs_unedited(tmp_path):
    (tmp_path / "model.onnx").write_bytes(layer())
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run(
        [sys.executable, "-m", "matmill", "run", "--onnx", "script.py"], cwd=tmp_path, check=True
    )
    hidden = "import importlib.util as u; u.find_spec = lambda *_: None\n"
    run_python(
        f"import os; os.chdir({str(tmp_path)!r})\n{hidden}import matmill.onnx\n"
        f"matmill.onnx.patch()\n{SCRIPT}assert ort is matmill.onnx"
    )


def test_options_that_may_hide_weights_are_refused():
    ort, g = pytest.importorskip("onnxruntime"), Writer()
    model = g.model((g.Add(g.input("x", [2, 3]), ONES), "f4", None))
    name = model.graph.initializer[0].name
    model.graph.input.append(helper.make_tensor_value_info(name, 1, [2, 3]))
    model, options = model.SerializeToString(), ort.SessionOptions()
    gc.collect()  # Another test may have left an OrtValue.
    session = mm.onnx.InferenceSession(model, options)
    assert (session.run(None, {"x": ONES}, mm.onnx.RunOptions())[0] == 2).all()
    with pytest.raises(NotImplementedError, match="hold an adapter"):
        session.run(None, {"x": ONES}, ort.RunOptions())
    weight = ort.OrtValue.ortvalue_from_numpy(5 * ONES)
    options.add_initializer(name, weight)
    with pytest.raises(NotImplementedError, match="hold initializers"):
        mm.onnx.InferenceSession(model, options)


def test_a_session_is_not_pickled():
    with pytest.raises(TypeError, match="pickle"):
        pickle.dumps(mm.onnx.InferenceSession(layer()))
