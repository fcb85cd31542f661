"""The example, with the real weights, against `transformers`."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from support import downloaded

EXAMPLE = Path(__file__).parent.parent / "examples" / "embed.py"


@pytest.fixture(scope="module")
def embed():
    example = runpy.run_path(str(EXAMPLE))
    downloaded(example["MODEL"], "model.safetensors")
    return example


@pytest.fixture(scope="module")
def reference(embed):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(embed["MODEL"])
    tokens = tokenizer(embed["SENTENCES"], padding=True, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(embed["MODEL"])(**tokens).last_hidden_state
    pooled = (states * tokens["attention_mask"][..., None]).sum(1).detach().numpy()
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("format", "cosine"),
    [("numpy", 0.9999), ("f32", 0.9999), ("f16", 0.9999), ("bf16", 0.999), ("int8", 0.99)],
)
def test_embeddings_match_transformers(embed, reference, format, cosine):
    vectors = embed["Encoder"](format)(embed["SENTENCES"])
    assert (vectors * reference).sum(axis=1).min() >= cosine


def test_the_program_finds_the_nearest_sentence(embed, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["embed.py", "Loans cost more now."])
    embed["main"]()
    assert "borrowing" in capsys.readouterr().out.splitlines()[1]
