"""`torch.compile(backend="matmill")` on whole models, and at its edges."""

import copy
import warnings

import pytest
from support import run_python
from torch_models import SIZES, TOKENS, assert_near, language_model, model_of, sentences, torch

import matmill as mm
from matmill.jit.types import bf16, f32

nn = torch.nn
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4, **TOKENS}


@pytest.fixture(autouse=True)
def _afresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(function, **options):
    return torch.compile(function, backend="matmill", **options)


def images(count, length):
    return {"pixel_values": torch.randn(count, 3, 32, 32)}


def whisper():
    sizes = {f"{side}_attention_heads": 4 for side in ("encoder", "decoder")}
    sizes |= {"encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 96, "num_mel_bins": 40}
    return model_of("whisper", d_model=64, max_source_positions=20, **sizes, **TOKENS).encoder


def with_statistics(model, **example):
    """Those of random data, so that no layer's output fades away."""
    for layer in model.modules():
        layer.momentum = 1.0
    model.train()(**example)
    return model.eval()


MODELS = {
    "DistilBERT": (lambda: model_of("distilbert", hidden_dim=96, **SIZES, **TOKENS), sentences),
    "RoBERTa": (lambda: model_of("roberta", **SIZES, **TOKENS), sentences),
    "T5": (
        lambda: model_of("t5", **T5),
        lambda n, t: sentences(n, 4 * t) | {"decoder_input_ids": sentences(n, t)["input_ids"]},
    ),
    "Whisper": (whisper, lambda n, t: {"input_features": torch.randn(n, 40, 40)}),
    "ViT": (lambda: model_of("vit", image_size=32, patch_size=8, **SIZES), images),
    "ResNet": (
        lambda: model_of("resnet", embedding_size=16, hidden_sizes=[64, 128], depths=[2, 1]),
        images,
    ),
    "MobileNetV2": (
        lambda: with_statistics(model_of("mobilenet_v2", depth_multiplier=0.35), **images(64, 0)),
        images,
    ),
}


@pytest.mark.parametrize(
    ("name", "packed"),
    [*((name, True) for name in MODELS), ("DistilBERT", False), ("ResNet", False)],
)
def test_a_model_is_one_program_at_any_size(name, packed):
    make, inputs = MODELS[name]
    eager = make()
    model = compiled(mm.torch.optimize(copy.deepcopy(eager)) if packed else eager, dynamic=True)
    for number, (count, length) in enumerate([(5, 9), (2, 37)]):
        x = inputs(count, length)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_near(model(**x)[0], eager(**x)[0], 2e-4)
    explanation = mm.torch.explain(model, **x)
    assert (explanation.in_pytorch, explanation.programs) == ([], 1)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_the_fast_paths_of_nn_transformer(options, packed):
    eager = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, **options).eval()
    layer = mm.torch.optimize(copy.deepcopy(eager)) if packed else eager
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    later = torch.ones(5, 5, dtype=torch.bool).triu(1)

    def run(layer):
        attention = layer.self_attn
        return [
            *(layer(x), layer(x, later), layer(x, None, padding), layer(x, later, padding)),
            *attention(x, x, x, padding),
            *attention(x, x, x, average_attn_weights=False),
            attention(x, x, x, need_weights=False)[0],
        ]

    torch.testing.assert_close(compiled(run)(layer), run(eager))
    assert mm.torch.explain(compiled(run), layer).in_pytorch == []


def test_through_sentence_transformers(tmp_path):
    package, hub = pytest.importorskip("sentence_transformers"), pytest.importorskip("transformers")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat dog sat ran on a mat".split()
    hub.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    model_of("bert", **SIZES, **TOKENS).save_pretrained(tmp_path)
    model = package.SentenceTransformer(str(tmp_path), device="cpu")
    texts = ["the cat sat on a mat", "a dog ran", "the dog sat"]
    expected = model.encode(texts, convert_to_tensor=True)
    mm.torch.optimize(model).compile(backend="matmill")
    for count in (3, 2):
        assert_near(model.encode(texts[:count], convert_to_tensor=True), expected[:count])
    assert mm.torch.explain(model.encode, texts).in_pytorch == []


