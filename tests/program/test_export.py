"""`export` of NumPy functions, and calling a `Program`."""

import copy
import dataclasses
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_alike, assert_same_bits, run_python

import matmill as mm
from matmill.jit import disk_cache

RNG = np.random.default_rng(0)
W, TABLE = RNG.standard_normal((24, 40), "f4"), RNG.standard_normal((50, 24), "f4")
BLOCKS = mm.pack(RNG.standard_normal((64, 40)), "q8_0", activations="exact")
FILTERS = RNG.standard_normal((8, 2, 3, 3), "f4")
PACKED_FILTERS = mm.pack_conv(FILTERS, "f16")
ROWS = {"x": {0: "n"}}


def encoder(ids, mask, scale=0.5):
    x = mm.softmax(TABLE[ids] @ W * scale) * mask[..., None]
    return {"pooled": x.sum(1), "states": x}


def tokens(batch, length):
    return RNG.integers(50, size=(batch, length)), RNG.random((batch, length), "f4")


@pytest.fixture(scope="module")
def program():
    axes = {0: "batch", 1: "length"}
    return mm.export(encoder, *tokens(2, 3), dynamic={"ids": axes, "mask": axes})


def written_in_part(x):
    y = (W.T * 2)[: len(x)] + x
    y.reshape(-1)[::2] = 0  # It is a copy, since `y` lies in F order.
    z = np.empty_like(x)
    z[:] = y
    z[:, 0] += 1
    return z


FUNCTIONS = {
    "a constant factor on each side": lambda x: (W.T @ (x @ W @ W.T).T, x @ W[:, :3]),
    "numbers of sizes": lambda x: x * len(x) ** 2 / np.sqrt(x.size + 1.0) + 3 ** -len(x),
    "a slice of a weight": lambda x: x + TABLE[: len(x)] * np.arange(24, dtype="f4"),
    "packed": lambda x: np.tile(x, 3)[:, :64] @ BLOCKS,
    "convolutions": lambda x: [
        mm.conv(x.reshape(len(x), 2, 3, 4), w, padding=1) for w in (FILTERS, PACKED_FILTERS)
    ],
    "a loop": lambda x: mm.scan(lambda h, y: (np.tanh(h @ W[:, :24] / 9 + y), h), TABLE[0], x),
    "stores": written_in_part,
    "views and repeats": lambda x: (x, x, x.T, x[::-1], W, np.arange(3), None),
    "a branch at 1": lambda x: x * 2 if len(x) == 1 else x + 1,
}


@pytest.mark.parametrize("example", [0, 1, 5])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_size_whatever_the_example(name, example, tmp_path):
    function = FUNCTIONS[name]
    mm.export(function, np.ones((example, 24), "f4"), dynamic=ROWS).save(tmp_path / "file")
    program = mm.Program.load(tmp_path / "file")
    for rows in (0, 1, 2, 7, 6, 33):
        x = RNG.standard_normal((rows, 24), "f4")
        assert_alike(program(x), function(x), 1e-4)


def test_every_target_runs_it(target, tmp_path):
    def function(x):
        return FUNCTIONS["convolutions"](x), FUNCTIONS["packed"](x), x @ W

    x = RNG.standard_normal((6, 24), "f4")
    assert_alike(
        pickle.loads(pickle.dumps(mm.export(function, x, dynamic=ROWS)))(x), function(x), 1e-4
    )


def test_inputs_and_outputs(program):
    assert [tuple(x) for x in program.inputs] == [
        ("ids", np.int64, ("batch", "length")),
        ("mask", np.float32, ("batch", "length")),
    ]
    assert [(x.name, x.dtype, x.shape) for x in program.outputs] == [
        ("pooled", np.float32, ("batch", 40)),
        ("states", np.float32, ("batch", "length", 40)),
    ]
    ids, mask = tokens(4, 9)
    expected = encoder(ids, mask)
    assert_alike(program(mask=mask, ids=ids), expected)
    assert_alike(program(np.asfortranarray(ids), mask=mask.astype(">f4")), expected)
    assert_alike(program(ids.tolist(), mask.tolist()), expected)


def test_results_are_new_arrays():
    x = np.ones((3, 24), "f4")
    program = mm.export(FUNCTIONS["views and repeats"], x)
    results = [*program(x)[:-1], *program(x)[:-1]]
    assert all(y.flags.c_contiguous and y.flags.writeable for y in results)
    for number, y in enumerate(results):
        assert not any(np.shares_memory(y, z) for z in (x, W, *results[:number]))


