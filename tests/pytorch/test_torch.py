"""An optimized model computes the same, and stays a model."""

import copy
import gc
import pickle
import sys
import warnings
import weakref

import pytest
from support import downloaded, run_python
from torch_models import assert_near, language_model

import matmill as mm

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def small_model():
    layers = [nn.Conv2d(16, 32, 3, 2, 1), nn.Flatten(2), nn.Conv1d(32, 40, 5, padding="same")]
    return nn.Sequential(*layers, nn.Linear(25, 64), nn.GELU(), nn.Linear(64, 10, bias=False))


@pytest.mark.parametrize(
    ("dtype", "format", "error"),
    [
        (torch.float32, None, 1e-5),
        (torch.bfloat16, None, 2e-2),
        (torch.float16, None, 2e-3),
        (torch.float32, "int8", 3e-2),
        (torch.bfloat16, "q8_0", 3e-2),
    ],
)
def test_the_same_outputs_without_the_original_weights(dtype, format, error):
    model, x = small_model().to(dtype), torch.randn(3, 16, 9, 9).to(dtype)
    with torch.no_grad():
        expected, values = model(x), model[3].weight.clone()
    originals = [weakref.ref(layer.weight) for layer in model if hasattr(layer, "weight")]
    assert mm.torch.optimize(model, format) is model
    gc.collect()
    assert [reference() for reference in originals] == [None] * 4
    with torch.inference_mode():
        assert_near(model(x), expected, error)
    assert_near(model[3].weight, values, error)
    assert_near(model.float()(x.float()), expected.float(), error)


def test_forward_with_gradients_works_and_backward_raises():
    layer = mm.torch.optimize(nn.Linear(4, 3, bias=False))
    with pytest.raises(RuntimeError, match="inference only"):
        layer(torch.ones(4)).sum().backward()


def test_copies_and_state_dicts():
    model, other, x = small_model(), small_model(), torch.randn(16, 9, 9)[None]
    expected, keys = model(x), list(model.state_dict())
    mm.torch.optimize(model)
    assert list(model.state_dict()) == keys
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), small_model()
    twins[2].load_state_dict(model.state_dict())
    model.load_state_dict(other.state_dict(), assign=True)
    assert "PackedTensor" in repr(model[3].weight)
    assert_near(model(x), other(x))
    for twin in twins:
        assert_near(twin(x), expected)
    with pytest.raises(
        RuntimeError, match=r"(?s)Missing key.*0\.weight.*5\.weight: the new weight has"
    ):
        model.load_state_dict({"5.weight": torch.ones(2, 2)})
    for change in (nn.init.zeros_, lambda w: w.data.mul_(2), lambda w: w.__setitem__(0, 1)):
        with pytest.raises(RuntimeError, match="cannot change in place"):
            change(model[3].weight)


def test_a_function_chooses_and_a_failure_changes_nothing():
    model = small_model()
    model[5].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layer '5'.* NaN"):
        mm.torch.optimize(model, "int8")
    assert type(model[3]) is nn.Linear
    mm.torch.optimize(model, lambda name, module: name == "3" and "q4_0", activations="exact")
    assert (model[3].packed.format, model[3].packed.activations) == ("q4_0", "exact")
    assert (type(model[0]), type(model[5])) == (nn.Conv2d, nn.Linear)


def test_the_encoder_layers_fast_path():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 32)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    with torch.no_grad():
        expected = model(x), model(x, src_key_padding_mask=padding)[~padding]
        mm.torch.optimize(model)
        assert_near(model(x), expected[0])
        assert_near(model(x, src_key_padding_mask=padding)[~padding], expected[1])
        assert_near(torch.compile(model, backend="aot_eager")(x), expected[0])


