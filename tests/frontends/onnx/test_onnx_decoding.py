"""The operators of ONNX Runtime's language models, against it."""

import numpy as np
import pytest
from onnx_graphs import Writer, assert_as_peer, assert_near, one_node, peer, steps

import matmill as mm

HEADS, GROUPS = 4, 2
rng = np.random.default_rng(0)


def tables(half):
    angles = np.arange(200)[:, None] * 1e3 ** -np.linspace(0, 1, half)
    return np.cos(angles).astype("f4"), np.sin(angles).astype("f4")


def attention(depth=16, is_packed=False, turned=0, has_positions=False, sinks=None, **attributes):
    writer = Writer()
    widths = [HEADS + 2 * GROUPS] if is_packed else [HEADS, GROUPS, GROUPS]
    qkv = [writer.input(x, ["b", "t", n * depth]) for x, n in zip("qkv", widths, strict=False)]
    pasts = [writer.input(x, ["b", GROUPS, "p", depth]) for x in ("past_k", "past_v")]
    given = [*qkv, *[None] * (3 - len(qkv)), *pasts]
    given += [writer.input("lasts", ["b"], "i4"), writer.input("total", [], "i4")]
    given += tables(turned // 2) if turned else [None, None]
    given += [writer.input("positions", ["b", "t"], "i8") if has_positions else None, None, sinks]
    attributes |= {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": int(turned > 0)}
    made = writer.GroupQueryAttention(*given, outputs=3, domain="com.microsoft", **attributes)
    return writer.bytes(*made)


def feed_for(session, tokens, lengths, pasts):
    batch, inputs = len(lengths), session.get_inputs()
    feed = {
        x.name: rng.standard_normal((batch, tokens, x.shape[2]), "f4")
        for x in inputs
        if x.name in "qkv"
    }
    feed |= {"past_k": pasts[0], "past_v": pasts[1]}
    feed |= {"lasts": np.int32(lengths) - 1, "total": np.array(max(lengths), "i4")}
    if "positions" in [x.name for x in inputs]:
        feed["positions"] = rng.integers(100, size=(batch, tokens))
    return feed


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"depth": 24, "scale": 0.4},
        {"is_packed": True, "turned": 16},
        {"depth": 32, "turned": 16, "rotary_interleaved": 1},
        {"turned": 16, "has_positions": True},
        {"local_window_size": 5, "softcap": 1.5},
        {"smooth_softmax": 1},
        {"sinks": np.float32([0, 1, -2, 3])},
    ],
    ids=lambda x: "-".join(x),
)
def test_a_prompt_and_its_continuations(options):
    ours, theirs = mm.onnx.InferenceSession(model := attention(**options), strict=True), peer(model)
    pasts, length = np.zeros((2, 1, GROUPS, 0, options.get("depth", 16)), "f4"), 0
    for tokens in (62, 1, 1, 1, 7):
        feed = feed_for(theirs, tokens, [length := length + tokens], pasts)
        assert_near(ours.run(None, feed), expected := theirs.run(None, feed))
        pasts = expected[1:]


def test_sequences_of_other_lengths_in_a_buffer_with_room():
    model, pasts = attention(turned=16), rng.standard_normal((2, 3, GROUPS, 90, 16), "f4")
    pasts[:, :, :, 70:] = np.nan
    assert_as_peer(model, feed := feed_for(peer(model), 1, [70, 3, 65], pasts))
    assert "paged" in str(steps(model, feed))


def test_a_first_prompt_with_padding():
    model, pasts = attention(turned=16), np.zeros((2, 2, GROUPS, 0, 16), "f4")
    feed = feed_for(peer(model), 9, [9, 4], pasts)
    ours, theirs = (x.run(None, feed)[0] for x in (mm.onnx.InferenceSession(model), peer(model)))
    assert_near([ours[0], ours[1, :4]], [theirs[0], theirs[1, :4]])


@pytest.mark.parametrize(
    ("last", "total", "message"),
    [(-1, 5, "not positive"), (5, 5, "than the total"), (8, 9, "than its past")],
)
def test_lengths_that_cannot_be(last, total, message):
    session = mm.onnx.InferenceSession(attention())
    feed = feed_for(session, 1, [5], np.zeros((2, 1, GROUPS, 4, 16), "f4"))
    with pytest.raises(ValueError, match=message):
        session.run(None, feed | {"lasts": np.int32([last]), "total": np.array(total, "i4")})


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "positions", "half", "attributes"),
    [
        ((2, 5, 32), rng.integers(200, size=(2, 5)), 4, {}),
        ((2, 3, 5, 8), np.array([7]), 4, {}),
        ((1, 5, 32), np.array([0]), 4, {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_rotations(shape, positions, half, attributes, interleaved):
    inputs = rng.standard_normal(shape, "f4"), positions, *tables(half)
    options = {"domain": "com.microsoft", "interleaved": interleaved, **attributes}
    assert_as_peer(*one_node("RotaryEmbedding", *inputs, fed=2, **options))
