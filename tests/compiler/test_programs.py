"""Programs of many jobs: what they cover, their memory, and the promises that one product keeps."""

import gc
import itertools
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    assert_alike,
    assert_same_bits,
    laid_out,
    needs_posix,
    random,
    run_python,
    strictly,
)

import matmill as mm
from matmill.cpu.pack.plan import PackPlan
from matmill.jit import compiler
from matmill.program import cache, executable


def chain(x, layers):
    for w, b in layers:
        x = np.tanh(x @ w + b).reshape(2, -1).reshape(x.shape)
    return x


def layers_of(rng, count, width, pack=lambda w: w):
    return [
        (pack(random(rng, (width, width), "f4") / width**0.5), random(rng, width, "f4"))
        for _ in range(count)
    ]


def test_thousands_of_arrays_are_one_native_call(rng, monkeypatch):
    calls, execute = [], executable.runner()
    monkeypatch.setattr(executable, "runner", lambda: lambda *given: calls.append(execute(*given)))
    x, layers, fused = random(rng, (2, 4), "f4"), layers_of(rng, 1500, 4), strictly(chain)
    for count in (1, 2):
        assert_alike(fused(x, layers), chain(x, layers), 1e-4)
        assert len(calls) == count
    cache.entries.clear()


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", ">i4"])
@pytest.mark.parametrize("layout", ["C", "gapped F", "reversed"])
def test_joins_look_ups_and_stores(vector_target, rng, dtype, layout):
    def function(table, ids, cache, at):
        rows = table[ids]
        cache[:, at] = rows[:2, :3]
        cache[:, 1:3] = np.stack([table[:2], table[:-3:-1]])
        joined = np.concatenate(
            [rows, np.pad(rows[..., 1:], ((0, 0), (0, 0), (1, 0)), constant_values=7)], 1
        )
        return joined, cache[1, at[::-1]], table[:, ids[0]], np.split(rows, [1, 3])

    fused = strictly(function)
    for n in (3, 50):
        table, ids = (
            laid_out(random(rng, (40, 70), dtype.strip(">")).astype(dtype), layout),
            rng.integers(-40, 40, (5, n)),
        )
        caches, at = (
            [laid_out(np.zeros((2, 9, 70), dtype), layout) for _ in range(2)],
            np.array([8, 0, 8], "u1"),
        )
        assert_alike(fused(table, ids, caches[0], at), function(table, ids, caches[1], at), 0)
        assert_alike(*caches, 0)


@pytest.mark.parametrize("index", [5, -6, 1 << 40, -(1 << 63)])
def test_an_index_out_of_range_touches_nothing(index):
    def store(x, at):
        x[at] = 1

    whole, at = np.zeros((15, 3)), np.array([0, index])
    for function, table in [
        (store, whole[5:10]),
        (lambda x, at: x[at], whole[5:10]),
        (lambda w, at: w.channels(at), mm.pack(whole[:5].T)),
    ]:
        with pytest.raises(IndexError, match=f"index {index} is out of"):
            strictly(function)(table, at)
    assert not whole.any()


@pytest.mark.parametrize("format", [None, "bf16", "int8", "q4_0"])
def test_our_own_operations(rng, format):
    def function(ids, table, images, kernel, depthwise, out):
        x = table.channels(ids, "f4")
        scores = mm.einsum("bik,bjk->bij", x, x) + np.einsum("bik,bjk", x[:1], x[:1])
        features = mm.conv(
            mm.conv(images, kernel, padding=1), depthwise, groups=5, activation="relu"
        )
        mm.permute(features, (0, 2, 3, 1), out=out)
        return (
            x @ table,
            table.T @ x.mT,
            np.tensordot(scores, x, ([0, 1], [0, 1])),
            mm.tensordot(x, x, 3),
        )

    table, kernel = (
        mm.pack(random(rng, (64, 30), "f4"), format),
        mm.pack_conv(random(rng, (5, 3, 3, 3), "f4")),
    )
    fused, depthwise = strictly(function), random(rng, (5, 1, 2, 2), "f4")
    for n in (4, 21):
        arguments = (
            rng.integers(0, 30, (2, n)),
            table,
            random(rng, (2, 3, n, 9), "f4"),
            kernel,
            depthwise,
        )
        outs = np.zeros((2, 2, n - 1, 8, 5), "f4")
        assert_alike(fused(*arguments, outs[0]), function(*arguments, outs[1]), 2e-3)
        assert_same_bits(*outs)


