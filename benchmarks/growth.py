"""Whether time and memory follow the work at ten times the usual sizes."""

import tracemalloc
import uuid
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

import matmill as mm
from benchmarks.floats import random
from benchmarks.harness import Contestant, sample
from benchmarks.jobs import minilm_file
from benchmarks.tables import head, line, print_title
from examples.write_gguf import MODEL

FACTOR = 10


def product(m: int, k: int, n: int, dtype: str = "float32") -> Contestant:
    return partial(mm.matmul, random((m, k), dtype), random((k, n), dtype))


def search(count: int) -> Contestant:
    nearest = mm.fuse(lambda queries, vectors: mm.topk(queries @ vectors, 10))
    return partial(nearest, random((100, 128)), mm.pack(random((128, count))))


def attention(queries: int, keys: int) -> Contestant:
    return partial(mm.attention, random((8, queries, 64)), *random((2, 8, keys, 64)))


def convolution(height: int) -> Contestant:
    weight = mm.pack_conv(random((64, 64, 3, 3)))
    return partial(mm.conv, random((1, 64, height, 224)), weight, padding=1)


def first_call(steps: int, at_once: bool) -> Contestant:
    """Tracing and planning. The products are added as they come, or are all alive `at_once`."""
    x, w = random((2, 8, 8))

    def body(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        products = (np.sin(x + number) @ w for number in range(steps))
        for y in [*products][::-1] if at_once else products:
            x = x @ w + y[::-1]
        return x

    return lambda: mm.fuse(lambda x, w: body(x, w), strict=True)(x, w)


def loop(turns: int) -> Contestant:
    w = random((64, 64)) / 8
    scan = mm.fuse(lambda xs: mm.scan(lambda h, x: (y := np.tanh(h @ w + x), y), xs[0], xs)[1])
    return partial(scan, random((turns, 8, 64)))


def first_run(layers: int) -> Contestant:
    """Reading an ONNX model, translating it and planning it. Each is new to the cache."""
    make, value = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    nodes = []
    for n in range(layers):
        nodes += make("MatMul", [f"x{n}", "w"], [f"y{n}"]), make("Tanh", [f"y{n}"], [f"x{n + 1}"])
    ports = ([value(f"x{n}", onnx.TensorProto.FLOAT, ["rows", 32])] for n in (0, layers))
    graph = onnx.helper.make_graph(nodes, "layers", *ports)
    graph.initializer.append(onnx.numpy_helper.from_array(random((32, 32)), "w"))

    def run() -> None:
        graph.input[0].type.tensor_type.shape.dim[0].dim_param = uuid.uuid4().hex
        model = onnx.helper.make_model(graph).SerializeToString()
        mm.onnx.InferenceSession(model).run(None, {"x0": random((4, 32))})

    return run


def sentences(count: int) -> Contestant:
    session, ids = mm.onnx.InferenceSession(minilm_file()), np.ones((count, 64), np.int64)
    return partial(session.run, None, {x.name: ids for x in session.get_inputs()})


def generating(prompts: int, length: int, new: int) -> Contestant:
    model, rng = mm.llm.load(MODEL, "q8_0", context=8192), np.random.default_rng(0)
    return lambda: model.generate(rng.integers(20000, size=(prompts, length)), new, ignore_eos=True)


#: With the usual size, in which the work is linear.
CASES: dict[str, tuple[int, Callable[[int], Contestant]]] = {
    "`matmul`: m": (2048, lambda m: product(m, 2048, 2048)),
    "`matmul`: k": (2048, lambda k: product(2048, k, 2048)),
    "`matmul`: n": (2048, lambda n: product(2048, 2048, n)),
    "`matmul` in complex128: k": (1024, lambda k: product(512, k, 512, "complex128")),
    "`pack` into q4_0: n": (4096, lambda n: partial(mm.pack, random((4096, n)), "q4_0")),
    "`permute`: rows": (4096, lambda rows: partial(mm.permute, random((rows, 4096)))),
    "`softmax`: a row's length": (100_000, lambda n: partial(mm.softmax, random((64, n)))),
    "a search: vectors": (100_000, search),
    "`attention`: keys": (4096, lambda keys: attention(512, keys)),
    "`attention`: queries": (1024, lambda queries: attention(queries, 1024)),
    "`conv`: height": (224, convolution),
    "a first fused call: layers": (100, lambda steps: first_call(steps, at_once=False)),
    "the same, with all alive at once": (100, lambda steps: first_call(steps, at_once=True)),
    "`scan`: turns": (10_000, loop),
    "an ONNX model's first run: layers": (300, first_run),
    "MiniLM: sentences": (32, sentences),
    "`generate`: prompts": (32, lambda count: generating(count, 16, 8)),
    "`generate`: a prompt's tokens, with attention's square": (800, lambda n: generating(1, n, 1)),
}


def cost(make: Callable[[int], Contestant], size: int) -> tuple[float, int]:
    """The seconds of a call, and the most bytes that it holds."""
    run = make(size)
    seconds = min(sample(run) for _ in range(3))
    run = make(size)  # A model keeps the memory of its last call, which would not be counted.
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main() -> None:
    print_title("growth")
    print(head("what grows", "from:", "time grows by:", "memory grows by:"))
    for name, (size, make) in CASES.items():
        usual, large = cost(make, size), cost(make, FACTOR * size)
        growths = [f"{after / before:.1f}" for before, after in zip(usual, large, strict=True)]
        print(line(name, f"{size:,}", *growths), flush=True)


if __name__ == "__main__":
    main()
