"""`matmill.torch.save` and `load`."""

import json
import pickle
from pathlib import Path

import gguf
import numpy as np
import pytest
from torch_models import SIZES, assert_near, language_model, model_of, torch

import matmill as mm
from matmill.cli.main import main

nn = torch.nn
PROMPT = torch.tensor([[5, 8, 13, 21, 34]])


@pytest.fixture(autouse=True)
def _for_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def on_meta(kind, **options):
    with torch.device("meta"):
        return language_model(kind, **options)


@pytest.mark.parametrize(
    ("kind", "format", "dtype"),
    [
        ("llama", "q4_0", torch.float32),
        ("gpt2", "int8", torch.float32),
        ("mixtral", "q8_0", torch.bfloat16),
    ],
)
def test_the_same_bits_at_the_packed_size(tmp_path, kind, format, dtype):
    model, path = language_model(kind, n_positions=16).to(dtype), tmp_path / "model.safetensors"
    mm.torch.save(mm.torch.optimize(model, format), path)
    assert path.stat().st_size < 1.4 * model.num_parameters()
    twin = on_meta(kind, n_positions=16)
    assert mm.torch.load(twin, path) is twin
    assert torch.equal(twin(PROMPT).logits, model(PROMPT).logits)
    assert twin.lm_head.weight is twin.get_input_embeddings().weight
    assert not twin.lm_head.packed._bytes.flags.owndata
    assert torch.equal(pickle.loads(pickle.dumps(twin))(PROMPT).logits, model(PROMPT).logits)


def convolutional():
    layers = nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3, groups=32)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 6)).eval()


def test_convolutions_and_buffers(tmp_path):
    model, x = convolutional(), torch.randn(2, 16, 5, 5)
    model[1].running_mean.normal_()
    mm.torch.save(torch.compile(mm.torch.optimize(model, "int8"), backend="eager"), tmp_path / "m")
    assert torch.equal(mm.torch.load(convolutional(), tmp_path / "m")(x), model(x))


def test_a_file_of_this_release():
    """It has the integers that `torch.arange(size) % 7 - 3` gives for each tensor."""
    model = nn.Sequential(nn.Conv1d(2, 2, 3, groups=2), nn.Embedding(5, 3), nn.Linear(3, 5))
    mm.torch.load(model, Path(__file__).parents[1] / "data" / "torch.safetensors")
    assert model[1].weight is model[2].weight
    for x in model.parameters():
        assert torch.equal(x.ravel(), torch.arange(x.numel()) % 7 - 3.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_hidden_layers": 3}, r"lacks 'model\.layers\.2\.self_attn\.q_proj\.weight'"),
        ({"num_hidden_layers": 1}, r"no place for 'model\.layers\.1\."),
        ({"intermediate_size": 32}, r"gate_proj\.weight' has shape \(96, 64\), not \(32, 64\)"),
    ],
)
def test_another_model_is_refused_and_unchanged(tmp_path, options, message):
    mm.torch.save(mm.torch.optimize(language_model("llama")), tmp_path / "m")
    model = on_meta("llama", **options)
    with pytest.raises(ValueError, match=message):
        mm.torch.load(model, tmp_path / "m")
    assert all(x.is_meta for x in (*model.parameters(), *model.buffers()))
    with pytest.raises(ValueError, match="meta device"):
        mm.torch.save(model, tmp_path / "m")


@pytest.mark.parametrize(
    "about",
    ["[", "{}", json.dumps({"aliases": {}, "packed": {"weight": ["conv", [3, 4], "float32"]}})],
)
def test_a_damaged_file(tmp_path, about):
    mm.save(tmp_path / "m", {"weight": mm.pack(np.ones((4, 3), "f4"))}, {"torch": about})
    with pytest.raises(ValueError, match="damaged"):
        mm.torch.load(nn.Linear(4, 3, bias=False), tmp_path / "m")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_files_from_matmill_pack(tmp_path, kind):
    make = (lambda: model_of(kind, **SIZES)) if kind == "bert" else lambda: language_model(kind)
    model = make()
    model.save_pretrained(tmp_path)
    assert not main(["pack", str(tmp_path / "model.safetensors"), str(tmp_path / "m.packed")])
    with torch.device("meta"):
        twin = make()
    assert_near(mm.torch.load(twin, tmp_path / "m.packed")(PROMPT)[0], model(PROMPT)[0])
    assert any(isinstance(layer, mm.torch.PackedLinear) for layer in twin.modules())


def write_gguf(path, model, architecture, format):
    """As llama.cpp's converter lays a model out. The model is given the rounded values."""
    config, type = model.config, gguf.GGMLQuantizationType[format]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    for name, x in model.named_parameters():
        own = type if x.ndim > 1 else gguf.GGMLQuantizationType.F32
        x.normal_(x.ndim == 1 and "norm" in name, 0.1)
        x.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), own), own)))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            x = x.reshape(-1, 2, 8, *x.shape[1:]).transpose(1, 2).reshape(x.shape)
        parts = {names.get_name(name, [".weight", ".bias"]): x}
        if ".experts." in name:
            kinds = name.rpartition(".")[2].split("_")[:-1]
            keys = [f"blk.{name.split('.')[2]}.ffn_{kind}_exps.weight" for kind in kinds]
            parts = dict(zip(keys, x.chunk(len(kinds), 1), strict=True))
        for key, part in parts.items():
            writer.add_tensor(key, gguf.quantize(part.contiguous().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("kind", "architecture", "format", "options"),
    [
        ("llama", "llama", "Q8_0", {"attention_bias": True}),
        ("llama", "llama", "F16", {"tie_word_embeddings": False}),
        ("mixtral", "llama", "Q4_0", {"num_local_experts": 2}),
        ("qwen2", "qwen2", "Q4_0", {}),
        ("qwen3", "qwen3", "Q8_0", {"head_dim": 16}),
    ],
)
def test_gguf(tmp_path, kind, architecture, format, options):
    model, paths = language_model(kind, **options), (tmp_path / "m.gguf", tmp_path / "m.packed")
    write_gguf(paths[0], model, architecture, format)
    assert not main(["pack", *map(str, paths)])
    for path in paths:
        twin = mm.torch.load(on_meta(kind, **options), path)
        assert twin.lm_head.packed.format == (None if format == "F16" else format.lower())
        for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
            assert torch.equal(ours, theirs)
        assert_near(twin(PROMPT).logits, model(PROMPT).logits, 5e-2)


def test_a_gguf_of_another_architecture(tmp_path):
    model = language_model("gemma", head_dim=16)
    write_gguf(tmp_path / "m.gguf", model, "gemma", "F32")
    with pytest.raises(ValueError, match="architecture 'gemma', but must be of llama"):
        mm.torch.load(model, tmp_path / "m.gguf")