@pytest.mark.parametrize(
    ("kind", "options", "generating"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"cache_implementation": "static"}),
        ("llama", {"attn_implementation": "eager"}, {"num_beams": 2}),
        ("gpt2", {}, {}),
        ("mistral", {"sliding_window": 200}, {}),
        ("t5", {}, {}),
    ],
)
def test_generate_plans_a_few_programs_for_many_tokens(kind, options, generating, plannings):
    if kind == "t5":
        eager = model_of(kind, "AutoModelForSeq2SeqLM", decoder_start_token_id=0, **T5)
    else:
        eager = language_model(kind, **options)
    model, prompt = mm.torch.optimize(copy.deepcopy(eager)), sentences(2, 50)
    model.forward = compiled(model.forward)
    prompt["attention_mask"] = prompt["attention_mask"].flip(1)
    prompt |= {"min_new_tokens": 20, "max_new_tokens": 20, "do_sample": False, **generating}
    prompt |= {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**prompt)
    # T5's cache grows from 1 to 20, through six ranges. The others start at 50.
    assert len(plannings) <= (11 if kind == "t5" else 7)
    explanation = mm.torch.explain(model.generate, **prompt)
    assert explanation.programs == 20
    if kind == "t5":  # `generate` calls the encoder itself, and not through `forward`.
        assert any("outside the graphs" in operator for operator in explanation.in_pytorch)
    else:
        assert explanation.in_pytorch == []
    assert_near(torch.stack(output.logits), torch.stack(eager.generate(**prompt).logits))


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_mixture_of_experts_is_one_program(is_packed):
    eager = language_model("mixtral", num_local_experts=4)
    eager.set_experts_implementation("grouped_mm")
    model = compiled(mm.torch.optimize(copy.deepcopy(eager)) if is_packed else eager)
    for length in (5, 9, 1):
        given = {"input_ids": sentences(2, length)["input_ids"], "use_cache": False}
        assert_near(model(**given).logits, eager(**given).logits)
    explanation = mm.torch.explain(model, **given)
    assert (explanation.programs, explanation.in_pytorch) == (1, [])


GROWING = {
    "attention": lambda c, x: nn.functional.scaled_dot_product_attention(x[None], c[None], c[None]),
    "a sum": lambda c, x: c.sum(1),
    "merged axes": lambda c, x: c.reshape(2, -1).softmax(-1),
    "a window": lambda c, x: c[:, -3:] * 2,
    "the rest": lambda c, x: c[:, 1:] + c[:, :-1],
    "the last": lambda c, x: c[:, -1] + c[:, torch.tensor([-2, 0])].sum(1),
    "a square": lambda c, x: (c @ c.mT).softmax(-1) @ c,
    "a write": lambda c, x: c[:, :-1].mul_(2) + 0,
    "its length": lambda c, x: torch.arange(c.shape[1]) * c.shape[1] + x.sum() / c.shape[1],
}