def test_nested_arguments_and_results():
    @dataclasses.dataclass
    class Result:
        total: object
        count: object

    def function(pair, options, factor):
        return Result((pair[0] + pair[1] * options["b"]).sum() * factor, len(pair[0]))

    a, dynamic = np.arange(4.0), {name: {0: "n"} for name in ("pair.0", "pair.1")}
    program = mm.export(function, (a, a), {"b": a[:1]}, 3, dynamic=dynamic)
    assert [x.name for x in program.inputs] == ["pair.0", "pair.1", "options.b"]
    assert program(a[:3], a[1:], a[2:3]) == {"total": 45, "count": 3}


def test_what_it_holds_is_copied_once():
    buffer, weight = np.zeros(1 << 16, np.uint8), W.copy()
    packed = mm.pack(W, out=buffer)

    def function(x):
        for _ in range(5):
            x = np.tanh(x @ weight) @ weight.T
        return x @ packed

    x = RNG.standard_normal((3, 24), "f4") / 99
    program, expected = mm.export(function, x), function(x)
    buffer[:] = weight[:] = 0
    assert_alike(program(x), expected, 1e-3)
    assert sys.getsizeof(program) < 4 * W.nbytes


@pytest.mark.parametrize(
    ("error", "message", "arrays", "named"),
    [
        (TypeError, "lacks 'mask'", tokens(2, 2)[:1], {}),
        (TypeError, "got 3 arrays", (*tokens(2, 2), 1), {}),
        (TypeError, "no input 'masks'", tokens(2, 2)[:1], {"masks": 1}),
        (TypeError, "'ids' twice", tokens(2, 2)[:1], {"ids": 1}),
        (TypeError, "ids is of float32, but", tokens(2, 2)[1:] * 2, {}),
        (TypeError, "ids is of float64", ([[0.5]], [[1]]), {}),
        (TypeError, "mask is of object", ([[0]], None), {}),
        (TypeError, "ids is no array", ([[0], [1, 2]], [[1]]), {}),
        (ValueError, r"ids has shape \(2,\), but", ([0, 1], [[1, 1]]), {}),
        (ValueError, r"mask has shape \(1, 3\).*length = 2", ([[0, 1]], [[1, 1, 1]]), {}),
        (IndexError, "index 50 is out of bounds", ([[0, 50]], [[1, 1]]), {}),
    ],
)
def test_bad_calls(program, error, message, arrays, named):
    with pytest.raises(error, match=message):
        program(*arrays, **named)


def test_sizes_at_which_the_source_differs_are_refused():
    program = mm.export(
        lambda x: x * 2 if len(x) < 9 else x + TABLE[:, 0], np.ones(4), dynamic=ROWS
    )
    assert (program(np.ones(8)) == 2).all()
    with pytest.raises(ValueError, match=r"x of shape \(50,\).*another path"):
        program(np.ones(50))
    program = mm.export(lambda x: x + TABLE[: len(x), 0], np.ones(4), dynamic=ROWS)
    with pytest.raises(ValueError, match=r"x of shape \(51,\).*do not broadcast"):
        program(np.ones(51))


@pytest.mark.parametrize(
    ("message", "function"),
    [
        (r"inv would run in Python \(.*test_export.py:\d+", lambda x: np.linalg.inv(x @ x.T)),
        ("branches on an array's value", lambda x: x if x.sum() > 0 else -x),
        ("depends on the values", lambda x: x[x > 0] * 2),
        ("stores into x", lambda x: np.add(x, 1, out=x)),
        ("stores into an array that it holds", lambda x: np.add(x[0], 0, out=TABLE[0])),
        ("only if n is 3", lambda x: x + TABLE[:3]),
        ("only if n is 3", lambda x: sum(x[i] for i in range(len(x)))),
        ("output.1 is a str", lambda x: (x, "text")),
        ("output is a Packed", lambda x: BLOCKS),
    ],
)
def test_what_cannot_be_a_program(message, function):
    before = TABLE.copy()
    with pytest.raises(TypeError, match=message):
        mm.export(function, np.ones((3, 24), "f4"), dynamic=ROWS)
    assert_same_bits(TABLE, before)