def test_compile_makes_one_graph():
    model, x = small_model(), torch.randn(3, 16, 9, 9)
    expected = model(x)
    compiled = torch.compile(mm.torch.optimize(model), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_near(compiled(x), expected)
        assert_near(compiled(x[:2]), expected[:2])
    with pytest.raises(RuntimeError, match="inference only"):
        compiled(x).sum().backward()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_language_models(tmp_path, kind):
    model, prompt = language_model(kind), torch.tensor([[5, 8, 13, 21]])
    logits, text = model(prompt).logits, model.generate(prompt, max_new_tokens=6, do_sample=False)
    mm.torch.optimize(model)
    plain = [name for name, p in model.named_parameters() if type(p) is nn.Parameter and p.ndim > 1]
    assert plain == ["transformer.wpe.weight"] * (kind == "gpt2")
    for each in (model, copy.deepcopy(model)):
        assert each.get_input_embeddings().packed is each.get_output_embeddings().packed
    assert torch.equal(model.generate(prompt, max_new_tokens=6, do_sample=False), text)
    model.save_pretrained(tmp_path)
    assert_near(type(model).from_pretrained(tmp_path)(prompt).logits, logits)


def test_the_usual_methods_of_transformers():
    model, prompt = language_model("llama"), torch.tensor([[5, 8, 13, 21]])
    count, logits = model.num_parameters(), model(prompt).logits
    mm.torch.optimize(model).tie_weights()
    assert isinstance(model.lm_head, nn.Linear)
    assert isinstance(model.model.embed_tokens, nn.Embedding)
    assert (model.num_parameters(), model.dtype, model.device.type) == (count, torch.float32, "cpu")
    assert next(model.parameters()) is model.lm_head.weight
    assert "format=None" in repr(model)
    assert_near(model.to("cpu").share_memory().requires_grad_(False)(prompt).logits, logits)
    model.resize_token_embeddings(120, mean_resizing=False)
    assert_near(model(prompt).logits[..., :99], logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.to("meta").lm_head.weight.is_meta


@pytest.mark.parametrize(("kind", "target"), [("llama", "q_proj"), ("gpt2", "c_attn")])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_train_through_packed_layers(kind, target):
    peft = pytest.importorskip("peft")
    base, prompt, results = language_model(kind), torch.tensor([[5, 8, 13, 21]]), []
    for model in (copy.deepcopy(base), mm.torch.optimize(base)):
        torch.manual_seed(1)
        options = peft.LoraConfig(target_modules=[target], init_lora_weights=False)
        adapted = peft.get_peft_model(model, options).eval()
        adapted(prompt, labels=prompt).loss.backward()
        gradients = torch.cat([x.grad.ravel() for x in adapted.parameters() if x.requires_grad])
        results.append((gradients, adapted(prompt).logits))
    for ours, theirs in zip(results[1], results[0], strict=True):
        assert_near(ours, theirs, 1e-4)


WRITES = {
    "detach": lambda layer: layer.weight.detach().add_(1),
    "state_dict": lambda layer: layer.state_dict()["weight"].add_(1),
    "a row of a state_dict": lambda layer: layer.state_dict()["weight"][0].zero_(),
    "a state_dict's data": lambda layer: layer.state_dict()["weight"].data.mul_(2),
    "a state_dict's array": lambda layer: layer.state_dict()["weight"].numpy().fill(0),
    "a view": lambda layer: layer.weight.data.T[1:].view(-1, 3).fill_(1),
    "a part": lambda layer: layer.weight.data[0].copy_(torch.ones(4)),
    "bits": lambda layer: layer.weight.data.view(torch.int32).zero_(),
    "out": lambda layer: torch.ones(3, 4, out=layer.weight.data),
    "a list": lambda layer: torch._foreach_mul_([layer.weight.data], 2),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(0),
    "dlpack": lambda layer: torch.from_dlpack(layer.weight.detach()).zero_(),
    "set_": lambda layer: torch.empty(0).set_(layer.weight.data).zero_(),
    "a capsule": lambda layer: torch.utils.dlpack.to_dlpack(layer.weight.detach()),
    "an address": lambda layer: layer.weight.data_ptr(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_no_write_is_lost(write, mode):
    layer = nn.Linear(4, 3)
    values = layer.weight.detach().clone()
    mm.torch.optimize(layer)
    with (
        mode(),
        pytest.raises((RuntimeError, ValueError), match=r"packed weight|read-only|data pointer"),
    ):
        write(layer)
    assert torch.equal(layer.state_dict()["weight"], values)


@torch.no_grad()
def test_whole_writes_take_effect_and_a_new_weight_unties():
    model, tokens = mm.torch.optimize(language_model("llama")), torch.arange(9)
    head, table, x = model.lm_head, model.model.embed_tokens, torch.randn(2, 64)
    first, second, third = torch.randn(3, 99, 64)
    head.weight.data.copy_(first)
    assert torch.equal(table(tokens), first[:9])
    head.weight.data = second
    assert torch.equal(table(tokens), second[:9])
    for new in (third, nn.Parameter(first)):
        head.weight = new
        assert_near(head(x), x @ new.T)
        assert torch.equal(torch.from_numpy(head.packed.unpack().T), new)
        assert torch.equal(table(tokens), second[:9])
    new.add_(1)
    assert_near(head(x), x @ new.T)
    layer = mm.torch.optimize(nn.Linear(64, 3))
    for change in (
        lambda: setattr(layer.bias, "data", torch.arange(3.0)),
        lambda: layer.bias.add_(1),
        lambda: setattr(layer.bias, "data", layer.bias.data[:1].expand(3)),
    ):
        layer(x)
        change()
        assert_near(layer(x), x @ layer.weight.clone().T + layer.bias)


@pytest.mark.parametrize("backend", [None, "matmill"])
@torch.no_grad()
def test_the_callers_tensors_stay_ordinary(backend):
    layer, plain, x = mm.torch.optimize(nn.Linear(4, 3)), nn.Linear(4, 3), torch.randn(5, 4)
    y = (torch.compile(layer, backend=backend) if backend else layer)(x)
    plain.weight.data, plain.bias.data = layer.weight.data, layer.bias.data
    assert_near(plain(x), y)
    assert torch.equal(x.clone().ravel(), x.resize_(100)[:20])


@pytest.mark.parametrize("through_data", [True, False])
@torch.no_grad()
def test_data_that_was_taken_earlier_has_the_new_values(through_data):
    layer, plain = mm.torch.optimize(nn.Linear(4, 3)), nn.Linear(4, 3)
    data = layer.weight.data
    (data if through_data else layer.weight).copy_(torch.ones(3, 4))
    plain.weight.data = data
    assert torch.equal(plain.weight, torch.ones(3, 4))


@torch.no_grad()
def test_function_transforms():
    plain, x = nn.Linear(4, 3), torch.randn(5, 4)
    layer, other = mm.torch.optimize(copy.deepcopy(plain)), nn.Linear(4, 3)
    assert_near(torch.func.functional_call(layer, dict(other.named_parameters()), x), other(x))
    assert_near(layer(x), plain(x))
    assert_near(torch.vmap(layer)(x), plain(x))
    assert_near(torch.func.jvp(layer, (x,), (x,))[1], x @ plain.weight.T)
    assert_near(torch.func.jacrev(layer)(x[0]), plain.weight.data)
    with torch.autograd.forward_ad.dual_level():
        dual = layer(torch.autograd.forward_ad.make_dual(x, x))
        assert_near(torch.autograd.forward_ad.unpack_dual(dual).tangent, x @ plain.weight.T)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
def test_captures_follow_their_input_or_raise(tmp_path):
    model, (x, y) = mm.torch.optimize(small_model()), torch.randn(2, 1, 16, 9, 9)
    with pytest.raises(RuntimeError, match="cannot record a packed weight"):
        torch.jit.trace(model, x)
    with pytest.raises(RuntimeError, match="packed weight"):
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=False)
    assert_near(torch.fx.symbolic_trace(model)(y), model(y))
    assert_near(torch.fx.experimental.proxy_tensor.make_fx(model)(x)(y), model(y))
    exported = torch.export.export(model.requires_grad_(False), (x,))
    assert_near(exported.run_decompositions().module()(y), model(y))
    torch.export.save(exported, tmp_path / "model.pt2")
    torch.save((y, model(y)), tmp_path / "case.pt")
    code = f"""
        import torch
        other = mm.torch.optimize(torch.nn.Linear(25, 64))
        y, expected = torch.load({str(tmp_path / "case.pt")!r})
        result = torch.export.load({str(tmp_path / "model.pt2")!r}).module()(y)
        print(torch.allclose(result, expected, atol=1e-6))
    """
    assert run_python(code).split()[-1] == "True"


@torch.no_grad()
def test_autocast_and_conversions():
    plain, x = small_model(), torch.randn(3, 16, 9, 9)
    model = mm.torch.optimize(copy.deepcopy(plain))
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(model(x), plain(x), 2e-2)
    rounded = model[3].weight.bfloat16()
    assert torch.equal(rounded.add_(0).float(), plain[3].weight.bfloat16().float())
    image = x.contiguous(memory_format=torch.channels_last)
    assert model[0](image).stride() == plain[0](image).stride()
    assert_near(model(image), plain(x))


class Unpacking(torch.utils._python_dispatch.TorchDispatchMode):
    """Fails if a packed weight is unpacked."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if types:
            return NotImplemented
        assert operator.name() != "matmill::unpack"
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_experts(implementation, mode):
    model, prompt = language_model("mixtral", num_local_experts=4), torch.tensor([[5, 8, 13, 21]])
    model.set_experts_implementation(implementation)
    with mode():
        expected = model(prompt).logits
        mm.torch.optimize(model)
        assert "PackedTensor" in repr(model.model.layers[0].mlp.experts.down_proj)
        with Unpacking():
            assert_near(model(prompt).logits, expected)


@pytest.mark.parametrize("options", [{}, {"kdim": 24, "vdim": 24}, {"batch_first": True}])
@torch.no_grad()
def test_the_projections_of_multihead_attention(options):
    layer, q = nn.MultiheadAttention(40, 4, **options).eval(), torch.randn(3, 3, 40)
    k, v = torch.randn(2, 3, 3, options.get("kdim", 40))
    calls = [(q, k, v), (q, k, k)] + [(q, q, q)] * ("kdim" not in options)
    expected = [layer(*call)[0] for call in calls]
    mm.torch.optimize(layer)
    assert not [x for x in layer.parameters() if type(x) is nn.Parameter and x.ndim > 1]
    with Unpacking():
        for call, result in zip(calls, expected, strict=True):
            assert_near(layer(*call)[0], result)


def test_what_stays_unpacked_is_reported_once():
    class Scaled(nn.Linear):
        pass

    with pytest.warns(
        UserWarning, match=r"33% of the weights stay unpacked.*'1\.weight'"
    ) as caught:
        mm.torch.optimize(nn.Sequential(nn.Linear(8, 16), Scaled(16, 2), Scaled(2, 16)))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        mm.torch.optimize(language_model("llama", tie_word_embeddings=False))


@pytest.mark.parametrize(("format", "scorer"), [("q4_0", "q8_0"), ("int8", "f16")])
@pytest.mark.parametrize("tied", [True, False])
def test_formats(tied, format, scorer):
    model = language_model("llama", tie_word_embeddings=tied)
    mm.torch.optimize(model, format, activations="int8")
    inner = model.model.layers[0].mlp.up_proj
    assert (inner.packed.format, model.lm_head.packed.format) == (format, scorer)
    mm.torch.optimize(model, lambda name, module: "q5_0")
    assert (inner.packed.format, model.lm_head.packed.format) == ("q5_0", "q5_0")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    with pytest.warns(UserWarning, match="stay in q5_0"):
        mm.torch.optimize(model, activations="exact")
    assert (inner.packed.format, inner.packed.activations) == ("q5_0", "exact")
    assert mm.torch.optimize(small_model())[0].packed.algorithm == "auto"


PROSE = """The city council met on Tuesday to discuss the new budget, which includes more money for
schools and roads. Many residents said they were worried about higher taxes, but the mayor promised
that the plan would not raise them. The quick growth of the town has put pressure on housing, and
several new apartment buildings are planned for next year. Scientists have discovered a new species
of frog in the rainforest of Brazil. The small animal lives in the leaves of tall trees and rarely
comes down to the ground. It feeds on ants at night, and lays its eggs in the water that collects in
the hollows of branches. The team hopes to return in the spring, to count how many are left."""


@torch.no_grad()
def test_gpt2_keeps_its_perplexity_in_int8_without_an_example():
    transformers, name = pytest.importorskip("transformers"), "openai-community/gpt2"
    downloaded(name, "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(" ".join(PROSE.split()), return_tensors="pt").input_ids
    exact = model(tokens, labels=tokens).loss.exp()
    mm.torch.optimize(model, "int8")
    assert {block.mlp.c_proj.packed.activations for block in model.transformer.h} == {"int8"}
    assert model(tokens, labels=tokens).loss.exp() < 1.06 * exact


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"input": x}])
def test_an_example_makes_only_the_layers_with_outliers_safer(wrap):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(32, 64)
    x[:, :8], model[0].weight.data[:, :8] = 1000, 0  # Too many for a row to set aside.
    expected = model(x)
    mm.torch.optimize(model, "int8", example=wrap(x))
    assert (model[0].packed.activations, model[1].packed.activations) == ("exact", "int8")
    assert model.training
    assert_near(model(x), expected, 2e-2)


def test_an_example_reaches_the_projections_of_attention():
    layer, x = nn.MultiheadAttention(64, 4, batch_first=True), torch.randn(2, 16, 64)
    x[..., :8], layer.in_proj_weight.data[:, :8] = 1000, 0
    expected = layer(x, x, x)[0]
    assert_near(mm.torch.optimize(layer, "int8", example=(x, x, x))(x, x, x)[0], expected, 3e-2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and each thread's CPU clock")
def test_openmps_threads_do_the_work_except_in_a_forked_child():
    code = """
        import os, time, threading, torch
        torch.set_num_threads(2)
        layer, x = mm.torch.optimize(torch.nn.Linear(900, 900)), torch.ones(900, 900)
        first = layer(x).detach().numpy()
        (worker,) = [thread for thread in threading.enumerate() if "matmill" in thread.name]
        time.sleep(0.1)
        before = time.clock_gettime(time.pthread_getcpuclockid(worker.ident))
        assert all((layer(x).detach().numpy() == first).all() for _ in range(9))
        print(time.clock_gettime(time.pthread_getcpuclockid(worker.ident)) - before)
        if not os.fork():
            os._exit(int((layer(x).detach().numpy() != first).any()))
        print(os.wait()[1])
    """
    assert run_python(code, MATMILL_NUM_THREADS="2").split() == ["0.0", "0"]
