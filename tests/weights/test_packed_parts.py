"""Slices of a `Packed`, the matrices of a stack and `concatenate`, alone and under `fuse`."""

import itertools
import pickle

import numpy as np
import pytest
from memory import ggml_blocks
from support import assert_alike, assert_same_bits, random, strictly

import matmill as mm
from matmill.formats.catalog import GGML
from matmill.program import cache

KINDS = ["f4", "f8", "f2", "bfloat16", "i1", "u1", "i2", "int8", *GGML]
each_kind = pytest.mark.parametrize("kind", KINDS)
#: One of each family of layouts.
some_kinds = pytest.mark.parametrize("kind", ["f2", "u1", "int8", "q4_k"])


def maker(rng, kind, n, *batch, k=37):
    """A function that packs a part of (*batch, n) channels afresh."""
    if kind in GGML:
        data = ggml_blocks(rng, kind, 300, n * int(np.prod(batch))).reshape(*batch, n, -1)
        return lambda *index: mm.from_blocks(data[index], kind)
    format = kind if kind == "int8" else None
    values = random(rng, (*batch, n, k), "f4" if format else kind)
    return lambda *index: mm.pack(values[index].mT, format)


def multiplied(x, w):
    """With a zero point, integers need the lines' sums."""
    return mm.matmul(x, w, a_zero_point=3) if x.dtype == np.uint8 else x @ w


def rows_for(rng, w):
    return random(rng, (3, w.shape[-2]), "u1" if w.dtype.kind in "iu" else "f4")


def assert_same_operand(rng, w, fresh):
    assert repr(w) == repr(fresh)
    x = rows_for(rng, w)
    for each in (w, mm.from_buffer(w.tobytes()), pickle.loads(pickle.dumps(w))):
        assert_same_bits(each.unpack(), fresh.unpack())
        assert_alike(multiplied(x, each), multiplied(x, fresh), 1e-3)
    if w.ndim == 2 and w.shape[1]:
        assert_same_bits(w.channels([0, -1]), fresh.channels([0, -1]))
    if w._header.layout == fresh._header.layout:
        assert w.tobytes() == fresh.tobytes()


@each_kind
def test_slices_keep_the_codes(vector_target, rng, kind):
    make = maker(rng, kind, 203)
    w = make()
    for ends in [(0, 64), (64, None), (5, 7), (9, 200), (-70, -1), (128, 131), (9, 2), (None, 999)]:
        wanted = slice(*ends)
        assert_same_operand(rng, w[:, wanted], make(wanted))
        assert_same_operand(rng, w.T[wanted].T, make(wanted))
    assert_same_operand(rng, w[:, 64:][..., 64:][:, 3:], make(slice(131, None)))


@each_kind
def test_joins_are_as_if_packed_together(vector_target, rng, kind):
    make = maker(rng, kind, 203, k=67)
    for ends in [(0, 64, 128, 203), (0, 1, 2, 2, 70, 201, 203), (0, 1, 2), (0, 9)]:
        pieces = [make(slice(*pair)) for pair in itertools.pairwise(ends)]
        whole = make(slice(ends[-1])).tobytes()
        assert mm.concatenate(pieces).tobytes() == whole
        assert mm.concatenate(w.T for w in pieces).T.tobytes() == whole


@pytest.mark.parametrize(("bits", "point"), [(4, 8), (4, 3), (8, 3)])
def test_groups_are_cut_and_joined(rng, bits, point):
    codes, scales = rng.integers(0, 16, (50, 40), "u1"), rng.random((3, 40))
    w = mm.from_quantized(codes, scales, point, bits=bits, group_size=24)
    assert_same_bits(w[:, 3:37].unpack(), w.unpack()[:, 3:37])
    assert mm.concatenate([w[:, :19], w[:, 19:]]).tobytes() == w.tobytes()


@each_kind
def test_parts_of_a_stack(vector_target, rng, kind):
    make = maker(rng, kind, 21, 3, 2)
    w, some = make(), slice(2, 20)
    for index in [(1,), (-1, 1), (slice(1, 3),), (2, slice(1, None)), (slice(0),)]:
        assert_same_operand(rng, w[index], make(*index))
    assert_same_operand(rng, w[np.int8(2)][np.array(1)], make(2, 1))
    assert_same_operand(rng, w[1, ..., some], make(1, slice(None), some))
    assert_same_operand(rng, w.T[1, 1, some].T, make(1, 1, some))
    assert mm.concatenate([w[..., :5], w[..., 5:]]).tobytes() == w.tobytes()
    assert [x.tobytes() for x in w] == [make(e).tobytes() for e in range(3)]


@pytest.mark.parametrize("format", [None, "int8", "q4_0"])
def test_a_matrix_shares_the_memory_of_its_stack(rng, format, tmp_path):
    old, new = random(rng, (2, 4, 64, 128), "f4")
    buffer = bytearray(mm.packed_nbytes(old.shape, old.dtype, format))
    w = mm.pack(old, format, out=buffer)
    matrix, panels = w[2], w[3, :, 64:]
    mm.pack(new, format, out=buffer)
    mm.save(tmp_path / "w", {"matrix": matrix, "panels": panels})
    loaded = mm.load(tmp_path / "w")
    assert loaded["matrix"].tobytes() == mm.pack(new[2], format).tobytes()
    assert loaded["panels"].tobytes() == mm.pack(new[3, :, 64:], format).tobytes()


