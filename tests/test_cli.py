import numpy as np
import pytest
from safetensors.numpy import save_file

import matmill as mm
from matmill.cli import bench, timing
from matmill.cli.main import main
from matmill.formats.catalog import FORMATS
from matmill.targets import selection


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(timing, "_PAUSE", 0)
    monkeypatch.setattr(timing, "_SAMPLE", 0)
    monkeypatch.setenv("COLUMNS", "200")


def test_info(capsys):
    main(["info"])
    assert selection.current().name in capsys.readouterr().out


def test_bench_prints_a_row_for_each_case(capsys):
    main(["bench"])
    assert capsys.readouterr().out.count("x  ") >= len(bench._CASES)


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
        (None, "is not a file"),
        (b"junk", "not a readable safetensors file"),
        (b"\2\0\0\0\0\0\0\0{}", "no matrix"),
    ],
)
def test_bench_on_a_bad_file(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "model").write_bytes(content)
    with pytest.raises(SystemExit, match="1"):
        main(["bench", str(tmp_path / "model")])
    assert message in capsys.readouterr().err
