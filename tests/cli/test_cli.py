import os
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import matmill as mm
from matmill.cli import bench, display
from matmill.cli.main import main
from matmill.formats.catalog import FORMATS
from matmill.targets import selection


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(display, "PAUSE", 0)
    monkeypatch.setattr(display, "_SAMPLE", 0)
    monkeypatch.setenv("COLUMNS", "200")


def test_info(capsys):
    main(["info"])
    assert selection.current().name in capsys.readouterr().out


def test_bench_prints_a_row_for_each_case(capsys):
    main(["bench"])
    assert capsys.readouterr().out.count("x  ") >= len(bench._CASES)


def test_bench_races_a_whole_model_where_there_is_a_peer(capsys, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(bench, "_CASES", [])
    main(["bench"])
    assert re.search(r"batches of 8 .* \d\.\dx", capsys.readouterr().out)


def test_bench_stops_at_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(mm, "matmul", lambda a, b: np.zeros((len(a), b.shape[-1])))
    with pytest.raises(SystemExit):
        main(["bench"])
    assert "is wrong by" in capsys.readouterr().err


def test_bench_on_a_file_prints_names_as_text(tmp_path, rng, capsys):
    weight = rng.standard_normal((96, 64))
    tensors = {"[bold]w[/x]:smile:\x1b[2J": weight.astype("bfloat16"), "bias": weight[0]}
    save_file(tensors, tmp_path / "model.safetensors")
    main(["bench", str(tmp_path / "model.safetensors")])
    shown = capsys.readouterr().out
    assert r"[bold]w[/x]:smile:\x1b[2J" in shown
    assert all(format in shown for format in FORMATS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file" + "|not found|cannot find" * (os.name == "nt")),
        (b"junk" * 9, "not a whole safetensors or GGUF file"),
        (b"\2\0\0\0\0\0\0\0{}", "no matrix"),
    ],
)
def test_bench_on_a_bad_file(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "model").write_bytes(content)
    with pytest.raises(SystemExit, match="1"):
        main(["bench", str(tmp_path / "model")])
    assert re.search(message, capsys.readouterr().err)


def test_pack_chooses_tensors_and_their_layout(tmp_path, rng, capsys):
    source, out = tmp_path / "in", tmp_path / "out"
    weight = rng.standard_normal((96, 64), "f4")
    tensors = {"[red]a.weight": weight, "b.weight": weight * 2, "a.bias": weight[0]}
    save_file(tensors, source, {"author": "nobody"})

    main(["pack", str(source), str(out), "--format", "q8_0", "--exclude", "b.*"])
    result = mm.load(out)
    assert result["[red]a.weight"].tobytes() == mm.pack(weight.T, "q8_0").tobytes()
    np.testing.assert_array_equal(result["b.weight"], weight * 2)
    assert result.metadata == {"author": "nobody"}
    assert "[red]a.weight" in capsys.readouterr().out

    last = tmp_path / "last" if os.name == "nt" else out  # Windows keeps a file that is loaded.
    main(["pack", str(out), str(last), "--format", "f16", "--include", "b.*", "--layout", "kn"])
    assert [mm.load(last)[name].shape for name in tensors] == [(64, 96), (96, 64), (64,)]


@pytest.mark.parametrize(
    ("options", "message"), [([], "'w'.* NaN"), (["--include=x"], "no matrix")]
)
def test_a_failed_pack_leaves_the_old_file(tmp_path, capsys, options, message):
    save_file({"w": np.full((4, 4), np.nan)}, tmp_path / "in")
    (tmp_path / "out").write_text("old")
    with pytest.raises(SystemExit, match="1"):
        main(["pack", str(tmp_path / "in"), str(tmp_path / "out"), "--format=int8", *options])
    assert re.search(message, capsys.readouterr().err)
    assert (tmp_path / "out").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2
