"""Sentence embeddings with all-MiniLM-L6-v2. All after the tokenizer is one native call.

    python examples/embed.py ["a sentence to search for"] [--format int8]

The first run downloads the model (90 MB) from huggingface.co.
"""

import argparse
import time

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import matmill as mm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
HEADS, EPS = 12, 1e-12
PARTS = [
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
]

SENTENCES = [
    "The cat sleeps on the warm windowsill.",
    "A kitten is napping in the sun.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing more expensive.",
    "Knead the dough and let it rest for an hour.",
    "Bread needs time to rise before baking.",
    "The compiler keeps the inner loop in registers.",
    "Fast code avoids trips to main memory.",
]


class Encoder:
    """BERT with mean pooling. It spends nothing on padding."""

    def __init__(self, format="f32", model=MODEL, activations=None):
        self.tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
        self.tokenizer.enable_padding()
        file = load_file(hf_hub_download(model, "model.safetensors"))

        def pair(name):
            weight = file[f"{name}.weight"]
            weight = (
                mm.pack(weight.T, format, activations=activations) if weight.ndim > 1 else weight
            )
            return weight, file[f"{name}.bias"]

        self.words, places, kinds = (
            file[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        self.places, self.norm = places + kinds[0], pair("embeddings.LayerNorm")
        count = sum(name.endswith("query.bias") for name in file)
        self.layers = [[pair(f"encoder.layer.{n}.{part}") for part in PARTS] for n in range(count)]

    def __call__(self, sentences):
        """One vector of length 1 for each sentence."""
        encodings = self.tokenizer.encode_batch(sentences)
        tokens = np.array([encoding.ids for encoding in encodings])
        return self.encode(tokens, np.array([encoding.attention_mask for encoding in encodings]))

    def encode(self, tokens, mask):
        """The mask is 1 for a sentence's tokens, and 0 for the padding after them."""
        owners, places = mask.nonzero()
        return self.encode_real(tokens[owners, places], places, owners, mask.sum(axis=1))

    @mm.fuse(strict=True)
    def encode_real(self, tokens, places, owners, lengths):
        """The sentences lie one after another. Each token has a place in the one that owns it."""
        x = mm.layer_norm(self.words[tokens] + self.places[places], *self.norm, EPS)
        for query, key, value, output, norm1, up, down, norm2 in self.layers:
            q, k, v = (
                linear(x, *part).reshape(len(x), HEADS, -1).swapaxes(0, 1)
                for part in (query, key, value)
            )
            narrowing = query[0].activations
            mixed = mm.attention(q, k, v, lengths=lengths, ragged=True, activations=narrowing)
            x = mm.layer_norm(
                linear(mixed.swapaxes(0, 1).reshape(x.shape), *output) + x, *norm1, EPS
            )
            x = mm.layer_norm(linear(mm.gelu(linear(x, *up)), *down) + x, *norm2, EPS)
        pooled = np.zeros((len(lengths), x.shape[1]), x.dtype)
        np.add.at(pooled, owners, x)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def linear(x, weight, bias):
    return x @ weight + bias


def milliseconds(encoder, sentences):
    times = []
    for _ in range(15):
        start = time.perf_counter()
        encoder(sentences)
        times.append(time.perf_counter() - start)
    return np.median(times) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", nargs="?", default="Where is my pet dozing?")
    parser.add_argument("--format", default="f32", help="how to pack the weights (default: f32)")
    arguments = parser.parse_args()

    encoder = Encoder(arguments.format)
    sentences = [arguments.query, *SENTENCES]
    query, *vectors = encoder(sentences)
    print(f"Nearest to {arguments.query!r}:")
    for similarity, sentence in sorted(zip(vectors @ query, SENTENCES, strict=True))[:-4:-1]:
        print(f"  {similarity:.2f}  {sentence}")
    for batch in (sentences[:1], sentences):
        print(f"{len(batch)} at once: {milliseconds(encoder, batch):.1f} ms")


if __name__ == "__main__":
    main()
