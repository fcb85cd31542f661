"""Sentence embeddings with all-MiniLM-L6-v2, in NumPy with matmill's fused products.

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
LAYERS, HEADS = 6, 12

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


def numpy_gelu(x):
    """NumPy has no erf, so this is formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.23164189 * np.abs(x))
    series = t * (
        0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    )
    return np.maximum(x, 0) - 0.5 * np.abs(x) * series * np.exp(-0.5 * x * x)


def linear(x, w, bias, residual=None):
    y = x @ w + bias
    return y if residual is None else y + residual


def feed_forward(x, w1, b1, w2, b2, gelu):
    return gelu(x @ w1 + b1) @ w2 + b2 + x


def attention_scores(query, key, mask):
    return query @ key.mT * query.shape[-1] ** -0.5 + (mask - 1) * 1e9


class Encoder:
    """BERT with mean pooling. With `format="numpy"` nothing is packed or fused."""

    def __init__(self, format="f32"):
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
        self.matmul, self.gelu = (
            (np.matmul, numpy_gelu) if format == "numpy" else (mm.matmul, mm.gelu)
        )
        self.linear, self.feed_forward, self.scores = (
            function if format == "numpy" else mm.fuse(function)
            for function in (linear, feed_forward, attention_scores)
        )
        for name, weight in self.weights.items():
            if name.startswith("encoder.") and weight.ndim == 2:
                self.weights[name] = weight.T if format == "numpy" else mm.pack(weight.T, format)

    def __call__(self, sentences):
        """One vector of length 1 for each sentence."""
        encodings = self.tokenizer.encode_batch(sentences)
        tokens = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings], np.float32)
        x = (
            self.weights["embeddings.word_embeddings.weight"][tokens]
            + self.weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
            + self.weights["embeddings.token_type_embeddings.weight"][0]
        )
        x = self.normalize(x.reshape(tokens.size, -1), "embeddings")
        for number in range(LAYERS):
            layer = f"encoder.layer.{number}"
            x = self.attend(x, mask, f"{layer}.attention")
            x = self.normalize(x, f"{layer}.attention.output")
            weights = *self.pair(f"{layer}.intermediate.dense"), *self.pair(f"{layer}.output.dense")
            x = self.normalize(self.feed_forward(x, *weights, self.gelu), f"{layer}.output")
        pooled = (x.reshape(*tokens.shape, -1) * mask[..., None]).sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    def attend(self, x, mask, name):
        query, key, value = (
            self.linear(x, *self.pair(f"{name}.self.{part}"))
            .reshape(*mask.shape, HEADS, -1)
            .swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        scores = self.scores(query, key, mask[:, None, None])
        scores = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = self.matmul(scores / scores.sum(axis=-1, keepdims=True), value)
        mixed = mixed.swapaxes(1, 2).reshape(x.shape)
        return self.linear(mixed, *self.pair(f"{name}.output.dense"), x)

    def normalize(self, x, name):
        gain, bias = self.pair(f"{name}.LayerNorm")
        x = x - x.mean(axis=-1, keepdims=True)
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-12) * gain + bias

    def pair(self, name):
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]


def milliseconds(encoder, sentences):
    time.sleep(0.2)  # Lets the other library's workers stop spinning.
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

    ours, plain = Encoder(arguments.format), Encoder("numpy")
    sentences = [arguments.query, *SENTENCES]
    query, *vectors = ours(sentences)
    print(f"Nearest to {arguments.query!r}:")
    for similarity, sentence in sorted(zip(vectors @ query, SENTENCES, strict=True))[:-4:-1]:
        print(f"  {similarity:.2f}  {sentence}")
    for batch in (sentences[:1], sentences):
        fast, slow = milliseconds(ours, batch), milliseconds(plain, batch)
        print(
            f"{len(batch)} at once: matmill {fast:.1f} ms, NumPy {slow:.1f} ms ({slow / fast:.1f}x)"
        )


if __name__ == "__main__":
    main()
