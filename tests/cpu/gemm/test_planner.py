"""The planner's decisions, and that every plan which it could choose gives the right result."""

import itertools
import math
from contextlib import contextmanager
from functools import reduce

import numpy as np
import pytest
from support import assert_same_bits, laid_out, random, strictly

import matmill as mm
from matmill.compiler.jobs import actions, fused
from matmill.cpu.gate.plan import GatePlan
from matmill.cpu.gemm.blocking import LONGEST_ITEM, Blocker
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.planner import candidates
from matmill.layout.axes import ceil_div
from matmill.program import cache
from matmill.targets import host, selection

MANY = [16, 64, 128]


@pytest.fixture
def machine(monkeypatch):
    """Plans are not compiled, so they can be for a CPU that this is not."""
    (target,) = (x for x in selection.TARGETS if x.name == "avx2")
    monkeypatch.setattr(selection, "current", lambda: target)
    monkeypatch.setattr(host, "caches", host.Caches)


@pytest.fixture
def zen_5(machine, monkeypatch):
    monkeypatch.setattr(host, "caches", lambda: host.Caches(48 << 10, 1 << 20, 32 << 20, True))


def steps(a, b, threads, **options):
    with mm.num_threads(threads):
        return mm.explain(mm.matmul, a, b, **options).plans


def plan(a, b, threads=1, **options):
    return next(x for x in steps(a, b, threads, **options) if isinstance(x, Plan | GatePlan))


def empty(*shape, order="C"):
    return np.empty(shape, "f4", order)


def items(plan):
    (*_, m, n), blocks = plan.problem.shape, plan.blocks
    segments = ceil_div(plan.problem.products[0].depth, plan.methods[0].segment)
    counts = ceil_div(m, blocks.rows), ceil_div(n, blocks.columns), segments**blocks.split
    return plan.problem.matrices * math.prod(counts)


@pytest.mark.usefixtures("machine")
class TestDecisions:
    def test_a_tiny_product_is_one_item_that_stages_nothing(self):
        (only,) = steps(empty(8, 8), empty(8, 8), 64)
        assert (only.threads, items(only), only.epilogue) == (1, 1, None)
        assert only.methods[0].packers == (None, None)

    def test_rhs_is_copied_only_if_many_rows_use_it(self):
        few, many = (plan(empty(m, 2000), empty(2000, 2000)).methods[0] for m in (2, 2000))
        assert few.streams
        assert few.rhs_packer is None
        assert many.rhs_packer

    def test_lanes_run_along_k_for_a_matrix_by_a_vector(self):
        (method,) = plan(empty(3000, 3000), empty(3000, 1)).methods
        assert method.inner
        assert method.packers == (None, None)

    @pytest.mark.parametrize("threads", MANY)
    def test_a_large_operand_is_staged_once_for_all_threads(self, threads):
        *_, product = every = steps(empty(2048, 2048), empty(2048, 2048), threads)
        assert items(product) >= product.threads == threads
        assert min(product.blocks[:2]) >= 16
        assert not product.methods[0].rhs_packer or product.blocks.shares[1]
        assert len(every) == 1 + sum(product.blocks.shares)

    @pytest.mark.parametrize("threads", MANY)
    def test_a_long_sum_with_a_small_result_is_split(self, threads):
        *_, segments, total = steps(empty(32, 200_000), empty(200_000, 32), threads)
        assert (segments.phase, total.phase) == ("segments", "total")
        assert items(segments) >= 0.95 * threads

    def test_two_threads_need_no_memory_for_staging(self):
        assert len(steps(empty(2048, 2048, order="F"), empty(2048, 2048), 2)) == 1

    def test_no_item_outlasts_a_signal(self):
        huge = np.broadcast_to(np.float32(1), (30_000, 30_000))
        chosen = plan(huge, huge)
        assert chosen.cycles / items(chosen) <= 1.1 * LONGEST_ITEM

    @pytest.mark.parametrize("rows", range(1020, 1030))
    def test_blocks_that_need_no_cutting_keep_their_order(self, rows):
        chosen = plan(empty(rows, 4096), empty(4096, 4096))
        cutter = Blocker(chosen.problem, chosen.methods)
        for base in cutter.for_one_thread(chosen.caches):
            assert base in cutter.thinner(base, 1)

    def test_only_what_neighbours_in_a_stack_share_stays_staged(self):
        spaced = empty(30, 60, 60, 2)[..., 0]
        chosen = plan(spaced[:, None, :6], spaced[None])
        assert chosen.problem.shape[:2] == (30, 30)
        factors = chosen.problem.products[0].factors
        for factor, holds in zip(factors, chosen.blocks.holds, strict=True):
            assert holds == (factor.view.strides[1] == 0)

    def test_threads_change_no_method(self, rng):
        for m, k, n in np.rint(4096 ** rng.random((40, 3))).astype(int).tolist():
            a, b = empty(m, k, order=rng.choice(["C", "F"])), empty(k, n)
            plans = [plan(a, b, threads) for threads in (1, 2, *MANY)]
            ways = {
                x.driver if isinstance(x, GatePlan) else (x.transposed, x.methods) for x in plans
            }
            assert len(ways) == 1