@pytest.mark.parametrize("format", ["int8", "q4_0", "q8_0"])
@pytest.mark.parametrize("shape", [(1, 96), (2, 19, 96), (600, 512)], ids=str)
def test_products_quantize_their_common_input_once(target, rng, format, shape):
    def function(x, weights):
        q, k, v = (x @ w for w in weights)
        return mm.silu(q) * k + v

    x, weights = (
        random(rng, shape, "f4"),
        [mm.pack(random(rng, (shape[-1], 300), "f4"), format) for _ in range(3)],
    )
    fused = strictly(function)
    assert_same_bits(fused(x, weights), function(x, weights))
    text = str(mm.explain(fused, x, weights))
    assert (text.count(". pack"), text.count("packed by an earlier step")) == (1, 3)


def test_an_input_that_changes_is_packed_again(rng):
    def function(x, w):
        first = x @ w
        x[::2] += 1
        return first, x @ w

    x, w = random(rng, (9, 64), "f4"), mm.pack(random(rng, (64, 40), "f4"), "int8")
    assert_alike(strictly(function)(x.copy(), w), function(x.copy(), w), 0)
    assert not any(
        isinstance(plan, PackPlan) for plan in mm.explain(strictly(function), x, w).plans
    )


def peak_of(function, *arguments):
    function(*arguments)
    tracemalloc.start()
    function(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_intermediates_share_their_memory(rng):
    x, layers = random(rng, (2000, 64), "f4"), layers_of(rng, 20, 64)
    assert peak_of(strictly(chain), x, layers) < 2.02 * x.nbytes

    def with_graph_breaks(x, layers):
        for w, _ in layers:
            x = np.sort(x @ w)
        return x

    assert peak_of(mm.fuse(with_graph_breaks), x, layers) < 2.02 * x.nbytes


def test_a_new_size_traces_and_compiles_nothing(rng, capsys):
    layers = layers_of(rng, 3, 64, mm.pack)

    @strictly
    def function(x):
        print("traced")
        return chain(x, layers)

    for rows in range(1, 40):
        function(np.ones((rows, 64), "f4"))
    kernels = compiler.linked_kernels()
    for rows in range(40, 80):
        function(np.ones((rows, 64), "f4"))
    assert (capsys.readouterr().out, compiler.linked_kernels()) == ("traced\n", kernels)


def test_the_cache_drops_what_was_used_least_recently(monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY_BYTES", 500_000)
    cache.entries.clear()
    x = np.ones((200, 1))
    mm.relu(x)
    *_, first = cache.entries
    for rows in range(1, 200):
        mm.relu(np.ones([1] * (rows % 50), f"f{4 << rows // 100}"))
        mm.relu(x)
        assert first in cache.entries
    assert len(cache.entries) < 70


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_the_same_bits_for_any_threads_and_other_rows(rng, format):
    x, layers = random(rng, (200, 256), "f4"), layers_of(rng, 4, 256, lambda w: mm.pack(w, format))
    fused = strictly(chain)
    with mm.num_threads(1):
        expected = fused(x, layers)
    for threads, rows in [(2, 200), (5, 200), (3, 2)]:
        with mm.num_threads(threads):
            assert_same_bits(fused(x[:rows], layers), expected[:rows])


def test_many_callers_at_once(rng):
    layers, fused = layers_of(rng, 6, 128, mm.pack), strictly(chain)

    def call(seed):
        x = random(np.random.default_rng(seed), (2 + 20 * (seed % 4), 128), "f4")
        with mm.num_threads(1 + seed % 3):
            first = fused(x, layers)
            assert_alike(first, np.asarray(chain(x, layers)), 1e-4)
            return all((fused(x, layers) == first).all() for _ in range(100))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(16)))


PROGRAM = """
        @mm.fuse(strict=True)
        def count(x, w, log, steps):
            for step in range(steps):
                x = x @ w
                log[step] = x[0, 0]
            return x
        x = np.eye(400, dtype="f4")
"""


@needs_posix
@pytest.mark.parametrize("threads", ["1", "2"])
def test_a_signal_interrupts_a_program_of_short_jobs(threads):
    code = """
        import signal
        log = np.zeros(3000)
        def interrupt(*_):
            if log[0]:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        try:
            count(x, x, log, len(log))
        except KeyboardInterrupt:
            print(log[-1], count(x, x, log, 3).sum())
    """
    assert run_python(PROGRAM + code, MATMILL_NUM_THREADS=threads) == "0.0 400.0"


