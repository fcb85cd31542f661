"""Tiny models of each family give the tokens of `transformers`, or are refused by name."""

import functools

import numpy as np
import pytest

pytest.importorskip("transformers")

import torch
import transformers
from language_models import IN_GGUF, SETTINGS, VOCABULARY, greedy, network, write_gguf

import matmill as mm
from matmill.llm.decoder import Span

PROMPTS = [np.random.default_rng(n).integers(VOCABULARY, size=n).tolist() for n in (1, 13)]


def logits_of(model, prompt):
    return model._scheduler.decoder.scores([Span(prompt, 0, [0], 1)]).logits[0]


def assert_like(model, reference):
    answers = model.generate(PROMPTS, 12, temperature=0)
    assert [x.tokens for x in answers] == [greedy(reference, x, 12) for x in PROMPTS]
    with torch.no_grad():
        expected = reference(torch.tensor(PROMPTS[1:])).logits[0, -1]
    np.testing.assert_allclose(logits_of(model, PROMPTS[1]), expected, atol=2e-4)


def formats_in(model):
    weights = model._converted.contents.weights
    return {
        x.format or x.dtype.name for x in weights if isinstance(x, mm.Packed) and x.shape[-1] > 4
    }


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_folder_gives_the_greedy_tokens(kind, tmp_path):
    (reference := network(kind)).save_pretrained(tmp_path)
    assert_like(mm.llm.load(tmp_path, cache="f32"), reference)


@pytest.mark.parametrize("kind", IN_GGUF)
def test_a_gguf_gives_the_greedy_tokens(kind, tmp_path):
    path = write_gguf(reference := network(kind), tmp_path / "model.gguf")
    assert_like(mm.llm.load(path, cache="f32"), reference)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_a_gguf_keeps_its_blocks(kind, tmp_path):
    model = mm.llm.load(write_gguf(reference := network(kind), tmp_path / "model.gguf", "Q4_0"))
    assert formats_in(model) == {"q4_0"}
    with torch.no_grad():
        expected = reference(torch.tensor(PROMPTS[1:])).logits[0, -1].numpy()
    assert (logits_of(model, PROMPTS[1]) - expected).std() < 0.1 * expected.std()


@pytest.mark.parametrize(
    ("format", "expected"),
    [(None, {"bfloat16"}), ("q4_0", {"q4_0", "q8_0"}), ("int8", {"int8", "f16"})],
)
def test_a_format_spares_the_vocabulary(format, expected, tmp_path):
    network("mixtral").bfloat16().save_pretrained(tmp_path)
    assert formats_in(mm.llm.load(tmp_path, format)) == expected


_SMALL = {"intermediate_size": 64, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("mamba", {}, "MambaForCausalLM: it has (recurrent )?layers"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "Lfm2ForCausalLM.*conv"),
        ("bloom", {}, "BloomForCausalLM"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "Gemma3ForCausalLM"),
    ],
    ids=lambda x: x if type(x) is str and x.islower() else "",
)
def test_a_model_that_cannot_work_is_refused_by_name(kind, settings, message, tmp_path):
    network(kind, **_SMALL, **settings).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        mm.llm.load(tmp_path)


def test_an_encoder_is_refused(tmp_path):
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="BertForMaskedLM: it is no causal language model"):
        mm.llm.load(tmp_path)


def test_an_argument_of_attention_that_is_not_known_raises(tmp_path, monkeypatch):
    network("llama").save_pretrained(tmp_path)
    kind = transformers.models.llama.modeling_llama.LlamaAttention
    monkeypatch.setattr(kind, "forward", functools.partialmethod(kind.forward, slopes=2.0))
    with pytest.raises(ValueError, match="its attention takes slopes"):
        mm.llm.load(tmp_path)


def test_tokens_that_mix_outside_attention_are_found_out(tmp_path, monkeypatch):
    network("llama").save_pretrained(tmp_path)
    kind = transformers.models.llama.modeling_llama.LlamaRMSNorm
    monkeypatch.setattr(kind, "forward", lambda _, x: x.cumsum(1))
    with pytest.raises(ValueError, match="affect each other outside attention"):
        mm.llm.load(tmp_path)


def test_longrope_refuses_a_context_at_which_the_batch_would_decide(tmp_path):
    network("phi3").save_pretrained(tmp_path)
    assert mm.llm.load(tmp_path).context == 256
    with pytest.raises(ValueError, match="context is 257, but this model takes 1 to 256"):
        mm.llm.load(tmp_path, context=257)


def test_a_setting_of_a_gguf_that_is_not_known_raises(tmp_path):
    path = write_gguf(network("llama"), tmp_path / "model.gguf", **{"attention.clamp_kqv": 8.0})
    with pytest.raises(ValueError, match=r"attention\.clamp_kqv"):
        mm.llm.load(path)


def test_a_tensor_of_a_gguf_that_is_not_known_raises(tmp_path):
    (reference := network("qwen2")).lm_head.bias = torch.nn.Parameter(torch.ones(VOCABULARY))
    with pytest.raises(ValueError, match=r"no place for 'output\.bias'"):
        mm.llm.load(write_gguf(reference, tmp_path / "model.gguf"))


def test_a_model_that_also_sees_images(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    text = network("gemma3_text")
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=sizes)
    reference = transformers.Gemma3ForConditionalGeneration(config).eval()
    reference.model.language_model.load_state_dict(text.model.state_dict())
    reference.save_pretrained(tmp_path)
    assert_like(mm.llm.load(tmp_path, cache="f32"), reference)
