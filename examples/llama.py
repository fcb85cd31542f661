"""Text from a Llama in a GGUF file. A whole pass through the model is one native call.

    python examples/llama.py MODEL.gguf ["a question"] [--tokens 60] [--tokenizer NAME]

The tokenizer is downloaded from huggingface.co, and the question is put in SmolLM2's chat format.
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
        self.depth = sizes["embedding_length"] // sizes["attention.head_count"]
        self.table, self.norm = file["token_embd.weight"], file["output_norm.weight"]
        self.output = file.get("output.weight", self.table)
        self.layers = [
            [file[f"blk.{number}.{part}.weight"] for part in PARTS]
            for number in range(sizes["block_count"])
        ]
        # Each pair of neighbours in a head turns by an angle of its own for each position.
        speeds = sizes["rope.freq_base"] ** -(np.arange(0, self.depth, 2) / self.depth)
        angles = np.outer(np.arange(context), speeds / file.get("rope_freqs.weight", 1))
        self.cos = np.cos(angles)[:, None, :, None].repeat(2, -1).astype(np.float32)
        self.sin = (np.sin(angles)[:, None, :, None] * [-1, 1]).astype(np.float32)
        groups = sizes["attention.head_count_kv"]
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
        for layer, (keys, values) in zip(self.layers, self.cache, strict=True):
            norm1, query, key, value, output, norm2, gate, up, down = layer
            h = mm.rms_norm(x, norm1, self.eps)
            q, k, v = h @ query, h @ key, h @ value
            keys[:, positions], values[:, positions] = heads(rotate(k)), heads(v)
            mixed = mm.attention(heads(rotate(q)), keys, values, causal=True, lengths=length)
            x = x + mixed.swapaxes(0, 1).reshape(x.shape) @ output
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


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a GGUF file of the architecture 'llama'")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate (default: 60)")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="default: %(default)s")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_pretrained(arguments.tokenizer)
    prompt = tokenizer.encode(CHAT.format(arguments.question)).ids
    model = Llama(arguments.model, len(prompt) + arguments.tokens)
    answer, times = [], []
    for token in model.generate(prompt, arguments.tokens):
        times.append(time.perf_counter())
        if token == tokenizer.token_to_id("<|im_end|>"):
            break
        answer.append(token)
    print(tokenizer.decode(answer))
    if len(times) > 1:
        print(f"{1 / np.median(np.diff(times)):.0f} tokens/s")


if __name__ == "__main__":
    main()
