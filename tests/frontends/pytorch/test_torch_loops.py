"""Recurrent layers, `torch.cond` and `torch.while_loop` against eager PyTorch."""

import copy
import pickle

import pytest

import matmill as mm

torch = pytest.importorskip("torch")
nn = torch.nn

LAYERS = {
    "lstm": lambda: nn.LSTM(7, 20),
    "deep lstm": lambda: nn.LSTM(7, 70, 2, batch_first=True, bidirectional=True),
    "projecting lstm": lambda: nn.LSTM(7, 20, 2, bias=False, proj_size=5),
    "gru": lambda: nn.GRU(7, 33, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(7, 9, nonlinearity="relu", batch_first=True),
}


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, state=None):
        hs, state = self.layer(x * 2, state)
        return hs.softmax(-1), state


@pytest.fixture(autouse=True)
def for_inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def models(name, *options):
    plain = Tagger(LAYERS[name]()).eval()
    return plain, mm.torch.optimize(copy.deepcopy(plain), *options)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers_eager_compiled_and_exported(name):
    plain, packed = models(name)
    assert isinstance(packed.layer, type(plain.layer))
    compiled = torch.compile(packed, backend="matmill", fullgraph=True)
    for shape in ((5, 3, 7), (9, 4, 7), (6, 7)):
        x = torch.randn(shape)
        expected = plain(x)
        for model in (packed, compiled):
            torch.testing.assert_close(model(x), expected)
        torch.testing.assert_close(packed(x, expected[1]), plain(x, expected[1]))
    explanation = mm.torch.explain(compiled, x)
    assert (explanation.in_pytorch, explanation.programs) == ([], 1)
    exported = torch.export.export(packed, (x,))
    assert str(exported.graph).count("matmill.recur") == 1
    torch.testing.assert_close(exported.module()(x), expected)


def test_a_packed_layer_behaves_as_a_layer(tmp_path):
    (plain, packed), x = models("deep lstm"), torch.randn(3, 5, 7)
    sequence = nn.utils.rnn.pack_padded_sequence(x, [5, 4, 2], batch_first=True)
    torch.testing.assert_close(packed.layer(sequence)[1], plain.layer(sequence)[1])
    torch.testing.assert_close(packed.state_dict(), plain.state_dict())
    mm.torch.save(packed, tmp_path / "model")
    loaded = Tagger(LAYERS["deep lstm"]())
    mm.torch.load(loaded, tmp_path / "model")
    for twin in (pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed), loaded):
        torch.testing.assert_close(twin(x), plain(x))
    with pytest.raises(RuntimeError, match="Expected hidden"):
        packed(x, (x, x))
    with pytest.raises(RuntimeError, match="must be equal to input_size"):
        packed(x[..., :5])
    with torch.enable_grad():
        torch.testing.assert_close(packed(x), plain(x))
    torch.testing.assert_close(packed.double()(x.double()), plain.double()(x.double()))


@pytest.mark.parametrize("format", ["bf16", "int8", "q8_0"])
def test_recurrent_layers_in_other_formats(format):
    (plain, packed), x = models("gru", format), torch.randn(9, 2, 7)
    torch.testing.assert_close(packed(x), plain(x), atol=0.03, rtol=0)


def branching(x, w):
    def then(x):
        y = x @ w
        y[0] = 1
        return y.relu(), x.sum()

    y, total = torch.cond(x.sum() > 0, then, lambda x: (x.cos(), x.max()), (x,))
    return y * total


def looping(x, w):
    def body(turns, x):
        return turns + 1, x @ w / 9

    return torch.while_loop(lambda turns, x: x.abs().max() > 1e-3, body, (torch.tensor(0), x))


@pytest.mark.skipif(not hasattr(torch, "while_loop"), reason="needs a newer PyTorch")
@pytest.mark.parametrize("function", [branching, looping])
def test_branches_and_loops_are_native(function):
    compiled, w = torch.compile(function, backend="matmill", fullgraph=True), torch.randn(6, 6)
    for x in (torch.rand(4, 6), -torch.rand(4, 6), torch.zeros(4, 6), torch.rand(9, 6)):
        torch.testing.assert_close(compiled(x, w), function(x, w))
    explanation = mm.torch.explain(compiled, x, w)
    assert (explanation.in_pytorch, explanation.programs) == ([], 1)


def test_a_running_sum_of_probabilities_never_falls():
    x = torch.randn(50_257).softmax(0)
    sums = torch.compile(lambda x: x.cumsum(0), backend="matmill")(x)
    assert torch.equal(sums, x.cumsum(0))
    assert (sums.diff() >= 0).all()


def test_an_integer_divided_by_zero_raises():
    compiled = torch.compile(lambda x, y: x // y, backend="matmill")
    assert compiled(torch.tensor([-7]), torch.tensor([2])).item() == -4
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.tensor([7]), torch.tensor([0]))
