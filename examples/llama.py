"""Text from a Llama in a GGUF file. A whole pass through the model is one native call.

    python examples/llama.py MODEL.gguf ["some text"] [--tokens 60] [--tokenizer NAME]

A file with a SentencePiece vocabulary continues the text. For any other, the tokenizer is
downloaded from huggingface.co, and the text is put as a question in SmolLM2's chat format.
"""

import argparse
import time

import numpy as np

import matmill as mm

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
PARTS = "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_up ffn_down".split()


class Llama:
    def __init__(self, path, context=2048):
        file = mm.load(path)
        sizes = {key.removeprefix("llama."): value for key, value in file.metadata.items()}
        self.eps = sizes["attention.layer_norm_rms_epsilon"]
        usual_depth = sizes["embedding_length"] // sizes["attention.head_count"]
        self.depth = sizes.get("attention.key_length", usual_depth)
        self.table, self.norm = file["token_embd.weight"], file["output_norm.weight"]
        self.output = file.get("output.weight", self.table)
        self.layers = [
            [file[f"blk.{number}.{part}.weight"] for part in PARTS]
            for number in range(sizes["block_count"])
        ]
        # Each pair of neighbours in a head turns by an angle of its own for each position.
        if sizes.get("rope.scaling.type", "none") != "none":
            raise ValueError(f"{path} scales its positions, which this example does not do")
        if sizes.get("rope.dimension_count", self.depth) != self.depth:
            raise ValueError(f"{path} turns only part of each head, which this example does not do")
        speeds = sizes.get("rope.freq_base", 10000.0) ** -(np.arange(0, self.depth, 2) / self.depth)
        angles = np.outer(np.arange(context), speeds / file.get("rope_freqs.weight", 1))
        self.cos = np.cos(angles)[:, None, :, None].repeat(2, -1).astype(np.float32)
        self.sin = (np.sin(angles)[:, None, :, None] * [-1, 1]).astype(np.float32)
        groups = sizes.get("attention.head_count_kv", sizes["attention.head_count"])
        self.cache = np.zeros((len(self.layers), 2, groups, context, self.depth), np.float16)

    @mm.fuse(strict=True)
    def __call__(self, tokens, positions):
        """The logits after the last token. The cache must hold all that comes before the first."""
        cos, sin, count = self.cos[positions], self.sin[positions], tokens.shape[0]
        length = positions[-1] + 1

        def heads(x):
            return x.reshape(count, -1, self.depth).swapaxes(0, 1)

        def rotate(x):
            pairs = x.reshape(count, -1, self.depth // 2, 2)
            return pairs * cos + pairs[..., ::-1] * sin

        x = self.table.channels(tokens)
        for number, (keys, values) in enumerate(self.cache):
            norm1, query, key, value, output, norm2, gate, up, down = self.layers[number]
            h = mm.rms_norm(x, norm1, self.eps)
            q, k, v = h @ query, h @ key, h @ value
            keys[:, positions], values[:, positions] = heads(rotate(k)), heads(v)
            q = heads(rotate(q))
            if number == len(self.layers) - 1:  # From here on only the last token matters.
                q, x = q[:, -1:], x[-1:]
            narrowing = query.activations  # As far as its projections round their input anyway.
            mixed = mm.attention(
                q, keys, values, causal=True, lengths=length, activations=narrowing
            )
            x = x + mixed.swapaxes(0, 1).reshape(x.shape[0], -1) @ output
            h = mm.rms_norm(x, norm2, self.eps)
            x = x + (mm.silu(h @ gate) * (h @ up)) @ down
        return mm.rms_norm(x[-1], self.norm, self.eps) @ self.output

    def generate(self, prompt, count):
        """The likeliest token each time."""
        tokens, positions = np.array(prompt), np.arange(len(prompt))
        for _ in range(count):
            token = int(self(tokens, positions).argmax())
            yield token
            tokens, positions = np.array([token]), positions[-1:] + 1


def own_tokenizer(metadata):
    """SentencePiece joins the two neighbours whose token has the best score, again and again."""
    from tokenizers import SentencePieceBPETokenizer, decoders, models

    tokens, scores = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"]
    ids = {token: number for number, token in enumerate(tokens)}
    best_first = sorted(ids, key=lambda token: -scores[ids[token]])
    pairs = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
    tokenizer = SentencePieceBPETokenizer()
    tokenizer.model = models.BPE(
        ids, [x for x in pairs if ids.keys() >= set(x)], byte_fallback=True
    )
    tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.ByteFallback()])
    return tokenizer


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a GGUF file of the architecture 'llama'")
    parser.add_argument("text", nargs="?", default="")
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate (default: 60)")
    parser.add_argument("--tokenizer", help=f"default: the file's own, or else {TOKENIZER}")
    arguments = parser.parse_args()

    metadata = mm.load(arguments.model).metadata
    if metadata.get("tokenizer.ggml.model") == "llama" and not arguments.tokenizer:
        tokenizer = own_tokenizer(metadata)
        start = metadata.get("tokenizer.ggml.bos_token_id", 1)
        ends = start, metadata.get("tokenizer.ggml.eos_token_id", 2)
        prompt = [start, *tokenizer.encode(arguments.text).ids]
    else:
        tokenizer = Tokenizer.from_pretrained(arguments.tokenizer or TOKENIZER)
        ends = (tokenizer.token_to_id("<|im_end|>"),)
        prompt = tokenizer.encode(CHAT.format(arguments.text or "Why is the sky blue?")).ids
    model = Llama(arguments.model, len(prompt) + arguments.tokens)
    answer, times = [], []
    for token in model.generate(prompt, arguments.tokens):
        times.append(time.perf_counter())
        if token in ends:
            break
        answer.append(token)
    print(tokenizer.decode(answer))
    if len(times) > 1:
        print(f"{1 / np.median(np.diff(times)):.0f} tokens/s")


if __name__ == "__main__":
    main()
