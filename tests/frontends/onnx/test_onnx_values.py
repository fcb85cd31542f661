"""Sizes and ways that depend on values, loops, functions and random numbers."""

import pickle

import numpy as np
import pytest
from onnx_graphs import Writer, assert_as_peer, assert_near, helper, one_node, peer, run, steps
from support import run_python

import matmill as mm
from matmill.cli.main import main
from matmill.frontends.onnx.reference import RARE


def by_values():
    """Its length is computed, and its branches give different shapes."""
    g, then, otherwise = Writer(), Writer(), Writer()
    x = g.input("x", ["n"])
    kept = g.Mul(g.Compress(x, g.Greater(x, 0.0)), [[2.0]])
    branches = {"then_branch": then.graph((then.Concat(kept, kept, axis=1), "f4", None))}
    branches["else_branch"] = otherwise.graph((otherwise.Neg(kept), "f4", None))
    y = g.If(g.input("doubles", [], "?"), **branches)
    return g.bytes((y, "f4", [1, "kept"]), (g.Range(0, g.Size(y), 2), "i8", ["half"]))


def feeds():
    for n in (5, 0, 1, 2, 40, 6):
        for doubles in (True, False):
            yield {"x": np.cos(np.arange(n, dtype="f4") + 2), "doubles": np.array(doubles)}


def test_a_session_and_a_saved_program_follow_the_values(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model := by_values())
    main(["export", str(path), str(tmp_path / "program")])
    program = mm.Program.load(tmp_path / "program")
    session = mm.onnx.InferenceSession(path, strict=True)
    assert [x.shape for x in (*program.inputs, *program.outputs)] == [
        ("n",),
        (),
        (1, "kept"),
        ("half",),
    ]
    copy = pickle.loads(pickle.dumps(program))
    for feed in feeds():
        for results in (session.run(None, feed), program(**feed).values(), copy(**feed).values()):
            assert_near(results, peer(model).run(None, feed))
    assert len(session._chains[()].links) <= 6
    assert mm.explain(program, **feed).plans
    run_python(
        f"import sys, matmill as mm\nsys.modules['onnx'] = None\n"
        f"assert mm.Program.load({str(tmp_path / 'program')!r})([1.0], True).popitem()[1] == [0]"
    )


def test_a_program_is_not_tied_to_an_example():
    model, feed = one_node("ReduceSum", np.ones((2, 3), "f4"), np.array([0]), fed=2)
    with pytest.raises(NotImplementedError, match=r"ReduceSum .* only a session"):
        mm.onnx.load(model)
    session = mm.onnx.InferenceSession(model)
    shapes = [
        session.run(None, feed | {"x1": np.array(axes)})[0].shape
        for axes in ([0], [-1], [0, 1], [0])
    ]
    assert shapes == [(1, 3), (2, 1), (1, 1), (1, 3)]


def looped(step, turns=None):
    """step(writer, turn, x) gives the condition, the next x, and what is collected."""
    g, body = Writer(), Writer()
    turn, _, x = body.input("i", [], "i8"), body.input("c", [], "?"), body.input("y", [None])
    condition, *made = step(body, turn, x)
    graph = body.graph((condition, "?", []), *((y, "f4", None) for y in made))
    results = g.Loop(turns, True, g.input("x", ["n"]), body=graph, outputs=len(made))
    return g.bytes(*([results] if len(made) == 1 else results))


def doubling(g, turn, x):
    return g.Less(g.ReduceSum(x, keepdims=0), 100.0), g.Add(x, x), g.Neg(x)


def growing(g, turn, x):
    return g.Less(g.Size(x), 9), g.Concat(x, g.Neg(x), axis=0), g.ReduceMax(x)


def slicing(g, turn, x):
    start = g.Unsqueeze(turn, [0])
    return g.Identity("c"), g.Identity(x), g.ReduceSum(g.Slice(x, start, [99]))


@pytest.mark.parametrize(
    ("step", "turns"), [(doubling, None), (doubling, 3), (growing, None), (slicing, 2)]
)
def test_loops(step, turns):
    session = mm.onnx.InferenceSession(model := looped(step, turns), strict=True)
    for n in (3, 20, 2, 3):
        feed = {"x": np.arange(1, n + 1, dtype="f4")}
        assert_near(session.run(None, feed), peer(model).run(None, feed))


def test_a_long_loop_is_a_few_steps():
    model = looped(lambda g, turn, x: (g.Identity("c"), g.Add(x, 1.0)), 100_000)
    assert run(model, feed := {"x": np.zeros(4, "f4")})[0].tolist() == [100_000] * 4
    assert len(steps(model, feed).plans) < 12


def test_sequences():
    g = Writer()
    rows = g.SplitToSequence(g.input("x", ["n", 2]), keepdims=0)
    rows = g.SequenceInsert(g.SequenceErase(rows, 0), g.Neg(g.SequenceAt(rows, -1)), 1)
    model = g.bytes(g.ConcatFromSequence(rows, axis=-1, new_axis=1), g.SequenceLength(rows))
    assert_as_peer(model, {"x": np.arange(6, dtype="f4").reshape(3, 2)})