@pytest.mark.parametrize("use", GROWING.values(), ids=GROWING)
def test_whatever_is_done_with_a_growing_cache(use):
    def step(past, x):
        grown = torch.cat([past, x], 1)
        return grown, use(grown, x)

    function, past, kept = compiled(step, dynamic=True), torch.randn(2, 61, 4), []
    for _ in range(5):
        x = torch.randn(2, 1, 4)
        kept.append((function(past, x), step(past, x)))
        past = kept[-1][0][0]
    for results, expected in kept:  # Later calls have left the earlier results alone.
        torch.testing.assert_close(results, expected, check_stride=False)
        assert results[0].is_contiguous()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.add, lambda n: [(n,), (n,)]),
        (torch.matmul, lambda n: [(4, n), (n, 6)]),
        (lambda x: x * (torch.arange(len(x)) < 50), lambda n: [(n * 2000,)]),
        (lambda x: x.cumsum(0) * x.shape[0] ** -0.5, lambda n: [(n, 3)]),
        (lambda x: nn.functional.max_pool2d(x, 3, 2, 1).mean((2, 3)), lambda n: [(1, 2, n, n + 9)]),
        (lambda x: nn.functional.interpolate(x, scale_factor=2), lambda n: [(1, 2, n, n + 9)]),
    ],
)
def test_new_sizes_stay_native_and_share_a_program(function, shapes, plannings):
    ours, counts = compiled(function), []
    for n in range(70, 82):
        arguments = [torch.randn(shape) for shape in shapes(n)]
        assert_near(ours(*arguments), function(*arguments))
        counts.append(len(plannings))
    assert counts[2] == counts[-1]
    assert mm.torch.explain(ours, *arguments).in_pytorch == []


def half(*values, dtype=torch.float16):
    return torch.tensor(values, dtype=dtype)


def interpolated(x):
    return nn.functional.interpolate(x[None, None, None], scale_factor=1.2)[0, 0, 0]


@pytest.mark.parametrize(
    ("function", "x", "right"),
    [
        (lambda x: x.log_softmax(0), half(100, 100, dtype=torch.bfloat16), [-0.693, -0.693]),
        (lambda x: x.log_softmax(0), torch.tensor([-1e9, -1e9]), [-0.693, -0.693]),
        (lambda x: x.std(), half(0, 1000), 707),
        (lambda x: (x * x).nan_to_num(), half(300), [65504]),
        (lambda x: (x * 10).long(), half(0.1, 0.2, 0.9), [1, 2, 9]),
        (lambda x: interpolated(x) + 0, torch.arange(4.0), [0, 1, 2, 3]),
        (lambda x: (x + 1).unsafe_chunk(2, 1)[1], torch.arange(8.0).view(2, 4), [[3, 4], [7, 8]]),
    ],
)
def test_values_that_are_easily_got_wrong(function, x, right):
    results = []
    assert mm.torch.explain(lambda: results.append(compiled(function)(x))).programs == 1
    torch.testing.assert_close(results[0], torch.tensor(right).to(results[0]), rtol=3e-3, atol=0)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_recurrent_cells(cell):
    layer, x = cell(8, 8), torch.randn(2, 8)
    torch.testing.assert_close(compiled(layer)(x), layer(x))


@pytest.mark.parametrize("options", [{"mode": "reduce-overhead"}, {"options": {"freezing": True}}])
def test_pytorchs_own_arguments(options):
    assert compiled(lambda x: x + 1, **options)(torch.ones(2)).tolist() == [2, 2]


def test_lists_of_tensors():
    def step(x):
        torch._foreach_add_([x], [x.flip(0)])
        return x

    assert compiled(step)(torch.arange(3.0)).tolist() == [2, 2, 2]


@torch._dynamo.config.patch(allow_rnn=False)  # Packing one has set it.
def test_explain_lists_what_dynamo_leaves_out():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(8, 8), nn.LSTM(8, 8)])

        def forward(self, x):
            return self.layers[1](self.layers[0](x).relu())[0].tanh()

    model = compiled(Tagger())
    for _ in range(2):
        left = mm.torch.explain(model, torch.randn(3, 8)).in_pytorch
        assert "aten.lstm, outside the graphs" in left


def test_a_lacking_operator_runs_between_two_programs():
    def function(x):
        y = (x * 2).mT
        order = y.cummax(-1)
        y.add_(order.values)
        return y.sum(0) + torch.rand(2).floor(), order.indices, x[x > 0].mean()

    x = torch.randn(2, 5)
    for model in (compiled(function), compiled(lambda x: function(x), fullgraph=True)):
        torch.testing.assert_close(model(x), function(x))
    explanation = mm.torch.explain(model, x)
    assert explanation.in_pytorch[0] == "aten.cummax.default"
    assert "in PyTorch: aten.cummax.default" in repr(explanation)
    with pytest.raises(ValueError, match="ran no graph"):
        mm.torch.explain(function, x)


