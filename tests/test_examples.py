"""The examples, with the real weights."""

import runpy
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import downloaded

from matmill.cli.main import main

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(scope="module")
def embed():
    example = runpy.run_path(str(EXAMPLES / "embed.py"))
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
    [("f32", 0.9999), ("f16", 0.9999), ("bf16", 0.999), ("int8", 0.99)],
)
def test_embeddings_match_transformers(embed, reference, format, cosine):
    vectors = embed["Encoder"](format)(embed["SENTENCES"])
    assert (vectors * reference).sum(axis=1).min() >= cosine


@pytest.fixture(scope="module")
def exported(embed, tmp_path_factory):
    pytest.importorskip("transformers")
    main(["export", embed["MODEL"], str(path := tmp_path_factory.mktemp("minilm") / "program")])
    return path


@pytest.mark.parametrize("options", [[], ["--dask"]], ids=["multiprocessing", "dask"])
def test_a_corpus_is_embedded_on_workers(embed, reference, exported, tmp_path, options):
    (tmp_path / "corpus").write_text("\r\n".join(embed["SENTENCES"] * 9), "utf-8-sig", newline="")
    command = [EXAMPLES / "corpus.py", exported, "corpus", "vectors.npy", "--workers", "2"]
    subprocess.run([sys.executable, *command, *options], cwd=tmp_path, check=True)
    vectors = np.load(tmp_path / "vectors.npy")
    np.testing.assert_allclose(vectors, np.tile(reference, (9, 1)), atol=1e-5)


def test_the_program_finds_the_nearest_sentence(embed, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["embed.py", "Loans cost more now."])
    embed["main"]()
    assert "borrowing" in capsys.readouterr().out.splitlines()[1]


@pytest.mark.parametrize(
    ("format", "algorithm", "error"),
    [(None, "auto", 1e-5), (None, "direct", 1e-5), ("f16", "direct", 3e-3), ("int8", "auto", 0.1)],
)
def test_resnet_matches_pytorch(rng, format, algorithm, error):
    pytest.importorskip("transformers")
    torch, example = pytest.importorskip("torch"), runpy.run_path(str(EXAMPLES / "classify.py"))
    peer = runpy.run_path(str(EXAMPLES.parent / "benchmarks" / "networks.py"))["ResNet"]
    images = rng.standard_normal((2, 3, 224, 160), np.float32)
    downloaded(example["MODEL"], "model.safetensors")
    expected = peer(example["MODEL"])(torch.from_numpy(images)).numpy()
    logits = example["ResNet"](format, algorithm)(images)
    assert abs(logits - expected).max() <= error * np.ptp(expected)


def test_classification(monkeypatch, capsys):
    example = runpy.run_path(str(EXAMPLES / "classify.py"))
    downloaded(example["MODEL"], "model.safetensors")
    monkeypatch.setattr("sys.argv", ["classify.py"])
    example["main"]()
    assert capsys.readouterr().out.count("ImageNet's class") == 5


@pytest.fixture(scope="module")
def write_gguf():
    example = runpy.run_path(str(EXAMPLES / "write_gguf.py"))
    downloaded(example["MODEL"], "model.safetensors")
    return example["write_gguf"]


@pytest.fixture(scope="module")
def llama():
    return runpy.run_path(str(EXAMPLES / "llama.py"))


@pytest.fixture(scope="module")
def text_and_logits(llama, write_gguf):
    transformers = pytest.importorskip("transformers")
    text = llama["CHAT"].format("Name three colours.") + "Three colours are red, green and blue."
    ids = transformers.AutoTokenizer.from_pretrained(llama["TOKENIZER"])(text, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(llama["TOKENIZER"], dtype="float32")
    return ids.input_ids[0].numpy(), model(**ids).logits[0].detach().numpy()


@pytest.mark.parametrize(("format", "error"), [("f16", 0.002), ("q8_0", 0.06)])
def test_logits_match_transformers(llama, write_gguf, text_and_logits, tmp_path, format, error):
    write_gguf(tmp_path / "model.gguf", format)
    model, (tokens, expected) = llama["Llama"](tmp_path / "model.gguf", 64), text_and_logits
    pieces = np.split(np.arange(len(tokens)), [9, *range(14, len(tokens))])
    logits = np.array([model(tokens[positions], positions) for positions in pieces])
    expected = expected[[positions[-1] for positions in pieces]]
    assert (logits - expected).std() <= error * expected.std()


def test_the_llama_answers(llama, write_gguf, tmp_path, monkeypatch, capsys):
    write_gguf(path := str(tmp_path / "model.gguf"))
    monkeypatch.setattr("sys.argv", ["llama.py", path, "What is the capital of France?"])
    llama["main"]()
    assert "Paris" in capsys.readouterr().out


def test_a_llama_with_its_own_vocabulary_and_no_optional_key(llama, tmp_path, monkeypatch, capsys):
    """Its layer adds nothing, and each token's likeliest successor is the next in the list."""
    pytest.importorskip("tokenizers")
    tokens = ["<unk>", "<s>", "\u2581O", "n", "ce", "<0x21>", "</s>", "\u2581", "O"]
    writer, table = gguf.GGUFWriter(tmp_path / "story.gguf", "llama"), np.eye(9, 16, dtype="f4")
    writer.add_block_count(1)
    writer.add_embedding_length(16)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_eos_token_id(6)
    tensors = {
        "token_embd": table,
        "output": np.roll(table, 1, 0),
        "output_norm": np.ones(16, "f4"),
    }
    for part in llama["PARTS"]:
        tensors[f"blk.0.{part}"] = np.zeros(16 if "norm" in part else (16, 16), "f4")
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for text, expected in (([], "Once!"), (["O"], "nce!")):
        monkeypatch.setattr("sys.argv", ["llama.py", str(tmp_path / "story.gguf"), *text])
        llama["main"]()
        assert capsys.readouterr().out.splitlines()[0] == expected


def test_search():
    command = [sys.executable, EXAMPLES / "search.py", "--vectors", "50000"]
    output = subprocess.check_output(command, text=True)
    assert "Found 128 of 128 among 50000 vectors" in output


@pytest.mark.parametrize(("spread", "is_proven"), [(1, True), (3e-2, False)])
def test_search_is_exact(rng, spread, is_proven):
    """In a tight cluster, int8 cannot tell the vectors apart."""
    example = runpy.run_path(str(EXAMPLES / "search.py"))
    points = rng.standard_normal(48) + spread * rng.standard_normal((3020, 48))
    queries, vectors = np.split(points.astype("f4"), [20])
    index = example["make_index"](vectors)
    assert (example["among_candidates"](queries, index)[1] == is_proven).all()
    distances = np.linalg.norm(queries[:, None] - vectors.astype(float), axis=2)
    found = np.take_along_axis(distances, example["search"](queries, index), 1)
    np.testing.assert_allclose(found, np.sort(distances)[:, :10], rtol=1e-3)
