"""`save` and `load`: our own files and plain safetensors."""

import json
import os
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from support import assert_same_bits, needs_posix, random, run_python

import matmill as mm
from matmill.formats.catalog import FORMATS, GGML
from matmill.weights.files import container
from matmill.weights.files.atomic import replacing

VERSION_1 = Path(__file__).parents[2] / "data" / "version1.safetensors"
LATER_FORMATS = VERSION_1.with_name("version1-later-formats.safetensors")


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


def later_formats():
    """What `LATER_FORMATS` holds. It must never be saved again either."""
    blocks = (np.arange(3 * 136) * 37 % 59).astype("u1").reshape(3, 136)
    blocks[:, 0] = 120, 127, 130  # The exponents of mxfp4.
    names = "q2_k q3_k iq4_nl iq4_xs mxfp4 tq2_0".split()
    return {name: mm.from_blocks(blocks[:, : GGML[name].block_bytes], name) for name in names}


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
    assert_same_tensors(mm.load(LATER_FORMATS), later_formats())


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

    assert np.shares_memory(loaded["f32"]._bytes, loaded._file.array())
    if os.name == "nt":
        with pytest.raises(PermissionError, match="Windows keeps a loaded file"):
            mm.save(path, {"only": loaded["f32"].T})
        assert [*tmp_path.iterdir()] == [path]
        path = tmp_path / "another"
    mm.save(path, {"only": loaded["f32"].T})
    assert loaded["f32"].unpack()[0, 0] == mm.load(path)["only"].unpack()[0, 0] != 0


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


@pytest.mark.parametrize("dtype", [x for x in container.TYPES.values() if "float8" in x])
def test_float8_is_saved_and_loaded(tmp_path, dtype):
    values = np.arange(256, dtype="u1").view(dtype).reshape(16, 16)
    mm.save(tmp_path / "w", {"w": values.T})
    assert_same_bits(mm.load(tmp_path / "w")["w"], values.T)


def test_a_file_of_very_many_tensors_opens_here_and_elsewhere(tmp_path):
    tensors = dict.fromkeys(map("layers.{:040}".format, range(165_000)), np.ones(1, "u1"))
    mm.save(tmp_path / "w", tensors)
    assert list(mm.load(tmp_path / "w")) == list(tensors)
    with safe_open(tmp_path / "w", "numpy") as file:
        assert len(file.keys()) == len(tensors)


def test_a_header_that_others_would_refuse_is_read_but_not_written(tmp_path):
    """Version 1 wrote such headers for very many tensors."""
    header = json.dumps({"w": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}}).encode()
    size = 100_000_056
    (tmp_path / "w").write_bytes(size.to_bytes(8, "little") + header.ljust(size) + b"\7")
    with pytest.raises(ValueError, match="the header has room for"):
        mm.save(tmp_path / "w", {}, {"note": "x" * size})
    with pytest.raises(ValueError, match="up to 500000 tensors"):
        mm.save(tmp_path / "w", dict.fromkeys(map(str, range(500_001))))
    assert mm.load(tmp_path / "w")["w"] == 7


@pytest.mark.parametrize(
    ("message", "header"),
    [
        ("no JSON object", []),
        ("not all strings", {"__metadata__": {"count": 1}}),
        ("entry of tensor 'w'", {"w": {"dtype": "U8", "shape": [-4], "data_offsets": [0, 4]}}),
        ("entry of tensor 'w'", {"w": {"dtype": "U8", "shape": [4]}}),
        ("does not fit its bytes", {"w": {"dtype": "F16", "shape": [4], "data_offsets": [0, 4]}}),
        ("ends before tensor 'w'", {"w": {"dtype": "U8", "shape": [5], "data_offsets": [0, 5]}}),
        ("leave gaps", {"w": {"dtype": "U8", "shape": [3], "data_offsets": [1, 4]}}),
        ("overlap", {x: {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} for x in "ab"}),
    ],
)
def test_a_damaged_header_names_its_fault(tmp_path, message, header):
    text = json.dumps(header).encode()
    (tmp_path / "w").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with pytest.raises(ValueError, match=message):
        mm.load(tmp_path / "w")


@needs_posix
@pytest.mark.parametrize("size", [64, 2], ids=["as long", "shorter"])
def test_a_file_that_is_overwritten_in_place_is_not_read(tmp_path, size):
    path, x = tmp_path / "w", np.ones(64, "f4")
    mm.save(tmp_path / "other", {"w": mm.pack(np.zeros((2, 64, size), "f4"))})
    mm.save(path, {"w": mm.pack(np.ones((2, 64, 64), "f4"))})
    file, fused = mm.load(path), mm.fuse(lambda x, w: x @ w[1] + 1, strict=True)
    w = file["w"]
    uses = [
        *(lambda: x @ w, lambda: w[1].T @ x, lambda: fused(x, w), lambda: w[0].channels([1])),
        *(w.unpack, w.tobytes, lambda: file["w"], lambda: mm.save(tmp_path / "copy", {"w": w})),
    ]
    for use in uses * 2:
        use()
    shutil.copyfile(tmp_path / "other", path)
    for use in uses:
        with pytest.raises(ValueError, match="has been overwritten since it was loaded"):
            use()
    assert not (x @ mm.load(path)["w"]).any()


@needs_posix
def test_a_loaded_file_may_be_renamed_or_deleted_and_is_then_closed(tmp_path):
    mm.save(tmp_path / "w", {"w": mm.pack(np.ones((64, 64), "f4"))})
    w, x = mm.load(tmp_path / "w")["w"], np.ones(64, "f4")
    (tmp_path / "w").rename(tmp_path / "moved").unlink()
    assert (x @ w == 64).all()
    mapping = weakref.ref(w._file)
    del w
    assert mapping() is None


@needs_posix
def test_the_draft_of_a_killed_writer_goes_and_that_of_a_live_one_stays(tmp_path):
    code = f"""
        import os, signal
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGTERM)
        os.waitpid(os.fork() or mm.save({str(tmp_path / "w")!r}, dict(w=np.ones(9))), 0)
    """
    run_python(code)
    assert len(list(tmp_path.iterdir())) == 1
    with replacing(tmp_path / "slow"):
        mm.save(tmp_path / "w", {"w": np.ones(9)})
    assert sorted(x.name for x in tmp_path.iterdir()) == ["slow", "w"]
