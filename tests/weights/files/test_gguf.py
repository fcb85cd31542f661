"""GGUF files, with the `gguf` package as the oracle."""

import struct
import sys
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from memory import ggml_blocks, ggml_values, write_gguf
from safetensors.numpy import load_file
from support import downloaded, random, run_python

import matmill as mm
from matmill.cli.main import main
from matmill.formats.catalog import GGML

Type = gguf.GGMLQuantizationType
FLOATS = [Type.F32, Type.F16, Type.BF16]
DECODED = "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s tq1_0 nvfp4".split()


def stored_as(rng, type, shape):
    """A tensor for `write_gguf`, and its values."""
    if type in FLOATS:
        data = gguf.quantize(random(rng, shape, "f4"), type)
    else:
        data = ggml_blocks(rng, type.name, shape[-1], int(np.prod(shape[:-1])))
    data = data.reshape(*shape[:-1], -1)
    return (data, type), ggml_values(data, type.name)


@pytest.mark.parametrize("name", [*(x.name for x in FLOATS), *GGML, *DECODED])
def test_values_and_orientation_do_not_depend_on_the_type(tmp_path, rng, name):
    if name.upper() not in Type.__members__:
        pytest.skip(f"this release of gguf has no {name}")
    shapes = {"matrix": (5, 256), "stack": (2, 3, 256), "norm": (256,), "conv": (2, 3, 256)}
    made = {key: stored_as(rng, Type[name.upper()], shape) for key, shape in shapes.items()}
    write_gguf(tmp_path / "w", {key: tensor for key, (tensor, _) in made.items()})
    loaded = mm.load(tmp_path / "w")
    for key in ("matrix", "stack"):
        expected = made[key][1].mT.astype("f2" if name in DECODED else "f4")
        np.testing.assert_array_equal(loaded[key].unpack("f4"), expected)
        assert loaded[key].format == ("f16" if name in DECODED else name if name in GGML else None)
    for key in ("norm", "conv"):
        np.testing.assert_array_equal(loaded[key].astype("f4"), made[key][1], strict=True)


@pytest.mark.parametrize(
    ("name", "shape", "is_stack"),
    [
        ("blk.0.ffn_up_exps.weight", (1, 3, 5), True),
        ("blk.0.attn_k_b.weight", (2, 3, 32), True),
        ("kernel", (8, 4, 3), False),
        ("kernel", (8, 3, 32, 32), False),
        ("v.patch_embd.weight", (8, 3, 16, 32), False),
        ("positions", (1, 7, 64), False),
    ],
)
def test_stacks_are_told_from_kernels(tmp_path, name, shape, is_stack):
    write_gguf(tmp_path / "w", {name: (np.ones(shape, "f2"), None)})
    assert isinstance(mm.load(tmp_path / "w")[name], mm.Packed) == is_stack


def test_an_unknown_type_spoils_only_its_tensor(tmp_path):
    tensors = {"odd": (np.ones(4, "i2"), None), "q": (np.ones((1, 292), "u1"), Type.Q8_K)}
    write_gguf(tmp_path / "w", tensors | {"fine": (np.arange(3, dtype="i4"), None)})
    entry = b"odd" + struct.pack("<IQ", 1, 4)
    content = (tmp_path / "w").read_bytes().replace(entry + bytes([Type.I16]), entry + bytes([42]))
    (tmp_path / "odd").write_bytes(content)
    loaded = mm.load(tmp_path / "odd")
    assert list(loaded) == ["odd", "q", "fine"]
    assert loaded["fine"].tolist() == [0, 1, 2]
    for name, type in (("odd", 42), ("q", "Q8_K")):
        with pytest.raises(ValueError, match=f"'{name}' has type {type},"):
            loaded[name]


def test_values_beyond_float16_are_refused(tmp_path):
    block = np.full((1, 66), 0x7B, "u1")
    assert ggml_values(block, "iq2_xxs").max() > 1e5
    write_gguf(tmp_path / "w", {"w": (block, Type.IQ2_XXS)})
    with pytest.raises(ValueError, match="'w' is too large for float16"):
        mm.load(tmp_path / "w")["w"]


def test_metadata_is_the_packages(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "w", "llama")
    writer.add_custom_alignment(256)
    for type in gguf.GGUFValueType:
        if type != gguf.GGUFValueType.ARRAY:
            value = "ünï" if type == gguf.GGUFValueType.STRING else 1
            writer.add_key_value(type.name, value, type)
            writer.add_key_value(f"{type.name}s", [value] * 3, gguf.GGUFValueType.ARRAY, type)
    writer.add_tensor("x", np.arange(3, dtype="f8"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    fields, loaded = gguf.GGUFReader(tmp_path / "w").fields, mm.load(tmp_path / "w")
    expected = {key: x.contents() for key, x in fields.items() if not key.startswith("GGUF.")}
    assert repr(loaded.metadata) == repr(expected)
    assert loaded["x"].tolist() == [0, 1, 2]


def test_opening_decodes_no_vocabulary(tmp_path):
    metadata = {"tokens": [f"token{i}" for i in range(150_000)], "nested": [["a"], ["b", "c"]]}
    write_gguf(tmp_path / "w", {"x": (np.ones(4, "f4"), None)}, metadata)
    tracemalloc.start()
    loaded = mm.load(tmp_path / "w")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert loaded.metadata == {"general.architecture": "llama", **metadata}
    code = f"import sys; mm.load({str(tmp_path / 'w')!r})['x']; print('gguf' in sys.modules)"
    assert run_python(code) == "False"


@pytest.mark.parametrize("items", [["a", "b", "c"], [1, 2, 3]])
def test_any_bit_set_in_a_count_is_refused(tmp_path, items):
    write_gguf(tmp_path / "w", {"zeros": (np.zeros(1 << 18, "f4"), None)}, {"items": items})
    content = (tmp_path / "w").read_bytes()
    place = content.index(b"items") + len(b"items") + 8
    for bit in range(2, 64):
        count = (3 | 1 << bit).to_bytes(8, "little")
        (tmp_path / str(bit)).write_bytes(content[:place] + count + content[place + 8 :])
        with pytest.raises(ValueError, match="not a whole GGUF file"):
            mm.load(tmp_path / str(bit))


def test_a_cut_or_foreign_file_is_refused(tmp_path, rng):
    tensors = {"w": (ggml_blocks(rng, "q8_0", 32, 16), Type.Q8_0)}
    write_gguf(tmp_path / "w", tensors)
    content = (tmp_path / "w").read_bytes()
    for length in range(4, len(content), 13):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(ValueError, match="not a whole"):
            mm.load(tmp_path / "cut")
    write_gguf(tmp_path / "big", tensors, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="other byte order"):
        mm.load(tmp_path / "big")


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of the pages")
def test_the_pages_of_repacked_tensors_leave_memory(tmp_path, rng):
    blocks = ggml_blocks(rng, "q4_k", 2048, 4096), gguf.GGMLQuantizationType.Q4_K
    write_gguf(tmp_path / "big.gguf", {f"w{number}": blocks for number in range(8)})
    weights = dict(file := mm.load(tmp_path / "big.gguf"))
    about = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "big.gguf"))[2]
    assert int(about.partition("Rss:")[2].split()[0]) << 10 < weights["w0"].nbytes
    assert mm.load(file.path)["w7"].tobytes() == weights["w0"].tobytes()
