"""Write a Llama from huggingface.co as a GGUF file, for `llama.py`.

    python examples/write_gguf.py MODEL.gguf [--format q8_0] [--model NAME]

The first run downloads SmolLM2-135M-Instruct (270 MB). The file has no vocabulary.
"""

import argparse
import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

import matmill as mm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_gguf(path, format="q8_0", model=MODEL):
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    weights = mm.load(hf_hub_download(model, "model.safetensors"))
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    depth = config["hidden_size"] // heads

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in weights.items():
        values = weight.astype(np.float32)
        if "q_proj" in name or "k_proj" in name:  # Here the two halves of a head are interleaved.
            values = values.reshape(-1, 2, depth // 2, values.shape[1]).swapaxes(1, 2)
        type = gguf.GGMLQuantizationType[format.upper() if weight.ndim == 2 else "F32"]
        blocks = gguf.quantize(values.reshape(weight.shape), type)
        writer.add_tensor(names.get_name(name, [".weight"]), blocks, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--format", default="q8_0", choices=["f32", "f16", "q8_0", "q5_0", "q4_0"])
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    write_gguf(**vars(parser.parse_args()))