@pytest.mark.parametrize(("format", "k", "n", "cuts"), [
    ("f32", 3000, 500, (1008, 3024)),
    ("f32", 20_000, 100, (1008, 5040)),
    ("int8", 5000, 500, (2512, 5024)),
    ("q4_0", 8192, 64, (4096, 4096)),
])  # fmt: skip
def test_the_cuts_of_k_depend_on_the_packed_operand_alone(format, k, n, cuts):
    w = mm.pack(np.zeros((k, n), "f4"), format)
    if format == "int8" and plan(empty(1, k), w).methods[0].dot.lhs.size > 1:
        pytest.skip("this CPU widens bytes, and so has shorter chunks")
    for m, threads in itertools.product((1, 5, 700), (1, 64)):
        (method,) = plan(empty(m, k), w, threads).methods
        assert (method.chunk, method.segment) == cuts


@contextmanager
def planning_as(choice):
    def forget():
        cache.entries.clear()
        fused.plan_group.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(actions, "plan_product", lambda *_: choice)
        forget()
        yield
    forget()


def every_plan(a, b, **options):
    """One for each method and way of going through the blocks."""
    seen, plans = [], {}
    with pytest.MonkeyPatch.context() as patch:
        real = actions.plan_product
        patch.setattr(actions, "plan_product", lambda *given: seen.append(given) or real(*given))
        fused.plan_group.cache_clear()
        plan(a, b, **options)
    for candidate in candidates(*seen[0][:3]):
        for base, threads in itertools.product(candidate.bases(), (1, 24)):
            for blocks in candidate.blockings(base, 1e6, threads):
                each = candidate.plan(blocks, 1e6, 3)
                ways = blocks.split, blocks.shares, blocks.holds if threads == 1 else None
                plans[each.transposed, each.methods, ways] = each
    return list(plans.values())


@pytest.mark.parametrize(("dtype", "shape", "layout"), [
    ("f4", (13, 4000, 70), "C"),
    ("f2", (50, 900, 9), "F"),
    ("i1", (19, 5000, 37), "C"),
    ("i1", (70, 300, 21), "F"),
])  # fmt: skip
def test_every_candidate_is_exact(rng, dtype, shape, layout):
    m, k, n = shape
    a = laid_out(rng.integers(-9, 9, (2, m, k)).astype(dtype), layout)
    b = rng.integers(-9, 9, (2, k, n)).astype(dtype)
    expected, options = a.astype("i8") @ b, {"dtype": "i4" if dtype == "i1" else "f4"}
    plans = every_plan(a, b, **options)
    assert any(any(x.blocks.shares) for x in plans)
    assert k < 1000 or any(x.blocks.split for x in plans)
    for choice in plans:
        with planning_as(choice), mm.num_threads(3):
            np.testing.assert_array_equal(mm.matmul(a, b, **options), expected, str(choice))


@pytest.mark.usefixtures("integer_target")
@pytest.mark.parametrize("format", ["f16", "int8", "q5_1"])
def test_every_candidate_for_packed_weights_has_the_same_bits(rng, format):
    x, w = random(rng, (20, 8256), "f4"), mm.pack(random(rng, (8256, 150), "f4"), format)
    expected, plans = np.stack([row @ w for row in x]), every_plan(x, w)
    assert len(plans) > 1
    for choice in plans:
        with planning_as(choice), mm.num_threads(3):
            assert_same_bits(x @ w, expected)


