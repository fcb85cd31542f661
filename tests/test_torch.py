"""An optimized model computes the same, and stays a model."""

import copy
import gc
import pickle
import sys
import weakref

import pytest
from support import run_python

import matmill as mm

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def small_model():
    layers = [nn.Conv2d(16, 32, 3, 2, 1), nn.Flatten(2), nn.Conv1d(32, 40, 5, padding="same")]
    return nn.Sequential(*layers, nn.Linear(25, 64), nn.GELU(), nn.Linear(64, 10, bias=False))


def language_model(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=96, **sizes, **tokens)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_near(result, expected, error=1e-5):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert (result - expected).float().norm() <= error * expected.float().norm()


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
    model.load_state_dict(other.state_dict())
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
    assert not [name for name, p in model.named_parameters() if p.ndim > 1 and "wpe" not in name]
    for each in (model, copy.deepcopy(model)):
        assert each.get_input_embeddings().packed is each.get_output_embeddings().packed
    assert torch.equal(model.generate(prompt, max_new_tokens=6, do_sample=False), text)
    model.save_pretrained(tmp_path)
    assert_near(type(model).from_pretrained(tmp_path)(prompt).logits, logits)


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