def reshaped_in_place(x):
    y = x + 1
    z = y.sum(0)
    y.t_()
    return y.sum(0), z


def with_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = x @ x.mT
        with torch.autocast("cpu", enabled=False):
            z = x @ x.mT
        return y, z, torch.linalg.multi_dot([x, x.mT]).sort().values


@pytest.mark.parametrize(
    "function",
    [
        reshaped_in_place,
        with_autocast,
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1,
        lambda x: torch.vmap(torch.dot)(x, x + 1),
        lambda x: torch.fft.fft(x + 1).abs() * 2,
        lambda x: x.to("meta") + 1,
        lambda x: torch.ones(2) * x.sum().item(),
        lambda x: x.view(torch.int32) + 1,
        lambda x: torch.add(x, 1, out=torch.empty(2, 3)),
    ],
)
def test_what_no_program_can_do_is_still_right(function):
    x = torch.arange(6.0).reshape(2, 3)
    torch.testing.assert_close(compiled(function, fullgraph=True)(x), function(x))
    assert not torch.is_autocast_enabled("cpu")


def test_gradients_are_pytorchs_with_one_warning():
    eager, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)), torch.randn(3, 4)
    model = copy.deepcopy(eager)
    with torch.enable_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        for rows in (3, 2, 1):
            compiled(model)(x[:rows]).sum().backward()
            eager(x[:rows]).sum().backward()
    assert len([x for x in caught if "needs gradients" in str(x.message)]) == 1
    torch.testing.assert_close(model[0].weight.grad, eager[0].weight.grad)


def test_changes_between_calls_are_seen():
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    model = mm.torch.optimize(copy.deepcopy(layer))
    function = compiled(lambda x, scale: model(x) * scale, dynamic=True)
    for scale in (0.5, 1.5, 2.5):
        layer.reset_parameters()
        model.load_state_dict(layer.state_dict())
        assert_near(function(x, scale), layer(x) * scale)


def test_overlapping_arguments_and_versions():
    def function(a, b):
        before = b.clone()
        a.add_(1)
        return b * before

    x, y = torch.arange(6.0), torch.arange(6.0)
    assert torch.equal(compiled(function)(x[1:], x[:-1]), function(y[1:], y[:-1]))
    assert x._version


def test_a_bad_index_raises():
    table = nn.Embedding(5, 3)
    for index in (5, -1):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            compiled(table)(torch.tensor([0, index]))


def test_it_needs_no_import_and_no_compiler():
    code = """
        import torch
        print(int(torch.compile(lambda x: (x * x).sum(), backend="matmill")(torch.ones(3))))
    """
    assert run_python(code, PATH="", CXX="none").split()[-1] == "3"


@pytest.mark.parametrize("activations", ["exact", "bf16"])
def test_a_model_in_bfloat16_narrows_all_its_products(float_target, activations):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv1d(3, 32, 3), nn.ReLU(), nn.Conv1d(32, 64, 5))

        def forward(self, x):
            heads = self.layers(x).unflatten(1, (4, 16)).mT
            return nn.functional.scaled_dot_product_attention(heads, heads, heads)

    model, x = Network().eval(), torch.randn(2, 3, 40)
    expected = model(x)
    model = compiled(mm.torch.optimize(model, "bf16", activations=activations))
    assert (model(x) - expected).norm() < 1e-2 * expected.norm()
    *convolutions, attention = (
        plan
        for plan in mm.torch.explain(model, x).plans
        if hasattr(plan, "score_dots") or hasattr(plan, "form")
    )
    dots = {attention.score_dots[0].dot, *(plan.problem.method.dot for plan in convolutions)}
    element = bf16 if activations == "bf16" else f32
    assert dots == {float_target.dot(element, element, f32)}
