"""`matmill.torch.export`, and the commands for programs."""

import io
import json

import numpy as np
import pytest
from support import run_python
from torch_models import SIZES, TOKENS, model_of, sentences, torch

import matmill as mm
from matmill.cli.main import main

from exportable import CASES, made  # isort: skip

nn, Dim, F = torch.nn, torch.export.Dim, torch.nn.functional
leaves = torch.utils._pytree.tree_leaves
N = Dim("n")


@pytest.fixture(autouse=True)
def _for_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def of_rows(function, rows=4, dim=N):
    return mm.torch.export(Function(function), (torch.ones(rows, 6),), dynamic_shapes=[{0: dim}])


def assert_same_results(program, model, *arguments, error=1e-5, **options):
    results, expected = program(*arguments, **options), model(*arguments, **options)
    for result, tensor in zip(leaves(results), leaves(expected), strict=True):
        np.testing.assert_allclose(result, np.asarray(tensor), error, error, strict=True)


_WITHOUT_PYTORCH = """
    import json, pathlib, sys
    sys.modules["torch"] = None
    folder = pathlib.Path({folder!r})
    program = mm.Program.load(folder / "program")
    for path in sorted(folder.glob("*.npz")):
        results = program(**np.load(path))
        results = results.values() if isinstance(results, dict) else results
        np.savez(path, *([results] if isinstance(results, np.ndarray) else results))
    print([name for name in sys.modules if name.startswith(("matmill.frontends", "matmill.torch"))])
"""


@pytest.mark.parametrize("name", CASES)
def test_ten_models_run_without_pytorch(name, tmp_path):
    case = CASES[name]
    model, calls = made(case), [case.inputs(*sizes) for sizes in case.sizes]
    mm.torch.export(model, (), calls[0], dynamic_shapes=case.dynamic).save(tmp_path / "program")
    for number, inputs in enumerate(calls):
        np.savez(tmp_path / str(number), **inputs)
    assert run_python(_WITHOUT_PYTORCH.format(folder=str(tmp_path))) == "[]"
    for number, inputs in enumerate(calls):
        results, expected = np.load(tmp_path / f"{number}.npz").values(), leaves(model(**inputs))
        for result, tensor in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, tensor.numpy(), 1e-4, 2e-5, strict=True)


@pytest.mark.parametrize("format", [None, "int8", "q4_0"])
def test_a_packed_model_keeps_its_formats(format):
    model = mm.torch.optimize(model_of("bert", **SIZES, **TOKENS), format, activations="exact")
    axes = {name: {0: Dim("batch"), 1: Dim("length")} for name in sentences(1, 2)}
    program = mm.torch.export(model, (), sentences(2, 5), dynamic_shapes=axes)
    assert {x.format for x in program._weights() if type(x) is mm.Packed} == {format}
    assert list(program(**sentences(3, 9))) == ["last_hidden_state", "pooler_output"]
    assert_same_results(program, model, **sentences(3, 9))


def test_a_packed_network_of_convolutions():
    case = CASES["resnet"]
    model = mm.torch.optimize(made(case), "f16")
    program = mm.torch.export(model, (), case.inputs(1), dynamic_shapes={"pixel_values": {0: N}})
    assert_same_results(program, model, **case.inputs(3))


def test_the_model_stays_as_it_was():
    model = made(CASES["tagger"])
    program = mm.torch.export(model, (ids := torch.ones(2, 3, dtype=torch.long),))
    assert type(model.lstm) is nn.LSTM
    assert all(type(x) is nn.Parameter for x in model.parameters())
    expected = model(ids)[0].numpy()
    for x in model.parameters():
        x.zero_()
    np.testing.assert_allclose(program(ids)[0], expected, 1e-5)


FUNCTIONS = {
    "a branch at 1": lambda x: x * 2 if x.shape[0] == 1 else x + 1,
    "numbers of sizes": lambda x: x * x.shape[0] ** 2 / (x.shape[0] + 1) ** 0.5,
    "in place": lambda x: (x * 2).relu_().index_fill_(1, torch.tensor([0, 2]), 3)[:, 1:],
    "halves of a size": lambda x: torch.cat([x[x.shape[0] // 2 :], x[: x.shape[0] // 2]]),
    "without gradients": lambda x: torch.no_grad()(torch.sin)(x) + torch.arange(6),
    "a condition": lambda x: torch.cond(x.sum() > 0, torch.cos, torch.sin, (x,)),
    "a size among the results": lambda x: {"x": x, "rows": x.shape[0]},
}


@pytest.mark.parametrize("example", [1, 4])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_size_whatever_the_example(name, example):
    program = of_rows(FUNCTIONS[name], example)
    for rows in (0, 1, 2, 3, 11):
        assert_same_results(program, FUNCTIONS[name], torch.randn(rows, 6))


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda x: x.squeeze(), 1),
        (lambda x: x + 1 if x.shape[0] < 9 else x, 9),
        (lambda x: x + 1 if x.shape[0] % 8 != 7 else x, 7),
    ],
)
def test_another_path_is_refused(function, rows):
    program = of_rows(function)
    assert_same_results(program, function, torch.randn(6, 6))
    with pytest.raises(ValueError, match=rf"x of shape \({rows}, 6\)"):
        program(torch.ones(rows, 6))


