"""`save` and `load`: our own files, plain safetensors and GGUF."""

import contextlib
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from memory import ggml_blocks
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import downloaded, random

import matmill as mm
from matmill.cli.main import main
from matmill.formats.catalog import FORMATS

Type = gguf.GGMLQuantizationType
VERSION_1 = Path(__file__).parent / "data" / "version1.safetensors"


def sample_tensors():
    """What `VERSION_1` holds. It was saved on avx512-bf16, and must never be saved again."""
    values = (np.arange(64 * 19).reshape(64, 19) * 37 % 251 - 125).astype("f4")
    codes = (values % 16).astype("u1")
    blocks = (np.arange(3 * 210) * 37 % 59).astype("u1").reshape(3, 210)
    return {
        **{format: mm.pack(values, format) for format in FORMATS},
        **{
            name: mm.from_blocks(blocks[:, :size], name)
            for name, size in (("q4_k", 144), ("q5_k", 176), ("q6_k", 210))
        },
        "groups": mm.from_quantized(codes, values[:3] / 64, codes[:3], bits=4, group_size=24),
        "bytes": mm.pack(np.stack([codes, codes + 99]), side="lhs"),
        "narrow": mm.pack(values[:, :2], activations="bf16"),
        "flags": values[0] > 0,
        "scalar": np.array(2.5),
        "view": values[::-9].T.astype("bfloat16"),
        "empty": np.zeros((0, 3), "i2"),
    }


def assert_same_tensors(loaded, tensors):
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        if not isinstance(tensor, mm.Packed):
            np.testing.assert_array_equal(loaded[name], tensor, strict=True)
            continue
        assert repr(loaded[name]) == repr(tensor)
        np.testing.assert_array_equal(loaded[name].unpack(), tensor.unpack(), strict=True)
        w, fresh = (x if x.side == "rhs" else x.T for x in (loaded[name], tensor))
        x = np.arange(w.shape[-2]).astype("u1")
        np.testing.assert_array_equal(x @ w, x @ fresh)


def test_a_file_of_version_1_opens_on_every_target(target):
    assert_same_tensors(mm.load(VERSION_1), sample_tensors())


def test_saving_and_mapping(target, tmp_path):
    path, tensors = tmp_path / "w", sample_tensors() | {'ü"\n': np.ones(2, "u8")}
    mm.save(path, tensors, {"note": "ünï"})
    loaded = mm.load(path)
    assert_same_tensors(loaded, tensors)
    assert loaded.metadata == {"note": "ünï"}
    assert mm.load(path, activations="exact")["q4_0"].activations == "exact"
    with safe_open(path, "numpy") as file:
        assert file.metadata()["matmill.version"] == "1"
        assert file.get_tensor("int8").tobytes() == tensors["int8"].tobytes()

    with path.open("r+b") as file:  # What is mapped shows a change in the file.
        file.seek(path.read_bytes().index(tensors["f32"].tobytes()) + 64)
        file.write(np.float32(777).tobytes())
    assert loaded["f32"].unpack()[0, 0] == 777
    mm.save(path, {"only": loaded["f32"].T})
    assert loaded["f32"].unpack()[0, 0] == mm.load(path)["only"].unpack()[0, 0] == 777