@some_kinds
@pytest.mark.parametrize("as_index", [int, np.uint8, np.array], ids=["int", "uint8", "array"])
def test_one_program_serves_every_expert(rng, kind, as_index):
    make = maker(rng, kind, 70, 5)
    w, expert = make(), strictly(lambda x, w, e: multiplied(x, w[e]))
    x = rows_for(rng, w)
    for e in (1, 2, 3):
        expert(x, w, as_index(e))
    expected, programs = multiplied(x, w), len(cache.entries)
    for e in range(5):
        assert_same_bits(expert(x, w, as_index(e)), expected[e])
    assert len(cache.entries) == programs
    with pytest.raises(IndexError, match="index 5 is out of range for a stack of 5"):
        expert(x, w, as_index(5))
    for e in (-6, 1 << 70, np.uint64(2**64 - 1), 1.0, True):
        with pytest.raises(IndexError):
            expert(x, w, e)
    assert_same_bits(expert(x, w, -2), expected[3])


@pytest.mark.parametrize("format", ["f32", "int8", "q8_0"])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_router_picks_its_experts_in_one_call(rng, format, threads):
    gate, up, down = (mm.pack(w, format) for w in random(rng, (3, 6, 256, 256), "f4") / 16)

    def mixture(x, router):
        weights, chosen = mm.topk(x[0] @ router, 2)
        outputs = [(mm.silu(x @ gate[e]) * (x @ up[e])) @ down[e] for e in chosen]
        return weights[0] * outputs[0] + weights[1] * outputs[1]

    fused, router = strictly(mixture), random(rng, (256, 6), "f4")
    with mm.num_threads(threads):
        for x in random(rng, (6, 40, 256), "f4"):
            assert_alike(fused(x, router), mixture(x, router), 1e-4)


@some_kinds
def test_every_form_is_fused(rng, kind):
    def forms(x, w, e, start):
        joined = mm.concatenate([w[e[0]], w[0, :, :, start:]])
        parts = [w[e[0], e[1]], w[e[0]][1][:, 64:], w[1, e[1], :, 3:start], joined[e[1]], *w[2]]
        products = [multiplied(x, part) for part in parts]
        return products, parts, joined, w[e[0]].T[e[1]], w[e[0], e[1]].channels(e)

    w, fused = maker(rng, kind, 90, 3, 2)(), strictly(forms)
    x = rows_for(rng, w)
    for e, start in [([0, 0], 9), ([2, 1], 9), ([-2, -1], 9), ([1, 0], 64)]:
        assert_alike(fused(x, w, np.array(e), start), forms(x, w, np.array(e), start))


def test_a_picked_matrix_reaches_a_graph_break(rng):
    w = maker(rng, "int8", 20, 4)()
    values = mm.fuse(lambda w, scores: w[scores.argmax()].unpack() * 2)
    for e, scores in enumerate(np.eye(4)):
        assert_same_bits(values(w, scores), w.unpack()[e] * 2)


MATRIX, STACK = mm.pack(np.ones((32, 8)), "q4_0"), mm.pack(np.ones((2, 2, 32, 8)), "q4_0")


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (IndexError, "cut along k", lambda w, stack: w[:16]),
        (IndexError, "cut along k", lambda w, stack: w.T[:, 3]),
        (IndexError, "call its channels", lambda w, stack: w[:, 3]),
        (IndexError, "call its channels", lambda w, stack: w[:, ::2]),
        (IndexError, "call its channels", lambda w, stack: w[:, [1, 2]]),
        (IndexError, "too many", lambda w, stack: w[:, :, :]),
        (IndexError, "no new axes", lambda w, stack: w[None]),
        (IndexError, "out of range", lambda w, stack: stack[2]),
        (IndexError, "not by list", lambda w, stack: stack[[0, 1]]),
        (IndexError, "and then one slice", lambda w, stack: stack[:, 0]),
        (IndexError, "vector", lambda w, stack: mm.pack(np.ones(3))[:]),
        (TypeError, "no stack", lambda w, stack: list(w)),
        (TypeError, "operand 1 is of type ndarray", lambda w, _: mm.concatenate([w, np.ones(1)])),
        (TypeError, "a list of them", lambda w, stack: mm.concatenate(stack)),
        (ValueError, "nothing to join", lambda w, stack: mm.concatenate([])),
        (ValueError, "side 'lhs'", lambda w, stack: mm.concatenate([w, w.T])),
        (ValueError, r"stack of shape \(2, 2\)", lambda w, stack: mm.concatenate([w, stack])),
        (ValueError, "format None", lambda w, _: mm.concatenate([w, mm.pack(np.ones((32, 8)))])),
        (ValueError, "k of 3,", lambda w, _: mm.concatenate([w, mm.pack(np.ones((3, 8)), "q4_0")])),
        (ValueError, "'exact'", lambda w, _: mm.concatenate([w, w.with_activations("exact")])),
    ],
)
def test_errors_name_their_cause(error, message, call):
    for function in (call, mm.fuse(call)):
        with pytest.raises(error, match=message):
            function(MATRIX, STACK)