def test_functions_with_attributes():
    inner, g = Writer(), Writer()
    result = inner.LeakyRelu("a")
    inner.nodes[0].attribute.append(helper.make_attribute_ref("alpha", 1, ref_attr_name="slope"))
    imports, defaults = [helper.make_opsetid("", 21)], [helper.make_attribute("slope", 0.5)]
    function = helper.make_function(
        "local", "Leak", ["a"], [result], inner.nodes, imports, attribute_protos=defaults
    )
    y = g.Leak(g.Leak(g.input("x", [1]), domain="local"), domain="local", slope=0.25)
    assert run(g.bytes(y, functions=[function]), {"x": [-8]})[0] == [-1]


@pytest.mark.parametrize("dtype", [1, 11])
def test_random_numbers_are_new_in_each_call_node_and_turn(dtype):
    g, body = Writer(), Writer()
    drawn = [g.RandomNormal(shape=[20_000], mean=3.0, scale=2.0, dtype=dtype) for _ in range(2)]
    drawn.append(g.RandomUniformLike(drawn[0], low=-1.0, high=3.0))
    body.input("i", [], "i8"), body.input("c", [], "?")
    each = g.Loop(3, None, body=body.graph("c", body.RandomUniform(shape=[4])))
    model = g.bytes(*drawn, each)
    session, program = mm.onnx.InferenceSession(model, strict=True), mm.onnx.load(model)
    calls = [
        session.run(None, {}),
        session.run(None, {}),
        *(list(program().values()) for _ in range(2)),
    ]
    rows = np.array([x for call in calls for x in call[:3]])
    assert np.abs(np.corrcoef(rows) - np.eye(12)).max() < 0.05
    np.testing.assert_allclose(
        [rows[:3].mean(1), rows[:3].std(1)], [[3, 3, 1], [2, 2, 1.155]], atol=0.1
    )
    assert -1 <= rows[2].min() < rows[2].max() <= 3
    assert len(np.unique([x[3] for x in calls])) > 44


def test_a_seed_gives_the_same_calls_in_each_session():
    model, feed = one_node("Bernoulli", np.full(4000, 0.25, "f4"), seed=3.0)
    sessions = [mm.onnx.InferenceSession(model) for _ in range(2)]
    first, second = (np.array([x.run(None, feed)[0] for _ in range(2)]) for x in sessions)
    assert (first == second).all()
    assert abs(first.mean() - 0.25) < 0.03 < (first[0] != first[1]).mean()


def test_multinomial():
    (drawn,) = run(*one_node("Multinomial", np.log(np.float32([[1, 3, 1e-30]])), sample_size=8000))
    np.testing.assert_allclose(
        np.bincount(drawn[0], minlength=3) / 8000, [0.25, 0.75, 0], atol=0.03
    )


def rare_cases():
    rng = np.random.default_rng(0)

    def floats(*shape):
        return rng.uniform(0, 1, shape).astype("f4")

    corners = floats(2, 9, 2)
    boxes = np.concatenate([corners, corners + floats(2, 9, 2)], 2)
    rois = np.float32([[0, 1, 4, 5], [2, 2, 3, 7]])
    grams = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    grams |= {"ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2], "pool_int64s": [1, 2, 1, 2]}
    yield "Col2Im", (floats(2, 8, 12), [4, 5], [2, 2]), {}
    yield "DeformConv", (floats(1, 2, 5, 5), floats(3, 2, 2, 2), floats(1, 8, 4, 4)), {}
    yield "Det", (floats(3, 4, 4),), {}
    for how in ({}, {"onesided": 1}, {"inverse": 1}):
        yield "DFT", (floats(2, 12, 1 if "onesided" in how else 2), None, np.array(1)), how
    yield "MelWeightMatrix", (np.array(8), 64, 8000, 0.0, 4000.0), {}
    for how in (0, 1):
        yield (
            "NonMaxSuppression",
            (boxes, floats(2, 3, 9), [4], [0.3], [0.2]),
            {"center_point_box": how},
        )
    for how in ({}, {"sampling_ratio": 2, "coordinate_transformation_mode": "output_half_pixel"}):
        yield (
            "RoiAlign",
            (floats(2, 3, 8, 8), rois, [1, 0]),
            {"output_height": 2, "output_width": 3, **how},
        )
    yield "TfIdfVectorizer", (rng.integers(0, 3, (2, 9)),), grams
    for how in ({}, {"sorted": 0}, {"axis": 0}, {"axis": 1, "sorted": 0}):
        yield "Unique", (rng.integers(0, 2, (6, 2)).astype("f4"),), {"outputs": 4, **how}


@pytest.mark.parametrize(("operator", "inputs", "attributes"), list(rare_cases()))
def test_a_rare_operator_as_onnx_runtime(operator, inputs, attributes):
    assert {x[0] for x in rare_cases()} == RARE
    assert_as_peer(*one_node(operator, *inputs, **attributes), 1e-4, strict=False)


def test_a_rare_operator_between_two_programs():
    g = Writer()
    values, _, _, counts = g.Unique(g.Abs(g.input("x", ["n"])), outputs=4)
    session = mm.onnx.InferenceSession(g.bytes(g.Mul(values, g.Cast(counts, to=1))))
    for x, expected in (([1, -1, 3], [2, 3]), ([2, 5, -2, 1, 2], [1, 6, 5]), ([4], [4])):
        assert session.run(None, {"x": x})[0].tolist() == expected