@pytest.mark.parametrize(
    ("message", "dynamic"),
    [
        ("names 'y'", {"y": {0: "n"}}),
        ("has 2: 'n'", {"x": {2: "n"}}),
        ("has 0: 5", {"x": {0: 5}}),
        ("n is 4 in x, but 3", {"x": {0: "n", 1: "n"}}),
    ],
)
def test_bad_dynamic_axes(message, dynamic):
    with pytest.raises(ValueError, match=message):
        mm.export(lambda x: x, np.ones((3, 4)), dynamic=dynamic)


def test_many_threads_and_sizes_at_once(program):
    calls = [tokens(*RNG.integers(1, 20, 2)) for _ in range(60)]
    with ThreadPoolExecutor(6) as pool:
        for given, result in zip(calls, pool.map(lambda x: program(*x), calls), strict=True):
            assert_alike(result, encoder(*given))


def test_pickles_and_copies(program):
    given = tokens(3, 5)
    for other in (pickle.loads(pickle.dumps(program)), copy.deepcopy(program)):
        assert_same_bits(other(*given)["states"], program(*given)["states"])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same_bits(pool.apply(program, given)["states"], program(*given)["states"])


def test_explain(program, capsys):
    explanation = mm.explain(program, *tokens(3, 5))
    explanation.profile()
    assert "product 15 x 40, k = 24" in capsys.readouterr().out


def test_prepare_needs_bounds(program):
    with pytest.raises(ValueError, match="'length' needs a bound"):
        program.prepare(batch=3)
    with pytest.raises(ValueError, match="no size 'lenght'"):
        program.prepare(batch=3, lenght=3)


_SERVE = """
    import sys
    from matmill.jit import compiler, disk_cache
    compiler.object_code = disk_cache.write = None  # Neither compiling nor writing would work.
    program = mm.Program.load({path!r})
    print(sum(program(np.ones((b, n, 24), "f4")).size for b in range(4) for n in range(1, 41)))
    print([x for x in sys.modules if x.startswith(("matmill.compiler", "matmill.frontends"))])
"""


def test_a_server_never_compiles_after_prepare(tmp_path):
    def function(x):  # Its plans change within a range.
        return mm.softmax(x[:, :21] @ W)[:, 3::2]

    path, cache = str(tmp_path / "file"), {"MATMILL_CACHE_DIR": str(tmp_path / "cache")}
    mm.export(function, np.ones((2, 9, 24), "f4"), dynamic={"x": {0: "b", 1: "n"}}).save(path)
    run_python(f"mm.Program.load({path!r}).prepare(b=3, n=40)", **cache)
    total = sum(function(np.ones((b, n, 24), "f4")).size for b in range(4) for n in range(1, 41))
    assert run_python(_SERVE.format(path=path), **cache) == f"{total}\n[]"


@pytest.mark.parametrize("kind", ["kernel", "plan"])
@pytest.mark.parametrize("harm", ["deleted", "damaged"])
def test_a_harmed_cache_only_costs_time(tmp_path, monkeypatch, kind, harm):
    mm.export(lambda x: x * 3, np.ones(4), dynamic=ROWS).save(path := tmp_path / "file")
    monkeypatch.setenv("MATMILL_CACHE_DIR", str(tmp_path / "cache"))
    code = f"print(mm.Program.load({str(path)!r})(np.ones(7)).sum())"
    assert run_python(code) == "21.0"
    assert disk_cache.files(kind)
    for file in disk_cache.files(kind):
        file.unlink() if harm == "deleted" else file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert run_python(code) == "21.0"


def test_programs_that_differ_only_in_weights_share_plans():
    programs = [mm.export(lambda x, w=W * factor: x @ w, TABLE) for factor in (1, 2)]
    assert programs[0]._stage.digest == programs[1]._stage.digest
    assert_same_bits(programs[0](TABLE) * 2, programs[1](TABLE))


@pytest.mark.parametrize(
    "hold", [lambda y: y, lambda y: y[1:].T[::2], memoryview, np.from_dlpack, lambda y: y.flat]
)
def test_a_large_result_lends_its_memory_to_the_next_only_when_it_is_dropped(hold):
    x = np.ones((1100, 1000), "f4")
    program = mm.export(lambda x: x + 1, x)
    address = (result := program(x)).ctypes.data
    held = hold(result)
    del result
    other = program(x * 5)
    assert (np.asarray(held) == 2).all()
    assert (other == 6).all()
    del held
    taken = np.empty_like(x)  # It would get those pages, had they been freed.
    again = program(x * 2)
    assert again.ctypes.data == address != taken.ctypes.data
    assert (again == 3).all()
