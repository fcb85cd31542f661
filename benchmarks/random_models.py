"""GGUF files with the sizes of real models, and random weights."""

from pathlib import Path

import gguf
import numpy as np

WIDTH, HEADS = 2048, 32


class _Writer(gguf.GGUFWriter):
    def __init__(
        self, path: Path, architecture: str, format: str, layers: int, groups: int
    ) -> None:
        super().__init__(path, architecture)
        self.type, self.rng = gguf.GGMLQuantizationType[format], np.random.default_rng(0)
        self.blocks = gguf.quantize(self.rng.standard_normal((8192, WIDTH), "f4") / 64, self.type)
        self.add_block_count(layers)
        self.add_context_length(8192)
        self.add_embedding_length(WIDTH)
        self.add_head_count(HEADS)
        self.add_head_count_kv(groups)
        self.add_layer_norm_rms_eps(1e-5)
        self.add_rope_freq_base(500_000)
        self.add_file_type(gguf.LlamaFileType[f"MOSTLY_{format}"])
        self.add_tokenizer_model("no_vocab")
        self.norm("output_norm")

    def matrix(self, name: str, *shape: int) -> None:
        """Its blocks are drawn from one lot."""
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        lot = self.blocks.reshape(-1, size)
        drawn = lot[self.rng.integers(len(lot), size=(*shape[:-1], shape[-1] // weights))]
        self.add_tensor(f"{name}.weight", drawn.reshape(*shape[:-1], -1), raw_dtype=self.type)

    def norm(self, name: str, length: int = WIDTH) -> None:
        self.add_tensor(f"{name}.weight", np.ones(length, np.float32))

    def attention(self, block: str, groups: int, depth: int) -> None:
        for name, heads in (("q", HEADS), ("k", groups), ("v", groups)):
            self.matrix(f"{block}.attn_{name}", heads * depth, WIDTH)
        self.matrix(f"{block}.attn_output", WIDTH, HEADS * depth)
        self.norm(f"{block}.attn_norm")
        self.norm(f"{block}.ffn_norm")

    def finish(self) -> Path:
        self.write_header_to_file()
        self.write_kv_data_to_file()
        self.write_tensors_to_file()
        self.close()
        return self.path


def write_llama(path: Path, format: str) -> Path:
    """As Llama 3.2 1B."""
    layers, inner, groups, vocabulary = 16, 8192, 8, 128_256
    writer = _Writer(path, "llama", format, layers, groups)
    writer.add_feed_forward_length(inner)
    writer.add_vocab_size(vocabulary)
    writer.matrix("token_embd", vocabulary, WIDTH)
    for block in (f"blk.{layer}" for layer in range(layers)):
        writer.attention(block, groups, WIDTH // HEADS)
        writer.matrix(f"{block}.ffn_gate", inner, WIDTH)
        writer.matrix(f"{block}.ffn_up", inner, WIDTH)
        writer.matrix(f"{block}.ffn_down", WIDTH, inner)
    return writer.finish()


def write_experts(path: Path, format: str) -> Path:
    """An eighth of the layers of Qwen3-30B-A3B, with an eighth of its vocabulary."""
    layers, experts, inner, groups, depth, vocabulary = 6, 128, 768, 4, 128, 20_480
    writer = _Writer(path, "qwen3moe", format, layers, groups)
    writer.add_feed_forward_length(6144)
    writer.add_vocab_size(vocabulary)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(8)
    writer.add_expert_feed_forward_length(inner)
    writer.add_key_length(depth)
    writer.add_value_length(depth)
    # Large embeddings let each token choose its own experts, as in a trained model.
    table = gguf.quantize(writer.rng.standard_normal((vocabulary, WIDTH), "f4"), writer.type)
    writer.add_tensor("token_embd.weight", table, raw_dtype=writer.type)
    writer.matrix("output", vocabulary, WIDTH)
    for block in (f"blk.{layer}" for layer in range(layers)):
        writer.attention(block, groups, depth)
        writer.norm(f"{block}.attn_q_norm", depth)
        writer.norm(f"{block}.attn_k_norm", depth)
        router = writer.rng.standard_normal((experts, WIDTH), "f4") / 64
        writer.add_tensor(f"{block}.ffn_gate_inp.weight", router)
        writer.matrix(f"{block}.ffn_gate_exps", experts, inner, WIDTH)
        writer.matrix(f"{block}.ffn_up_exps", experts, inner, WIDTH)
        writer.matrix(f"{block}.ffn_down_exps", experts, WIDTH, inner)
    return writer.finish()
