"""Tiny language models with random weights, as folders of `transformers` and as GGUF files."""

import copy
import functools
import math

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

VOCABULARY, WINDOW = 160, 5
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
_ROTARY = {"intermediate_size": 96, "num_key_value_heads": 2}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "truncate": False}
_YARN["original_max_position_embeddings"] = 256
#: By their types in `transformers`. The first ten have a GGUF form.
SETTINGS = {
    "llama": _ROTARY | {"rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    "mistral": _ROTARY | {"sliding_window": WINDOW},
    "qwen2": _ROTARY,
    "qwen3": _ROTARY | {"head_dim": 32},
    "gemma3_text": _ROTARY | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
    | {"num_hidden_layers": 6, "rope_parameters": _GEMMA_ROPE},
    "phi3": _ROTARY | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 256},
    "gpt2": {"n_inner": 96, "tie_word_embeddings": False},
    "mixtral": _ROTARY | _EXPERTS,
    "qwen3_moe": _ROTARY | _EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "gpt_oss": _ROTARY | _EXPERTS | {"head_dim": 16, "sliding_window": WINDOW}
    | {"rope_parameters": _YARN},
    "gemma2": _ROTARY | {"head_dim": 16, "attn_logit_softcapping": 0.5, "sliding_window": WINDOW},
    "smollm3": _ROTARY | {"no_rope_layer_interval": 2},
    "olmo2": _ROTARY,
    "granitemoe": _ROTARY | _EXPERTS,
}  # fmt: skip
IN_GGUF = list(SETTINGS)[:10]


def network(kind, **changes):
    torch.manual_seed(0)
    settings = _COMMON | SETTINGS.get(kind, {}) | changes
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():  # Biases and norms start as zeros and ones, which would hide faults.
        for name, x in model.named_parameters():
            x += 0.2 * torch.randn_like(x) * (x.ndim == 1 or "bias" in name)
    return model.eval()


def greedy(model, prompt, count):
    """By `transformers`."""
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    given = torch.tensor([prompt])
    return model.generate(given, attention_mask=torch.ones_like(given), **options)[
        0, len(prompt) :
    ].tolist()


_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3"}
_ARCHITECTURES |= {"qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}


def write_gguf(model, path, format="F32", **more):
    """Arranged as llama.cpp has it. The model's weights become the values that the file holds."""
    config, type = model.config, gguf.GGMLQuantizationType[format]
    name = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, name)
    for key, value in (_metadata(config) | more).items():
        key = key if key.startswith(("tokenizer.", "general.")) else f"{name}.{key}"
        kind = gguf.GGUFValueType.get_type(value)
        is_count = kind == gguf.GGUFValueType.INT32
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    architecture = next(x for x, own in gguf.MODEL_ARCH_NAMES.items() if own == name)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, values in _tensors(model, name):
        is_matrix = values.ndim > 1 and key.endswith("weight") and values.shape[-2] > 4
        if is_matrix and format != "F32":
            values[...] = gguf.dequantize(blocks := gguf.quantize(values.copy(), type), type)
        else:
            blocks = values.copy()
        if name == "llama" and ("q_proj" in key or "k_proj" in key):  # Its halves are interleaved.
            halves = blocks.reshape(
                -1, 2, config.hidden_size // config.num_attention_heads // 2, blocks.shape[1]
            )
            blocks = halves.swapaxes(1, 2).reshape(blocks.shape)
        blocks = blocks + 1 if name == "gemma3" and "norm" in key else blocks
        stored = (
            key if key.startswith(("blk.", "rope_")) else names.get_name(key, (".weight", ".bias"))
        )
        writer.add_tensor(stored, blocks, raw_dtype=type if is_matrix else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(model, architecture):
    """Views of the parameters, with the matrices as (n, k)."""
    for key, parameter in model.named_parameters():
        x, (layer, is_expert, part) = parameter.detach().numpy(), key.partition(".mlp.experts.")
        if not is_expert:
            is_turned = architecture == "gpt2" and ".c_" in key
            yield key + ".weight" * key.endswith("sinks"), x.T if is_turned else x
            continue
        x = x.mT if architecture == "gpt-oss" and x.ndim == 3 else x
        halves = (x[:, ::2], x[:, 1::2]) if architecture == "gpt-oss" else np.split(x, 2, 1)
        for name, values in (
            {"down": x}.items() if "down" in part else zip(("gate", "up"), halves, strict=True)
        ):
            suffix = "bias" if "bias" in part else "weight"
            yield f"blk.{layer.split('.')[-1]}.ffn_{name}_exps.{suffix}", values
    rope = getattr(model.config, "rope_parameters", {})
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -np.linspace(0, 1, 8, endpoint=False, dtype="f4")
        yield "rope_freqs.weight", plain / model.model.rotary_emb.inv_freq.numpy()
    for kind in ("long", "short") if rope.get("rope_type") == "longrope" else ():
        yield f"rope_factors_{kind}.weight", np.float32(rope[f"{kind}_factor"])


def _metadata(config):
    get = functools.partial(getattr, config)
    rope = get("rope_parameters", {})
    rope, depth = rope.get("full_attention", rope), get("head_dim", None)
    scales = rope.get("rope_type") in ("linear", "yarn")
    is_long = rope.get("rope_type") == "longrope"
    ratio = config.max_position_embeddings / rope.get("original_max_position_embeddings", 1)
    found = {
        "tokenizer.ggml.model": "no_vocab",
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": get("intermediate_size", None) or config.n_inner,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": get("num_key_value_heads", None),
        "attention.key_length": depth,
        "attention.value_length": depth,
        "attention.layer_norm_rms_epsilon": get("rms_norm_eps", None),
        "attention.layer_norm_epsilon": get("layer_norm_epsilon", None),
        "attention.sliding_window": get("sliding_window", None),
        "expert_count": get("num_local_experts", None),
        "expert_used_count": get("num_experts_per_tok", None),
        "expert_feed_forward_length": get(
            "moe_intermediate_size", config.model_type == "gpt_oss" and config.intermediate_size
        ),
        "rope.freq_base": rope.get("rope_theta"),
        "rope.scaling.type": scales and rope["rope_type"],
        "rope.scaling.factor": scales and rope["factor"],
        "rope.scaling.original_context_length": (scales or is_long)
        and rope.get("original_max_position_embeddings"),
        "rope.scaling.attn_factor": is_long
        and math.sqrt(1 + math.log(ratio, rope["original_max_position_embeddings"])),
    }
    return {key: x for key, x in found.items() if x}


#: With indented blocks, and the first token.
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("It has no tools") }}{% endif %}
    {% if message.role != "system" %}
<{{ message.role }}>
    {% endif %}
{{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
START, END = 256, 257


def write_chat_model(folder, kind="llama", **changes):
    """Its tokens are the bytes, `START`, which its tokenizer puts first, and `END`."""
    model = network(kind, vocab_size=258, eos_token_id=END, **changes)
    model.save_pretrained(folder)
    characters = bytes_to_unicode()
    core = tokenizers.Tokenizer(tokenizers.models.BPE({y: x for x, y in characters.items()}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", START)]
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    return model
