"""Models as they are downloaded: folders, safetensors with an index, and split GGUF files."""

import json

import numpy as np
import pytest
from memory import write_gguf
from safetensors.numpy import save_file

import matmill as mm
from matmill.cli.main import main

TENSORS = {f"läyer.{i}": np.full((4, 32), i, "f4") for i in range(5)}
INDEX = "model.safetensors.index.json"


def write_shards(folder):
    """Gives the index's map."""
    places = {name: f"model-{i % 3 + 1:05}-of-00003.safetensors" for i, name in enumerate(TENSORS)}
    for file in set(places.values()):
        own = {name: x for name, x in TENSORS.items() if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": places}))
    return places


def write_split(folder, name="model", most=2):
    tensors = {name: (x, None) for name, x in TENSORS.items()}
    write_gguf(folder / f"{name}.gguf", tensors, {"size": 7}, split_max_tensors=most)
    return sorted(folder.glob(f"{name}*.gguf"))


def assert_whole(loaded):
    assert sorted(loaded) == sorted(TENSORS)
    for name, expected in TENSORS.items():
        x = loaded[name]
        np.testing.assert_array_equal(x.unpack().T if isinstance(x, mm.Packed) else x, expected)


def test_an_index_and_its_folder(tmp_path):
    places = write_shards(tmp_path)
    save_file({"other": np.ones(1)}, tmp_path / "consolidated.safetensors")
    for path in (tmp_path, tmp_path / INDEX):
        assert_whole(mm.load(path))
        assert mm.load(path).metadata == {"format": "pt"}
    assert list(mm.load(tmp_path / places["läyer.2"])) == ["läyer.2"]
    (tmp_path / INDEX).unlink()
    with pytest.raises(ValueError, match=r"several models.*consolidated.*model-0"):
        mm.load(tmp_path)
    (tmp_path / "consolidated.safetensors").rename(tmp_path / "._model.safetensors")
    assert_whole(mm.load(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "shärds").mkdir()
    places = {name: f"shärds\\{file}" for name, file in write_shards(tmp_path / "shärds").items()}
    text = json.dumps({"weight_map": places}, indent=2, ensure_ascii=False)
    (tmp_path / INDEX).write_text(text, encoding, newline="\r\n")
    assert_whole(mm.load(tmp_path))


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ("not valid JSON.*line 1", b'{"weight_map": {"a": "b",}}'),
        ("not valid JSON in Unicode", '{"weight_map": {"ä": "b"}}'.encode("cp1252")),
        ("not valid JSON", b""),
        ("must hold a JSON object", b"[]"),
        ("needs a 'weight_map'", b'{"architectures": []}'),
        ("needs a 'weight_map'", b'{"weight_map": {"a": 1}}'),
        ("not within its folder", b'{"weight_map": {"a": "../b"}}'),
        ("not within its folder", b'{"weight_map": {"a": "/b"}}'),
        ("'a' in .*, which lacks it", b'{"weight_map": {"a": "model-00001-of-00003.safetensors"}}'),
    ],
)
def test_a_bad_index_names_its_fault(tmp_path, message, content):
    write_shards(tmp_path)
    (tmp_path / INDEX).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        mm.load(tmp_path)


def test_any_shard_of_a_split_gguf_gives_the_whole(tmp_path):
    for path in (*write_split(tmp_path), tmp_path):
        loaded = mm.load(path, activations="bf16")
        assert_whole(loaded)
        assert (loaded.metadata["size"], loaded["läyer.4"].activations) == (7, "bf16")


@pytest.mark.parametrize("write", [write_split, write_shards])
@pytest.mark.parametrize("number", [1, 3])
def test_a_missing_shard_is_named(tmp_path, write, number):
    write(tmp_path)
    next(tmp_path.glob(f"model-0000{number}-*")).unlink()
    for _ in ("with any index", "without"):
        with pytest.raises(FileNotFoundError, match=f"missing 'model-0000{number}-of-00003"):
            mm.load(tmp_path)
        (tmp_path / INDEX).unlink(missing_ok=True)


def test_shards_that_count_from_zero(tmp_path):
    for number, (name, x) in enumerate(TENSORS.items()):
        save_file({name: x}, tmp_path / f"model-{number:05}-of-000004.safetensors")
    assert_whole(mm.load(tmp_path))


def test_shards_that_are_mixed_up_or_renamed(tmp_path):
    first, second, third = write_split(tmp_path)
    third.write_bytes(second.read_bytes())
    with pytest.raises(ValueError, match=r"00003\.gguf is not shard 3"):
        mm.load(first)
    with pytest.raises(ValueError, match="one of 3 shards, which are found by their names"):
        mm.load(first.rename(tmp_path / "model.gguf"))


def test_folders_without_one_model(tmp_path):
    (tmp_path / "pytorch_model.bin").write_text("a pickle")
    with pytest.raises(ValueError, match="holds no safetensors, GGUF or ONNX file"):
        mm.load(tmp_path)
    write_split(tmp_path, "q4", most=0)
    assert_whole(mm.load(tmp_path))
    write_split(tmp_path, "q8")
    with pytest.raises(ValueError, match=r"several models, so name one of them: 'q4\.gguf', 'q8-"):
        mm.load(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        mm.load(tmp_path)


def test_a_file_of_weights_may_be_called_json(tmp_path):
    mm.save(tmp_path / "w.json", TENSORS)
    assert_whole(mm.load(tmp_path / "w.json"))


@pytest.mark.parametrize("write", [write_split, write_shards])
def test_the_command_packs_all_shards(tmp_path, write, capsys):
    write(tmp_path)
    main(["pack", str(tmp_path), str(tmp_path / "out"), "--format", "f16"])
    assert_whole(mm.load(tmp_path / "out"))
    assert "Packed 5 of 5 tensors" in capsys.readouterr().out