def test_declared_sizes():
    program = of_rows(torch.sin, 7, 2 * Dim("half", min=3, max=9) + 1)
    assert program.inputs[0].shape == ("2*half+1", 6)
    assert_same_results(program, torch.sin, torch.randn(19, 6))
    for rows, message in ((8, "half = 3"), (5, "half from 3 to 9"), (21, "half from 3 to 9")):
        with pytest.raises(ValueError, match=message):
            program(torch.ones(rows, 6))
    program.prepare()
    assert of_rows(lambda x: x + torch.ones(4, 6), dim=Dim.AUTO).inputs[0].shape == (4, 6)
    assert of_rows(torch.sin, 1, Dim.DYNAMIC).inputs[0].shape == ("x_0", 6)


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_an_exported_program(is_reloaded):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 50)

        def forward(self, x, *, y, power):
            return {"y": self.layer(x) ** power + y if x.shape[0] % 3 == 1 else x}

    model, options = Model(), {"y": torch.ones(4, 1), "power": 2}
    shapes = {"x": {0: Dim.DYNAMIC}, "y": {0: Dim.DYNAMIC}, "power": None}
    source = torch.export.export(model, (torch.ones(4, 6),), options, dynamic_shapes=shapes)
    if is_reloaded:
        torch.export.save(source, file := io.BytesIO())
        source = torch.export.load(io.BytesIO(file.getvalue()))
    program = mm.torch.export(source)
    assert_same_results(
        program, lambda x, y: model(x, y=y, power=2), torch.randn(7, 6), y=torch.randn(7, 1)
    )
    with pytest.raises(ValueError, match="another path"):
        program(torch.ones(5, 6), torch.ones(5, 1))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return x * self.count.add_(1)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        (r"no kernels for aten.cummax.default \(File .*test_torch_export", lambda x: x.cummax(0)),
        ("depends on values", lambda x: x[x > 0]),
        ("stores into x", lambda x: x.add_(1)),
        ("stores into an array that it holds", Counting()),
        (r"call its eval\(\)", nn.Dropout()),
        ("only if n is 4", lambda x: x + torch.ones(4, 6)),
    ],
)
def test_what_cannot_be_a_program(message, function):
    with pytest.raises(TypeError, match=message):
        of_rows(function)


@pytest.mark.parametrize(
    ("message", "shapes"),
    [("names 'y'", {"y": None}), ("axis 2", [{2: N}]), ("which is 4", [[5]]), ("suit n", [[N, N]])],
)
def test_bad_dynamic_shapes(message, shapes):
    with pytest.raises(ValueError, match=message):
        mm.torch.export(Function(torch.sin), (torch.ones(4, 6),), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    ("dynamic", "compilations"), [(None, [1, 2, 2, 3, 4, 5]), (True, [1, 1, 1, 2, 3, 4])]
)
def test_when_dynamo_compiles_again_and_gives_up(dynamic, compilations):
    """As docs/pytorch.md says."""
    graphs, counts = [], []

    def backend(*given):
        graphs.append(given)
        return torch._dynamo.lookup_backend("matmill")(*given)

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=dynamic)
    for shape in ((3, 5), (4, 6), (9, 7), (1, 7), (9, 1), (1, 1)):
        compiled(torch.ones(shape))
        counts.append(len(graphs))
    assert counts == compilations
    for rank in range(3, 12):
        assert (compiled(torch.ones([2] * rank)) == 2).all()
    assert len(graphs) == 8


@pytest.mark.parametrize(
    ("kind", "options", "inputs"),
    [
        (
            "bert",
            SIZES | TOKENS,
            lambda: sentences(3, 7) | {"token_type_ids": torch.ones(3, 7).long()},
        ),
        ("mpnet", SIZES | TOKENS, lambda: sentences(1, 510)),
        ("vit", SIZES | {"image_size": 32}, lambda: {"pixel_values": torch.randn(3, 3, 32, 32)}),
    ],
)
def test_the_commands(tmp_path, capsys, monkeypatch, kind, options, inputs):
    monkeypatch.setenv("COLUMNS", "200")
    (model := model_of(kind, **options)).save_pretrained(tmp_path)
    main(["export", str(tmp_path), path := str(tmp_path / "out"), "--format", "F16"])
    assert_same_results(program := mm.Program.load(path), model, error=1e-2, **inputs())
    capsys.readouterr()
    main(["info", path])
    shown = capsys.readouterr().out
    assert all(x in shown for x in (program.inputs[0].name, "last_hidden_state", "packed f16"))
    assert ("length is 0 to 510" in shown) == (kind == "mpnet")
    with pytest.raises(SystemExit, match="1"):
        main(["prepare", path])
    assert "'batch' needs a bound" in capsys.readouterr().err
    main(["prepare", path, "batch=1", *["length=2"] * (kind != "vit")])
    assert "plans for" in capsys.readouterr().out


def test_the_command_refuses_what_is_neither_an_encoder_nor_a_language_model(tmp_path, capsys):
    model_of("t5", d_model=64, num_layers=1, **TOKENS).save_pretrained(tmp_path)
    cases = {"no causal language model": ["T5ForConditionalGeneration"], "no model": ["pipeline"]}
    for message, classes in cases.items():
        config = json.loads((tmp_path / "config.json").read_text()) | {"architectures": classes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(SystemExit, match="1"):
            main(["export", str(tmp_path), str(tmp_path / "out")])
        assert message in capsys.readouterr().err
        assert not (tmp_path / "out").exists()


def test_the_command_ships_no_random_weights(tmp_path, capsys):
    model = model_of("bert", **SIZES | TOKENS)
    model.pooler = None
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    command = ["export", str(tmp_path), str(tmp_path / "out")]
    config["architectures"] = ["BertForMaskedLM"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    main(command)
    program = mm.Program.load(tmp_path / "out")
    assert [x.name for x in program.outputs] == ["last_hidden_state"]
    assert_same_results(program, model, **sentences(3, 7), token_type_ids=torch.ones(3, 7).long())
    for change in ({"num_hidden_layers": 9}, {"intermediate_size": 7}):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(SystemExit, match="1"):
            main(command)
        assert "lacks" in capsys.readouterr().err
