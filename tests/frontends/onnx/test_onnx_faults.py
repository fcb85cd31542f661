"""Small cases that other runtimes get wrong, with the right values."""

import numpy as np
import pytest
from onnx_graphs import LAST, Writer, one_node, run

import matmill as mm

FOUR, NINES = np.float32([1, 2, 3, 4]), np.int64([-9, 9])
RAMP, SIGNAL = np.arange(10, dtype="f4"), np.float32([[[1, 2, 3]]])
STRIDED = {"strides": [2], "ceil_mode": 1}
N_BITS = {"domain": "com.microsoft", "K": 40, "N": 2, "bits": 4, "block_size": 16}
CODES, POINTS = np.full((2, 3, 8), 0xAA, "u1"), np.uint8([0x21, 0x03, 0x54, 0x06])


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "expected"),
    [
        ("Resize", (RAMP, None, None, [3]), {"nearest_mode": "round_prefer_ceil"}, [1, 5, 8]),
        ("Resize", (RAMP, None, None, [3]), {"nearest_mode": "round_prefer_floor"}, [1, 4, 8]),
        ("Pad", (FOUR, [-1, 2]), {}, [2, 3, 4, 0, 0]),
        ("Pad", (FOUR, [-1, 2]), {"mode": "reflect"}, [2, 3, 4, 3, 2]),
        ("Pad", (FOUR[:3], [4, 5]), {"mode": "wrap"}, [3, 1, 2] * 4),
        ("Slice", (FOUR, [-1], [-LAST - 1], [0], [-1]), {}, [4, 3, 2, 1]),
        ("Slice", (FOUR, [-9], [-LAST - 1], [0], [-1]), {}, [1]),
        ("Softmax", (np.zeros((1, 2, 4), "f4"),), {"opset": 11}, [0.125] * 8),
        ("Softmax", (np.zeros((1, 2, 4), "f4"),), {"opset": 13}, [0.25] * 8),
        ("MaxPool", (FOUR[None, None],), {"kernel_shape": [1], **STRIDED}, [1, 3]),
        (
            "AveragePool",
            (FOUR[None, None],),
            {"kernel_shape": [3], "count_include_pad": 1, **STRIDED},
            [2, 3.5],
        ),
        ("Conv", (SIGNAL, [[[1.0, 10.0]]]), {"auto_pad": "SAME_UPPER"}, [21, 32, 3]),
        ("Conv", (SIGNAL, [[[1.0, 10.0]]]), {"auto_pad": "SAME_LOWER"}, [10, 21, 32]),
        ("Div", (NINES, [4, -4]), {}, [-2, -2]),
        ("Mod", (NINES, [4, -4]), {}, [3, -3]),
        ("Mod", (NINES, [4, -4]), {"fmod": 1}, [-1, 1]),
        ("MatMulNBits", (np.ones((1, 40), "f4"), CODES, [1.0] * 6, POINTS), N_BITS, [328, 208]),
    ],
)
@pytest.mark.parametrize("fed", [0, 1], ids=["constant", "fed"])
def test_one_operator(operator, inputs, attributes, expected, fed):
    (result,) = run(*one_node(operator, *inputs, fed=fed, **attributes))
    assert result.ravel().tolist() == expected


def test_a_branch_in_a_loop_sees_the_outer_names():
    outer, body, then, otherwise = (Writer() for _ in range(4))
    two = outer.Identity(outer.input("two", []))
    body.input("turn", [], "i8"), body.input("goes_on", [], "?")
    total = body.input("total", [])
    branches = {"then_branch": then.graph(then.Add(total, two))}
    branches["else_branch"] = otherwise.graph(otherwise.Identity(total))
    new = body.If(body.Greater(total, 0.0), **branches)
    step = body.graph("goes_on", new, (body.Identity(new), "f4", []))
    model = outer.bytes(
        *outer.Loop(outer.input("turns", [], "i8"), True, 1.0, body=step, outputs=2)
    )
    session, program = mm.onnx.InferenceSession(model, strict=True), mm.onnx.load(model)
    for turns, expected in ((3, [7, [3, 5, 7]]), (0, [1, []]), (1, [3, [3]])):
        feed = {"two": np.array(2, "f4"), "turns": np.array(turns)}
        for last, each in (session.run(None, feed), program(**feed).values()):
            assert [last.tolist(), each.tolist()] == expected
            assert each.shape == (turns,)