@needs_posix
def test_a_fork_while_another_thread_traces_and_runs():
    code = """
        import os, threading
        def work():
            return [count(x, x, np.zeros(60), steps).sum() for steps in range(1, 30)]
        count(x, x, np.zeros(60), 2)
        busy = threading.Thread(target=work)
        busy.start()
        statuses = []
        for _ in range(4):
            if not (child := os.fork()):
                os._exit(int(count(x, x, np.zeros(60), 50).sum() != 400))
            statuses.append(os.waitpid(child, 0)[1])
        print(statuses, count(x, x, np.zeros(60), 40).sum())
    """
    assert run_python(PROGRAM + code, MATMILL_NUM_THREADS="2") == "[0, 0, 0, 0] 400.0"


def test_explain_runs_nothing_and_profile_changes_nothing(capsys, monkeypatch):
    def function(x, w, at):
        x[at] = (x @ w + 1)[at]
        return x.T @ x

    x, w, at = np.zeros((30, 20)), np.ones((20, 20)), np.array([3, 4])
    with monkeypatch.context() as patch:
        patch.setattr(executable.Executable, "__init__", None)
        explanation = mm.explain(strictly(function), x, w, at)
    assert "look up" in str(explanation)
    explanation.profile()
    mm.explain(mm.fuse(lambda x: np.fft.ifftshift(x @ w) + 1), np.ones((3000, 20))).profile()
    lines = capsys.readouterr().out.splitlines()
    assert sum(" us " in line for line in lines) == len(explanation.steps) + 3
    assert any("product 30 x 20, k = 20" in line for line in lines)
    assert any("ifftshift, unfused" in line for line in lines)
    assert not x.any()


@pytest.mark.parametrize("count", [2, 7, 300])
def test_stores_into_many_arguments_that_may_overlap(rng, count):
    def function(pieces):
        for before, piece in itertools.pairwise(pieces):
            piece += before[::-1] * 0 + 1
        return pieces[0] + 0

    fused = strictly(function)
    for room in (3, 10, 100):
        starts, memories = rng.integers(0, room * count, count), np.zeros((2, room * count + 4))
        mine, theirs = ([memory[start : start + 4] for start in starts] for memory in memories)
        assert_alike(fused(mine), function(theirs), 0)
        assert_alike(*memories, 0)


def test_a_traced_call_keeps_no_array_alive():
    gc.disable()
    try:
        w = np.eye(2)
        references = weakref.ref(w), weakref.ref(strictly(lambda p: p["w"] @ p["w"])({"w": w}))
        del w
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_indices_are_checked_once_until_they_change():
    def look_up(table, indices, step):
        table[indices] = 3
        table[indices] = 4
        indices += step
        table[indices] = 5
        return table[indices - 1]

    fused, table = strictly(look_up), np.arange(5.0)
    assert fused(table, np.array([1, 2]), 2).tolist() == [4, 5]
    assert str(mm.explain(fused, table, np.array([1, 2]), 2)).count(". check") == 2
    with pytest.raises(IndexError, match="index 5"):
        fused(table, np.array([1, 2]), 3)


def test_indices_that_change_under_another_name_are_checked_again():
    def look_up(table, indices, alias):
        first = table[indices]
        alias += 3
        return first + table[indices]

    fused, table, indices = strictly(look_up), np.arange(5.0), np.array([0, 1])
    assert fused(table, indices, indices[::-1]).tolist() == [3, 5]
    with pytest.raises(IndexError, match="index 6"):
        fused(table, indices, indices[::-1])


@pytest.mark.usefixtures("vector_target")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", ">i4"])
@pytest.mark.parametrize("shape", [(37, 2), (3, 5, 32, 2), (5000, 2), (70, 3), (2, 99, 4)], ids=str)
def test_short_rows_and_reversed_pairs(rng, dtype, shape):
    def turn(x, y):
        x += y * x[..., ::-1]
        return x[..., ::-1] * y + x, y[..., :1] - x[..., ::-1]

    x, y = (rng.integers(-4, 4, s).astype(dtype) for s in (shape, shape[-2:]))
    assert_alike(strictly(turn)(x.copy(), y), turn(x, y))
