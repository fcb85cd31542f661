"""A GGUF file's metadata as the settings of a model of `transformers`.

That library's own table leaves out what it does not know, such as a Mixtral's experts and the
scaling of positions. Here a key that nothing has read is an error.
"""

from collections.abc import Callable
from typing import Any

from matmill.weights.files.mapping import Weights

Settings = dict[str, Any]
#: They say again what the tensors' shapes do, or are about training or pooling.
_HARMLESS = frozenset(
    """vocab_size attention.value_length rope.scaling.finetuned pooling_type
    expert_shared_feed_forward_length""".split()
)
#: Gemma 3 of so many layers scales its scores by its width over its heads, and not by d.
_GEMMA_27B = 62
_GEMMA_LOCAL_BASE = 10_000.0


class _Keys:
    def __init__(self, file: Weights, architecture: str) -> None:
        prefix, self.file = f"{architecture}.", file
        own = (x for x in file.metadata.items() if x[0].startswith(prefix))
        self._values = {key.removeprefix(prefix): x for key, x in own}
        self.unread = set(self._values) - _HARMLESS

    def __call__(self, key: str, *default: Any) -> Any:
        self.unread.discard(key)
        return self._values.get(key, *default) if default else self._values[key]


def _common(keys: _Keys) -> Settings:
    # Each block has tensors, so a damaged count cannot make a model without end.
    if (layers := keys("block_count")) > len(keys.file):
        raise ValueError(f"it has too few tensors for {layers} blocks")
    return {
        "vocab_size": keys.file["token_embd.weight"].shape[-1],
        "hidden_size": keys("embedding_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": keys("attention.head_count"),
        "max_position_embeddings": keys("context_length"),
        "tie_word_embeddings": "output.weight" not in keys.file,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }


def _rotary(keys: _Keys) -> Settings:
    """What all but GPT-2 have."""
    heads, kind = keys("attention.head_count"), keys("rope.scaling.type", "none")
    depth = keys("attention.key_length", keys("embedding_length") // heads)
    rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base", 10_000.0)}
    original = keys("rope.scaling.original_context_length", keys("context_length"))
    if kind in ("linear", "yarn"):
        rope |= {"rope_type": kind, "factor": keys("rope.scaling.factor")}
    elif kind not in ("none", "longrope"):
        raise NotImplementedError(f"it scales its positions by {kind!r}")
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original
        rope |= {
            f"beta_{x}": keys(f"rope.scaling.yarn_beta_{x}", y)
            for x, y in (("fast", 32.0), ("slow", 1.0))
        }
    if (turned := keys("rope.dimension_count", depth)) != depth:
        rope["partial_rotary_factor"] = turned / depth
    return _common(keys) | {
        "intermediate_size": keys("feed_forward_length"),
        "num_key_value_heads": keys("attention.head_count_kv", heads),
        "head_dim": depth,
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
    }


def _experts(keys: _Keys) -> Settings:
    return {
        "num_local_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
    }


def _llama(keys: _Keys) -> Settings:
    """Mistral and Mixtral go by this name too."""
    window = keys("attention.sliding_window", 0) or None
    if keys("expert_count", 0):
        return _rotary(keys) | _experts(keys) | {"model_type": "mixtral", "sliding_window": window}
    keys("expert_used_count", 0)
    if window:
        return _rotary(keys) | {"model_type": "mistral", "sliding_window": window}
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return _rotary(keys) | {"model_type": "llama"} | {x: y in keys.file for x, y in biases.items()}


def _qwen3_moe(keys: _Keys) -> Settings:
    own = {"moe_intermediate_size": keys("expert_feed_forward_length"), "norm_topk_prob": True}
    return _rotary(keys) | _experts(keys) | own | {"model_type": "qwen3_moe"}


def _gemma3(keys: _Keys) -> Settings:
    settings = _rotary(keys)
    layers, period = settings["num_hidden_layers"], keys("attention.sliding_window_pattern", 6)
    local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", _GEMMA_LOCAL_BASE)}
    per_head = settings["hidden_size"] // settings["num_attention_heads"]
    window = keys("attention.sliding_window", 0)
    slides = [bool(window and (x + 1) % period) for x in range(layers)]
    return settings | {
        "model_type": "gemma3_text",
        "rope_parameters": {
            "full_attention": settings["rope_parameters"],
            "sliding_attention": local,
        },
        "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
        "sliding_window": window or settings["max_position_embeddings"],
        "query_pre_attn_scalar": per_head if layers == _GEMMA_27B else settings["head_dim"],
        "final_logit_softcapping": keys("final_logit_softcapping", 0) or None,
    }


def _phi3(keys: _Keys) -> Settings:
    settings: Settings = _rotary(keys) | {"model_type": "phi3"}
    original = keys("rope.scaling.original_context_length", keys("context_length"))
    settings["original_max_position_embeddings"] = original
    if "rope_factors_short.weight" in keys.file:
        factors = {
            f"{x}_factor": keys.file[f"rope_factors_{x}.weight"].tolist() for x in ("short", "long")
        }
        settings["rope_parameters"] |= factors | {
            "rope_type": "longrope",
            "original_max_position_embeddings": original,
            "attention_factor": keys("rope.scaling.attn_factor", 1.0),
        }
    return settings | {"sliding_window": keys("attention.sliding_window", 0) or None}


def _gpt2(keys: _Keys) -> Settings:
    own = {
        "n_inner": keys("feed_forward_length"),
        "layer_norm_epsilon": keys("attention.layer_norm_epsilon"),
    }
    return _common(keys) | own | {"model_type": "gpt2"}


def _gpt_oss(keys: _Keys) -> Settings:
    settings = _rotary(keys) | _experts(keys)
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"]["truncate"] = False
    return settings | {
        "model_type": "gpt_oss",
        "intermediate_size": keys("expert_feed_forward_length"),
        "sliding_window": keys("attention.sliding_window"),
    }


_ARCHITECTURES: dict[str, Callable[[_Keys], Settings]] = {
    "llama": _llama,
    "qwen2": lambda keys: _rotary(keys) | {"model_type": "qwen2"},
    "qwen3": lambda keys: _rotary(keys) | {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
    "gpt-oss": _gpt_oss,
}


def settings_of(file: Weights) -> Settings:
    """With "model_type". It raises NotImplementedError for what it cannot express."""
    architecture = file.metadata.get("general.architecture")
    if architecture not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise NotImplementedError(
            f"its architecture is {architecture!a:.40}, and not one of {known}"
        )
    settings = _ARCHITECTURES[architecture](keys := _Keys(file, architecture))
    is_partial = "partial_rotary_factor" in settings.get("rope_parameters", ())
    if unknown := sorted(keys.unread) + ["rope.dimension_count"] * (
        is_partial and architecture != "phi3"
    ):
        raise NotImplementedError(f"its settings {', '.join(unknown)!a:.200} are not known")
    return settings