@pytest.mark.parametrize(
    ("error", "tensors", "metadata"),
    [
        (TypeError, {"w": mm.pack(np.eye(3)), "text": np.array(["a"])}, None),
        (TypeError, {1: np.eye(3)}, None),
        (TypeError, {}, {"count": 1}),
        (ValueError, {}, {"matmill.version": "0"}),
        (ValueError, {"\ud800": np.eye(3)}, None),
    ],
)
def test_a_failed_save_leaves_the_old_file(tmp_path, error, tensors, metadata):
    (tmp_path / "w").write_text("old")
    with pytest.raises(error):
        mm.save(tmp_path / "w", tensors, metadata)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("message", "damage"),
    [
        ("not a whole", lambda content: content[:-1]),
        ("not a whole", lambda content: content[:100]),
        ("not a whole", lambda content: b""),
        ("not a whole", lambda content: b"PK\3\4" + content[4:]),
        ("format version '2'", lambda content: content.replace(b'version": "1"', b'version": "2"')),
        (
            "'f32' is damaged.*disagrees",
            lambda content: content.replace(b"[64, 19]", b"[64, 99]", 1),
        ),
        ("'f32' is damaged", lambda content: content.replace(b"matmill\0", b"matmull\0", 1)),
        ("missing", lambda content: content.replace(b'\\"q4_k\\": {', b'\\"q4_z\\": {')),
        ("cannot be read", lambda content: content.replace(b'packed": "{', b'packed": "[')),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, message, damage):
    (tmp_path / "w").write_bytes(damage(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=message):
        mm.load(tmp_path / "w")


def test_plain_safetensors(tmp_path, rng):
    tensors = {dtype: random(rng, (3, 5), dtype) for dtype in ("bfloat16", "f2", "f8", "i1")}
    save_file(tensors, tmp_path / "w", {"format": "pt"})
    assert_same_tensors(mm.load(tmp_path / "w"), tensors)
    assert mm.load(tmp_path / "w").metadata == {"format": "pt"}

    header = json.dumps({"w": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "odd").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(ValueError, match="'w' has type F4"):
        mm.load(tmp_path / "odd")["w"]


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("sizes", [1, 2, 3])
    for name, (data, type) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_gguf(tmp_path, rng):
    values = random(rng, (5, 256), "f4")
    tensors = {t.name: (gguf.quantize(values, t), t) for t in (Type.F32, Type.F16, Type.BF16)}
    tensors |= {
        t.name: (ggml_blocks(rng, t.name.lower(), 256, 5), t) for t in (Type.Q4_K, Type.Q6_K)
    }
    others = {"norm": (values[0], None), "odd": (np.zeros((5, 84), "u1"), Type.Q2_K)}
    write_gguf(tmp_path / "w", tensors | others)
    loaded = mm.load(tmp_path / "w")
    for name, (data, type) in tensors.items():
        np.testing.assert_array_equal(loaded[name].unpack("f4"), gguf.dequantize(data, type).T)
    np.testing.assert_array_equal(loaded["norm"], values[0])
    assert loaded.metadata == {"general.architecture": "llama", "sizes": [1, 2, 3]}
    assert "odd" in loaded
    with pytest.raises(ValueError, match="'odd' has type Q2_K"):
        loaded["odd"]


def test_a_damaged_gguf_file_is_refused_or_harmless(tmp_path, rng):
    write_gguf(tmp_path / "w", {"w": (ggml_blocks(rng, "q8_0", 32, 16), Type.Q8_0)})
    content = (tmp_path / "w").read_bytes()
    for length in range(4, len(content), 13):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(ValueError, match="not a whole"):
            mm.load(tmp_path / "cut")
    for place in range(4, 160):
        (tmp_path / str(place)).write_bytes(content[:place] + b"\x7f" + content[place + 1 :])
        with contextlib.suppress(ValueError):
            for w in mm.load(tmp_path / str(place)).values():
                assert w.unpack().shape == w.shape


def test_real_weights_through_gguf_and_the_command(tmp_path, rng):
    model = load_file(downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    layer = {
        name: w.astype("f4") for name, w in model.items() if ".layers.3." in name and w.ndim == 2
    }
    types = dict(
        zip(layer, [Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, *[Type.Q8_0] * 3], strict=True)
    )
    tensors = {name: (gguf.quantize(layer[name], type), type) for name, type in types.items()}
    write_gguf(tmp_path / "model.gguf", tensors)
    main(["pack", str(tmp_path / "model.gguf"), str(tmp_path / "packed"), "--format", "q8_0"])
    imported, converted = mm.load(tmp_path / "model.gguf"), mm.load(tmp_path / "packed")
    for name, (data, type) in tensors.items():
        values = gguf.dequantize(data, type).T
        np.testing.assert_array_equal(imported[name].unpack(), values)
        x = random(rng, (9, len(values)), "f4")
        for w in (imported[name], converted[name]):
            assert np.linalg.norm(x @ w - x @ values) < 0.015 * np.linalg.norm(x @ values)
