"""What a program costs beyond its arithmetic: `python -m benchmarks.programs`."""

import tracemalloc
from collections.abc import Iterator

import numpy as np

import matmill as mm
from benchmarks.costs import pair
from benchmarks.floats import random
from benchmarks.tables import Row, print_figures

LAYERS, HEADS, WIDTH = 6, 12, 384


def chain(x, layers):
    for w, b in layers:
        x = np.maximum(x @ w + b, 0).reshape(2, -1, len(b)).reshape(x.shape)
    return x


def products(x, weights):
    for w in weights:
        x = x @ w
    return x


def gated(x, layers):
    for gate, up, down in layers:
        x = x + (mm.silu(x @ gate) * (x @ up)) @ down
    return x


def updates(x, w):
    y = x @ w
    for _ in range(10):
        y += (y @ w)[::-1]
    return y


def encoder(tokens, table, layers):
    """BERT's layers."""
    x = table[tokens]
    for attention, (w1, b1), (w2, b2), norms in layers:
        q, k, v = (
            (x @ w + b).reshape(*tokens.shape, HEADS, -1).swapaxes(1, 2) for w, b in attention[:3]
        )
        mixed = mm.attention(q, k, v).swapaxes(1, 2).reshape(x.shape)
        x = mm.layer_norm(mixed @ attention[3][0] + attention[3][1] + x, *norms[0])
        x = mm.layer_norm(mm.gelu(x @ w1 + b1) @ w2 + b2 + x, *norms[1])
    return x


def linear(k, n, pack=lambda w: w):
    return pack(random((k, n)) * k**-0.5), random((n,)) / 10


def encoder_weights():
    def layer():
        attention = [linear(WIDTH, WIDTH, mm.pack) for _ in range(4)]
        norms = [(random((WIDTH,)) / 10 + 1, random((WIDTH,)) / 10) for _ in range(2)]
        return (
            attention,
            linear(WIDTH, 4 * WIDTH, mm.pack),
            linear(4 * WIDTH, WIDTH, mm.pack),
            norms,
        )

    return random((1000, WIDTH)), [layer() for _ in range(LAYERS)]


def steps() -> Iterator[Row]:
    x, fused = random((1, 1)), mm.fuse(products, strict=True)
    few, many = ([np.ones((1, 1), "f4") for _ in range(count)] for count in (100, 1100))
    long, short = pair(lambda: fused(x, many), lambda: fused(x, few))
    yield "one more step, with an array of its own", f"{(long - short) * 1e3:.2f} us", "≤ 0.5 us"
    fused = mm.fuse(chain, strict=True)
    for rows, width in ((2, 8), (4, 16), (8, 32)):
        x, layers = random((rows, width)), [linear(width, width) for _ in range(100)]
        np.testing.assert_allclose(fused(x, layers), chain(x, layers), atol=1e-5)
        ours, plain = pair(lambda x=x, w=layers: fused(x, w), lambda x=x, w=layers: chain(x, w))
        yield (
            f"100 layers of ({rows}, {width}, {width}) with views, over undecorated speed",
            f"{plain / ours:.1f}",
            "≥ 4",
        )


def peak_bytes(function, *arguments) -> int:
    function(*arguments)
    tracemalloc.start()
    function(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def memory() -> Iterator[Row]:
    x, tokens = random((2048, 256)), np.zeros((8, 128), int)
    blocks = [
        [mm.pack(random(s) / 30, "q8_0") for s in ((256, 1024), (256, 1024), (1024, 256))]
    ] * 4
    for name, function, arguments in [
        ("20 layers with views", chain, (x, [linear(256, 256) for _ in range(20)])),
        ("20 bare products", products, (x, [linear(256, 256)[0]] * 20)),
        ("4 gated layers in q8_0", gated, (x, blocks)),
        ("10 updates in place", updates, (x, random((256, 256)) / 100)),
        ("the encoder", encoder, (tokens, *encoder_weights())),
    ]:
        ratio = peak_bytes(mm.fuse(function), *arguments) / peak_bytes(function, *arguments)
        yield f"peak memory of {name}, over undecorated", f"{ratio:.2f}", "≤ 1"


def new_sizes() -> Iterator[Row]:
    """Calls so short that patching a program is much of their time."""
    x = random((4096, 16))
    for name, function, arguments in [
        (
            "`(a - a.mean()) / a.std()` at lengths near 1,000",
            lambda a: (a - a.mean()) / a.std(),
            [(x.ravel()[:n],) for n in range(900, 1024)],
        ),
        (
            "`x[i : i + 64] * 2` at new `i`",
            lambda x, i: x[i : i + 64] * 2,
            [(x, i) for i in range(1, 4000, 31)],
        ),
    ]:
        ours, plain = pair(
            *(
                lambda f=f, given=arguments: [f(*each) for each in given]
                for f in (mm.fuse(function, strict=True), function)
            )
        )
        yield name, f"{ours / len(arguments) * 1e6:.1f} us", ""
        yield "the same in NumPy", f"{plain / len(arguments) * 1e6:.1f} us", ""


if __name__ == "__main__":
    print_figures("programs", steps, memory, new_sizes)
