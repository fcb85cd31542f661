"""Tiny models of `transformers` with random weights, and inputs for them."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCABULARY = 99
SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def model_of(kind, auto="AutoModel", **options):
    config = transformers.AutoConfig.for_model(kind, **options)
    return getattr(transformers, auto).from_config(config).eval()


def language_model(kind, **options):
    options = {**SIZES, **TOKENS, "num_key_value_heads": 2, "tie_word_embeddings": True} | options
    return model_of(kind, "AutoModelForCausalLM", **options)


def sentences(count, length):
    """The last is padded."""
    mask = torch.ones(count, length, dtype=torch.long)
    mask[-1, length // 2 :] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (count, length)), "attention_mask": mask}


def assert_near(result, expected, error=1e-5):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert (result - expected).float().norm() <= error * expected.float().norm()