@pytest.mark.parametrize("shape", [(300, 9000, 64), (500, 400, 600), (3, 3000, 2000)], ids=str)
def test_many_threads_give_the_bits_of_one(rng, shape):
    @strictly
    def layer(x, y, bias, total):
        total += x.T @ y
        return np.tanh(x.T @ (y * 2) + bias)

    m, k, n = shape
    arguments = random(rng, (k, m), "f4"), random(rng, (k, n), "f4"), random(rng, n, "f4")
    results = []
    for threads in (1, 5, 67):
        with mm.num_threads(threads):
            total = np.ones((m, n), "f4", order="F")
            results.append(np.stack([layer(*arguments, total), total]))
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_small_products_take_threads_once_their_weights_outgrow_the_caches(rng, monkeypatch):
    monkeypatch.setattr(host, "caches", host.Caches)
    weights = [mm.pack(random(rng, (256, 128), "f4")) for _ in range(12)]
    x, layers = random(rng, (1, 256), "f4"), mm.fuse(lambda x, weights: [x @ w for w in weights])

    def threads(count):
        with mm.num_threads(2):
            return {plan.threads for plan in mm.explain(layers, x, weights[:count]).steps}

    assert (threads(2), threads(12)) == ({1}, {2})
    with mm.num_threads(2):
        results = layers(x, weights)
    for result, w in zip(results, weights, strict=True):
        assert_same_bits(result, mm.matmul(x, w))


def blocks_of_layers(rng, monkeypatch, layers, rows):
    """On two threads, which must give the bits of one."""
    monkeypatch.setattr(host, "caches", lambda: host.Caches(32 << 10, 1 << 20, 32 << 20, True))
    weights = [mm.pack(random(rng, (384, 384), "f4") / 20) for _ in range(layers)]
    x, network = random(rng, (rows, 384), "f4"), strictly(lambda x, ws: reduce(np.matmul, ws, x))
    with mm.num_threads(2):
        result, plans = network(x, weights), mm.explain(network, x, weights).plans
    with mm.num_threads(1):
        assert_same_bits(result, reduce(mm.matmul, weights, x))
    return [plan.blocks for plan in plans]


def test_threads_keep_their_rows_from_layer_to_layer(rng, monkeypatch):
    assert not any(x.downwards or x.rows >= 544 for x in blocks_of_layers(rng, monkeypatch, 8, 544))


def test_with_few_rows_each_panel_of_a_layer_goes_to_one_thread(rng, monkeypatch):
    assert all(x.rows >= 64 and not x.sideways for x in blocks_of_layers(rng, monkeypatch, 40, 64))


def test_a_layer_with_fewer_panels_than_threads_is_still_cut_by_rows(machine):
    weights = [mm.pack(np.zeros((16384, 32), "f4")) for _ in range(24)]
    x, layers = np.zeros((600, 16384), "f4"), strictly(lambda x, ws: [x @ w for w in ws])
    with mm.num_threads(16):
        plans = [x for x in mm.explain(layers, x, weights).plans if isinstance(x, Plan)]
    assert all(plan.is_layer and plan.blocks.rows < 600 for plan in plans)


@pytest.mark.parametrize(("m", "k", "n"), [(1500, 2048, 512), (1024, 4096, 1024)])
def test_whole_rows_are_not_walked_across_panels_that_outgrow_l2(monkeypatch, m, k, n):
    w = mm.pack(np.zeros((k, n), "f4"))
    monkeypatch.setattr(host, "caches", lambda: host.Caches(48 << 10, 1280 << 10))
    layer = mm.fuse(lambda x, w, y: mm.layer_norm(x @ w + y))
    with mm.num_threads(1):
        (plan,) = mm.explain(layer, np.zeros((m, k), "f4"), w, np.zeros((m, n), "f4")).plans
    assert (plan.blocks.columns, plan.blocks.sideways) == (n, False)


def test_long_rows_from_memory_are_read_few_at_a_time(zen_5):
    (method,) = plan(empty(40, 30000), empty(30000, 500)).methods
    assert method.rhs_packer or method.chunk <= 32


def test_rows_that_share_a_set_are_no_more_than_its_ways(zen_5):
    crowded, spread = (plan(empty(2, 2048), empty(2048, n)).methods[0] for n in (2048, 2000))
    assert crowded.chunk <= 12 < spread.chunk


@pytest.mark.parametrize(
    ("format", "n", "is_one"), [("q8_0", 1024, True), ("f32", 1024, False), ("f32", 16384, True)]
)
def test_narrow_vectors_read_one_stream_where_they_keep_up(zen_5, format, n, is_one):
    (method,) = plan(empty(1, 1024), mm.pack(np.zeros((1024, n), "f4"), format)).methods
    assert method.is_one_stream == is_one
