import copy
import pickle

import numpy as np
import pytest
from support import (
    LAYOUTS,
    assert_product,
    assert_same_bits,
    each_float,
    laid_out,
    random,
    run_python,
)

import matmill as mm
from matmill.targets import selection

FORMATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
SHAPES = [(37, 71), (600, 300), (101, 2), (2, 3, 5, 70), (9,), (0, 4), (4, 0)]


@each_float
@pytest.mark.parametrize("side", ["lhs", "rhs"])
def test_a_view_packs_to_the_same_bytes_as_its_copy(float_target, rng, dtype, side):
    for shape in SHAPES:
        b = random(rng, shape, dtype)
        w = mm.pack(b, side=side)
        assert (w.shape, w.dtype, w.side, w.format) == (shape, dtype, side, None)
        assert_same_bits(w.unpack(), b)
        for layout in LAYOUTS:
            dirty = bytearray(b"\xff" * mm.packed_nbytes(shape, dtype, side=side))
            mm.pack(laid_out(b, layout), side=side, out=dirty)
            assert dirty == w.tobytes()


@each_float
@pytest.mark.parametrize("format", FORMATS)
def test_a_named_format_rounds_the_weights_only(float_target, rng, format, dtype):
    b = random(rng, (75, 90), "f4")
    w = mm.pack(b, format)
    assert_same_bits(w.unpack(), b.astype(FORMATS[format]))
    for rows in (1, 50):
        x = random(rng, (rows, 75), dtype)
        assert (x @ w).dtype == dtype
        assert_product(x @ w, x, w.unpack("f8"))


def test_integers_with_a_named_format_give_float32(rng):
    x, w = random(rng, (3, 8), "i2"), mm.pack(random(rng, (8, 20), "i1"), "f16")
    assert (x @ w).dtype == "f4"
    assert_product(x @ w, x, w.unpack())


def test_activations_may_be_narrowed_on_request(float_target, rng):
    x, exact = random(rng, (9, 64), "f4"), mm.pack(random(rng, (64, 70), "f4"), "bf16")
    loose = exact.with_activations("bf16")
    assert (exact.activations, loose.activations) == ("exact", "bf16")
    assert_product(
        x @ loose, x.astype("bfloat16") if "bf16" in float_target.name else x, exact.unpack()
    )


@each_float
@pytest.mark.parametrize("n", [2, 64, 71])
def test_channels_look_up_columns(float_target, rng, dtype, n):
    b = random(rng, (33, n), dtype)
    indices = rng.integers(-n, n, (4, 5))
    assert_same_bits(mm.pack(b).channels(indices), b.T[indices])
    assert_same_bits(mm.pack(b).T.channels(1, "f8"), b[:, 1].astype("f8"))
    assert mm.pack(b).channels([]).shape == (0, 33)


def test_operators(rng):
    x, b = random(rng, (5, 8), "f4"), random(rng, (8, 8), "f4")
    w, expected = mm.pack(b), mm.matmul(x, mm.pack(b))
    assert_same_bits(x @ w, expected)
    assert_same_bits(np.matmul(x, w, out=np.empty_like(x)), expected)
    assert_same_bits(w.T @ x.T, expected.T)
    assert_product(x.tolist() @ w, x, b)
    x @= w
    assert_same_bits(x, expected)


def test_buffers_are_shared_not_copied(rng):
    b = random(rng, (40, 50), "f4")
    buffer = np.zeros(mm.packed_nbytes(b.shape, b.dtype) + 7, np.uint8)
    w = mm.pack(b, out=buffer)
    views = [mm.from_buffer(buffer), w.T.T, w.with_activations("bf16")]
    mm.pack(-b, out=buffer)
    for view in views:
        assert_same_bits(view.unpack(), -b)


def test_packing_over_the_source(rng):
    buffer = np.zeros(mm.packed_nbytes((90, 90), "f4"), np.uint8)
    b = buffer[: 90 * 90 * 4].view("f4").reshape(90, 90)
    b[...] = values = random(rng, (90, 90), "f4")
    assert_same_bits(mm.pack(b, out=buffer).unpack(), values)


def test_another_process_maps_the_bytes(tmp_path):
    (tmp_path / "w").write_bytes(mm.pack(np.full((30, 70), 2, "f4"), "f16").tobytes())
    mapped = f"np.memmap({str(tmp_path / 'w')!r}, mode='r')"
    code = f"print((np.ones(30) @ mm.from_buffer({mapped})).mean())"
    assert run_python(code) == "60.0"


