"""Real models, and those that PyTorch's exporters write, against ONNX Runtime."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from onnx_graphs import assert_near, onnx, peer
from support import downloaded
from torch_models import SIZES, TOKENS, model_of, torch

import matmill as mm
from matmill.jit.types import bf16, f32
from matmill.targets import selection

MINILM, VOICES = "Xenova/all-MiniLM-L6-v2", "rhasspy/piper-voices"


def in_package(package, pattern):
    found = find_spec(package) or pytest.skip(f"needs {package}")
    return sorted(Path(found.origin).parent.rglob(pattern))


def tokens(count, length):
    ids = np.random.default_rng(length).integers(1, 90, (count, length))
    mask = (np.arange(length) <= np.arange(count)[:, None] + length - count).astype("i8")
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


def floats(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype("f4")


def assert_both_match(path, feeds, error=1e-4):
    """A session and a program. It gives the session."""
    ours = mm.onnx.InferenceSession(path, strict=True)
    theirs = peer(path)
    program = mm.onnx.load(path)
    for given in feeds:
        feed = {x.name: given[x.name] for x in ours.get_inputs()}
        for results in (ours.run(None, feed), program(**feed).values()):
            assert_near(results, theirs.run(None, feed), error)
    return ours


def test_minilm_has_the_steps_of_one_written_by_hand():
    session = assert_both_match(
        downloaded(MINILM, "onnx/model.onnx"), [tokens(1, 7), tokens(3, 20)]
    )
    assert len(session._chains[()].links) == 1
    sys.path.append(str(Path(__file__).parents[3] / "examples"))
    encoder, feed = __import__("embed").Encoder(), tokens(3, 20)
    (owners, places), lengths = feed["attention_mask"].nonzero(), feed["attention_mask"].sum(1)
    real = feed["input_ids"][owners, places]
    by_hand = mm.explain(encoder.encode_real, real, places, owners, lengths)
    assert len(mm.explain(session, feed).steps) <= len(by_hand.steps)


def test_quantized_minilm():
    """A sum that differs in its last bit may give another code, which later layers spread."""
    assert_both_match(
        downloaded(MINILM, "onnx/model_quantized.onnx"), [tokens(1, 7), tokens(3, 20)], 0.1
    )


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("det", [(1, 3, 64, 96), (2, 3, 160, 32)]),
        ("rec", [(2, 3, 48, 100), (1, 3, 48, 333)]),
        ("cls", [(3, 3, 48, 192)]),
    ],
)
def test_the_models_of_rapidocr(kind, shapes):
    (path,) = in_package("rapidocr", f"*_{kind}_*.onnx")
    assert_both_match(path, [{"x": floats(*shape)} for shape in shapes], 1e-3)


READING = """
import sys
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

picture = Image.new("RGB", (640, 640), "white")
font = ImageFont.load_default(48)
text = "Matrices at speed\\nInvoice 2048"
ImageDraw.Draw(picture).text((30, 30), text, "black", font, spacing=40)
reader = RapidOCR()
assert list(reader(picture).txts) == ["Matrices at speed", "Invoice 2048"]
assert len(sys.modules["matmill.frontends.onnx.session"]._sessions) == 3
"""


def test_rapidocr_reads_a_picture_unedited(tmp_path):
    in_package("rapidocr", "*.onnx")
    (script := tmp_path / "read.py").write_text(READING)
    subprocess.run([sys.executable, "-m", "matmill", "run", "--onnx", script], check=True)


def test_the_models_of_silero_vad():
    paths = in_package("silero_vad", "*.onnx")
    assert len(paths) >= 3
    for path in paths:
        states = dict.fromkeys("hc", floats(1, 1, 128))
        rates = [(16_000, 576, 1), (16_000, 576, 3), (8000, 288, 2)][
            : 2 if "16k" in path.name or "half" in path.name else 3
        ]
        feeds = [
            {
                "input": floats(n, samples),
                "state": floats(2, n, 128),
                "sr": np.array(rate),
                **states,
            }
            for rate, samples, n in rates
        ]
        assert_both_match(path, feeds)


def test_a_voice_of_piper():
    path = downloaded(VOICES, "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    quiet = {"scales": np.float32([0, 1, 0])}
    feeds = [
        {"input": tokens(1, n)["input_ids"], "input_lengths": np.array([n]), **quiet}
        for n in (12, 14)
    ]
    session = assert_both_match(path, feeds, 1e-3)
    noisy = feeds[0] | {"scales": np.float32([0.667, 1, 0])}
    first, second = (session.run(None, noisy)[0] for _ in range(2))
    assert np.abs(first - second).max() > 0.01


TINY = {
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2]},
    "vit": SIZES | {"image_size": 32, "patch_size": 8},
    "bert": SIZES | TOKENS,
}


def exported(kind, path, is_dynamo):
    pytest.importorskip("onnxscript")
    feeds = [
        tokens(n, 3 * n + 4) if kind == "bert" else {"pixel_values": floats(n, 3, 32, 32)}
        for n in (2, 1, 5)
    ]
    names, axes = list(feeds[0]), dict(enumerate(["batch", "length"][: 1 + (kind == "bert")]))

    class First(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model_of(kind, **TINY[kind])

        def forward(self, *inputs):
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    how = (
        {"dynamic_shapes": [(axes,) * len(names)]}
        if is_dynamo
        else {"dynamic_axes": dict.fromkeys(names, axes)}
    )
    example = tuple(map(torch.from_numpy, feeds[0].values()))
    torch.onnx.export(First().eval(), example, path, input_names=names, dynamo=is_dynamo, **how)
    return feeds


@pytest.mark.parametrize("is_dynamo", [False, True])
@pytest.mark.parametrize("kind", TINY)
def test_as_pytorch_exports_it(kind, is_dynamo, tmp_path):
    feeds = exported(kind, path := tmp_path / "model.onnx", is_dynamo)
    plans = mm.explain(assert_both_match(path, feeds), feeds[0]).plans
    assert sum("Attention" in type(x).__name__ for x in plans) == (
        0 if kind == "resnet" else SIZES["num_hidden_layers"]
    )


def test_as_onnx_runtime_optimizes_it(tmp_path):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    model = optimizer.optimize_model(
        downloaded(MINILM, "onnx/model.onnx"), "bert", 12, 384, opt_level=0
    )
    model.save_model_to_file(path := str(tmp_path / "model.onnx"))
    operators = {x.op_type for x in onnx.load(path).graph.node}
    assert {
        "Attention",
        "SkipLayerNormalization",
        "EmbedLayerNormalization",
        "BiasGelu",
    } <= operators
    session = mm.onnx.InferenceSession(path, strict=True)
    feed = {x.name: tokens(3, 20)[x.name].astype(x.type[7:-1]) for x in session.get_inputs()}
    assert_near(session.run(None, feed), peer(path).run(None, feed), 1e-4)


@pytest.mark.parametrize(("format", "element"), [(None, f32), ("q8_0", f32), ("int8", bf16)])
def test_attention_is_narrowed_only_beside_narrow_layers(format, element):
    session = mm.onnx.InferenceSession(downloaded(MINILM, "onnx/model.onnx"), format=format)
    plans = mm.explain(session, tokens(2, 9)).plans
    dots = {plan.score_dots[0].dot for plan in plans if hasattr(plan, "score_dots")}
    assert dots == {selection.current().dot(element, element, f32)}
