"""`matmill.torch.load` of what `transformers` and the quantizers' own packages write."""

import json
import warnings
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support import downloaded
from torch_models import SIZES, assert_near, language_model, model_of, torch, transformers

import matmill as mm
from matmill.cli.main import main

PROMPT = torch.tensor([[5, 8, 13, 21, 34]])
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
WIDE |= {"tie_word_embeddings": False}
EXPERTS = {"num_local_experts": 11, "num_experts_per_tok": 2}


@pytest.fixture(autouse=True)
def _for_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def loaded_like(model, path):
    with torch.device("meta"):
        empty = type(model)(model.config).eval()
    return mm.torch.load(empty, path)


def assert_same_weights(model, expected):
    ours = model.state_dict()
    assert ours.keys() == expected.keys()
    assert [name for name, x in expected.items() if not torch.equal(ours[name], x)] == []


def is_packed(parameter):
    return type(parameter) is mm.torch.tensors.PackedTensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: model_of("vit", **SIZES),
        lambda: model_of("dinov2", **SIZES),
        lambda: language_model("mixtral", **EXPERTS),
        lambda: language_model("qwen3_moe", num_experts=11, moe_intermediate_size=32),
    ],
    ids=["vit", "dinov2", "mixtral", "qwen3_moe"],
)
def test_names_that_transformers_changes(tmp_path, make):
    (model := make()).save_pretrained(tmp_path)
    assert not load_file(tmp_path / "model.safetensors").keys() <= model.state_dict().keys()
    assert_same_weights(loaded_like(model, tmp_path), model.state_dict())
    main(["pack", str(tmp_path), str(tmp_path / "packed")])
    assert_same_weights(packed := loaded_like(model, tmp_path / "packed"), model.state_dict())
    assert all(is_packed(x) for name, x in packed.named_parameters() if ".experts." in name)


@pytest.mark.parametrize("format", ["int8", "q4_0"])
def test_packed_experts_are_stacked_as_they_are(tmp_path, format):
    (model := language_model("mixtral", **EXPERTS)).save_pretrained(tmp_path)
    main(["pack", str(tmp_path), str(tmp_path / "packed"), "--format", format])
    experts, file = (
        loaded_like(model, tmp_path / "packed").model.layers[1].mlp.experts,
        mm.load(tmp_path / "packed"),
    )
    parts = (file[f"model.layers.1.block_sparse_moe.experts.10.w{i}.weight"] for i in (1, 3))
    assert experts.gate_up_proj._weight.packed[10].tobytes() == mm.concatenate(parts).tobytes()


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "facebook/wav2vec2-base-960h"])
def test_published_checkpoints_with_old_names(name):
    folder, _ = (Path(downloaded(name, x)).parent for x in ("config.json", "model.safetensors"))
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = kind.from_pretrained(folder)
    with warnings.catch_warnings(action="ignore"):  # BERT's has heads for other tasks.
        ours = loaded_like(model, folder)
    unset = {x: y for x, y in ours.state_dict().items() if x.endswith("masked_spec_embed")}
    assert_same_weights(ours, model.state_dict() | unset)


def assert_imported(model, folder, expected):
    """Directly, and by way of `matmill pack`."""
    main(["pack", str(folder), str(folder / "packed"), "--include", "*_proj*"])
    for path in (folder, folder / "packed"):
        ours = loaded_like(model, path)
        assert_same_weights(ours, model.state_dict() | expected)
        assert all(is_packed(ours.get_parameter(name)) for name in expected)
    assert expected


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8"])
def test_compressed_tensors(tmp_path, scheme):
    library = pytest.importorskip("compressed_tensors")
    quantization, model = library.quantization, language_model("llama", **WIDE)
    plain, expected = type(model)(model.config), {}
    plain.load_state_dict(model.state_dict())
    options = {"config_groups": {scheme: ["Linear"]}, "quantization_status": "frozen"}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(**options, ignore=["lm_head"])
    )
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.uniform_(0.002, 0.01)
            if (points := getattr(layer, "weight_zero_point", None)) is not None:
                points.random_(-8, 8) if "ASYM" in scheme else points.zero_()
            given = layer.weight, layer.weight_scale, points, layer.quantization_scheme.weights
            expected[f"{name}.weight"] = quantization.fake_quantize(*given)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_imported(plain, tmp_path, expected)


@pytest.mark.parametrize(
    ("format", "is_symmetric"),
    [
        ("auto_round", True),
        ("auto_round:gptqmodel", False),
        ("auto_gptq", True),
        ("auto_round", False),
    ],
)
def test_auto_round(tmp_path, format, is_symmetric):
    library, model = pytest.importorskip("auto_round"), language_model("llama", **WIDE)
    original = {name: x.clone() for name, x in model.state_dict().items()}
    plain = type(model)(type(model.config)(**model.config.to_dict()))
    words = Path(downloaded("google-bert/bert-base-uncased", "tokenizer.json"))
    options = {"bits": 4, "group_size": 32, "sym": is_symmetric, "iters": 0, "device_map": "cpu"}
    options["layer_config"] = {"model.layers.0.mlp.up_proj": {"bits": 8}} if is_symmetric else None
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(words))
    rounding = library.AutoRound(model, tokenizer, disable_opt_rtn=True, **options)
    rounding.quantize_and_save(str(tmp_path), format=format)
    (config,) = tmp_path.rglob("config.json")
    ours = loaded_like(plain, config.parent).state_dict()
    stored = load_file(config.parent / "model.safetensors")
    layers = [name.removesuffix(".scales") for name in stored if name.endswith(".scales")]
    assert len(layers) == 7
    for name in layers:  # A wrong zero point or order would be off by a whole step, or more.
        steps = stored[f"{name}.scales"].float().abs().repeat_interleave(32, 0).T
        errors = (ours[f"{name}.weight"] - original[f"{name}.weight"]).abs() / steps
        assert errors.mean() < 0.3
        assert errors.max() < 2  # It rounds in bfloat16 first, which 8 bits can tell.


def test_gpt_oss(tmp_path):
    options = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_local_experts": 3}
    model = language_model("gpt_oss", num_experts_per_tok=2, tie_word_embeddings=False, **options)
    tensors, expected = dict(model.state_dict()), {}
    for name in [x for x in tensors if x.endswith(("gate_up_proj", "down_proj"))]:
        experts, k, n = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decode = transformers.integrations.mxfp4.convert_moe_packed_tensors
        expected[name] = decode(blocks, scales, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    settings = transformers.Mxfp4Config().to_dict()
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    assert_imported(model, tmp_path, expected)
    model.load_state_dict(expected, strict=False)
    assert_near(loaded_like(model, tmp_path)(PROMPT).logits, model(PROMPT).logits, 0.02)