@each_float
@pytest.mark.parametrize("origin", selection.runnable(), ids=str)
def test_what_one_target_packed_another_reads(float_target, switch_target, rng, origin, dtype):
    x, b = random(rng, (7, 45), dtype), random(rng, (45, 83), dtype)
    switch_target(origin.name)
    content, pickled = mm.pack(b).tobytes(), pickle.dumps(mm.pack(b).T)
    switch_target(float_target.name)
    assert_product(x @ mm.from_buffer(content), x, b)
    assert pickle.loads(pickled).tobytes() == mm.pack(b.T, side="lhs").tobytes()


def test_copies_keep_their_options():
    w = copy.deepcopy(mm.pack(np.ones((3, 4)), "bf16").with_activations("bf16").T)
    assert (w.shape, w.format, w.side, w.activations) == ((4, 3), "bf16", "lhs", "bf16")


@each_float
@pytest.mark.parametrize(
    "shape", [(1000, 1003), (100_000, 1), (100_000, 17), (3, 100_000)], ids=str
)
def test_size_is_close_to_the_data(float_target, shape, dtype):
    assert mm.packed_nbytes(shape, dtype) <= 1.02 * np.prod(shape) * dtype.itemsize


def test_a_damaged_header_is_refused_or_harmless():
    content = mm.pack(np.ones((40, 50), "f4")).tobytes()
    refused = 0
    for position in range(64):
        for value in (0, 1, 0x80, 0xFF):
            damaged = bytearray(content)
            damaged[position] = value
            try:
                w = mm.from_buffer(damaged)
            except ValueError:
                refused += 1
            else:
                assert w.unpack().nbytes <= len(content)
    assert refused > 150


W = mm.pack(np.ones((3, 4)))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (
            ValueError,
            "format is 'f8', but must be one of None, 'f32'",
            lambda: mm.pack([1.0], "f8"),
        ),
        (ValueError, "side is 'left'", lambda: mm.pack([1.0], side="left")),
        (ValueError, "activations is 'fp8'", lambda: mm.pack([1.0], activations="fp8")),
        (ValueError, "shape is", lambda: mm.pack(1.0)),
        (TypeError, "complex", lambda: mm.pack([1j], "f32")),
        (ValueError, "out has 8 bytes", lambda: mm.pack([1.0], out=bytearray(8))),
        (ValueError, "read-only", lambda: mm.pack([1.0], out=bytes(999))),
        (ValueError, "contiguous", lambda: mm.pack([1.0], out=np.zeros(999)[::2])),
        (ValueError, "does not hold a packed operand", lambda: mm.from_buffer(bytes(999))),
        (ValueError, "header describes", lambda: mm.from_buffer(W.tobytes()[:-1])),
        (ValueError, "side='rhs'", lambda: W @ np.ones((4, 2))),
        (IndexError, "index 4 is out of range", lambda: W.channels([0, 4])),
        (TypeError, "integers", lambda: W.channels([0.5])),
        (TypeError, "unpack", lambda: np.asarray(W)),
        (TypeError, "add", lambda: np.ones(4) + W),
        (AttributeError, "shape", lambda: setattr(W, "shape", (4, 3))),
    ],
)
def test_errors_name_their_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "i1"])
def test_few_rows_by_very_many_columns_have_the_bits_of_many_rows(target, rng, dtype):
    a, b = random(rng, (9, 70), dtype), random(rng, (70, 4096 + 200), dtype)
    w, wide = mm.pack(b), "i4" if dtype == "i1" else "f8"
    whole = mm.matmul(a, w, dtype=wide)
    np.testing.assert_allclose(whole, a.astype(wide) @ b.astype(wide), atol=1e-3)
    for rows in (1, 2, 3, 4):
        assert_same_bits(mm.matmul(a[:rows], w, dtype=wide), whole[:rows])


@pytest.mark.parametrize(
    ("value", "format"),
    [
        (1e5, "f16"),
        (np.float32(-65520), "f16"),
        (np.int32(70_000), "f16"),
        (np.float32(3.4e38), "bf16"),
        (1e39, "bf16"),
        (-1e39, "f32"),
    ],
)
def test_a_weight_that_overflows_its_format_is_refused(value, format):
    w = np.ones((32, 32), np.asarray(value).dtype)
    w[17, 5] = value
    for pack in (mm.pack, lambda w, format: mm.pack_conv(w[..., None], format)):
        with pytest.raises(ValueError, match=f"too large for '{format}'"):
            pack(w, format)


def test_the_largest_values_and_infinities_are_packed():
    w = np.float32([[65519, -np.inf, np.nan]])
    np.testing.assert_array_equal(mm.pack(w, "f16").unpack(), [[65504, -np.inf, np.nan]])
