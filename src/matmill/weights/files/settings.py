"""What a quantizer has noted beside its weights. Any setting that is not listed here is refused.

One that nobody reads may change what the codes mean, as a rotation or an inverted scale does.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from matmill.weights.files.mapping import Weights, read_json

#: The key of the settings in `config.json`, and in a file's own metadata.
KEY = "quantization_config"

SCHEMES = "fp8, GPTQ, AWQ, AutoRound, compressed-tensors and MXFP4"

#: For each setting: the values that are understood, or the rules for those within it.
Rules: TypeAlias = Mapping[str, Any]
ANY: Any = object()
#: Stands for each key of a mapping whose keys are names.
EACH = "*"


def _harmless(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), ANY)


#: Which layers were left in floats shows in the tensors, and activations are ours to round.
_COMMON = _harmless(
    """quant_method method modules_to_not_convert modules_to_convert ignored_layers ignore
    exclude_modules activation_scheme kv_cache_scheme backend provider producer"""
)
#: A layer's bits and groups show in its shapes. `packed_words` reads the others, and checks them.
_WORDS = _harmless(
    """bits w_bit group_size q_group_size sym zero_point desc_act static_groups checkpoint_format
    format version is_marlin_format lm_head"""
) | {"pack_dtype": ("int32", "torch.int32"), "data_type": ("int",)}
#: How the codes were searched for, which no longer matters once they are found.
_CALIBRATION = _harmless(
    """act_group_aware amp autoround_version batch_size block_name_to_quantize cache_block_outputs
    damp_auto_increment damp_percent dataset enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr
    model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block
    modules_in_block_to_quantize mse nsamples pack_impl pad_token_id quant_block_list scale_dtype
    seqlen to_quant_block_names tokenizer train_bs true_sequential use_quant_input"""
)
#: Which kernels another runtime should choose.
_KERNELS = _harmless(
    """disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse
    use_cuda_fp16 use_exllama"""
)
_FLOAT8 = _harmless("weight_block_size activation_scale_ub dequantize") | {
    "fmt": ("e4m3", "e5m2"),
    "expert_dtype": ("fp8",),
    "scale_fmt": ("float", "ue8m0"),
}
_FLOAT8_FORMATS = ("float-quantized", "naive-quantized", "dense")
_FLOAT8_GROUP: dict[str, Any] = _harmless("targets input_activations output_activations") | {
    "format": _FLOAT8_FORMATS,
    "weights": _harmless("block_structure dynamic group_size observer observer_kwargs")
    | _harmless("scale_dtype zp_dtype")
    | {"type": ("float",), "num_bits": (8,), "symmetric": (True,)}
    | {
        "strategy": ("tensor", "channel", "group", "block"),
        "actorder": (False, "weight", "static"),
    },
}
_TENSORS_FORMATS = (*_FLOAT8_FORMATS, "int-quantized", "pack-quantized", "mixed-precision")
_TENSORS_GROUP = _FLOAT8_GROUP | {
    "format": _TENSORS_FORMATS,
    "weights": _FLOAT8_GROUP["weights"]
    | {"type": ("float", "int"), "num_bits": (4, 8), "symmetric": (True, False), "actorder": ANY},
}
#: For each layout of AutoRound's, the method and the variant that it is.
AUTO_ROUND = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), ("gptq", "gptq")),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), ("gptq", "gptq_v2")),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), ("awq", "gemm")),
}
_OF_ACTIVATIONS = _harmless(
    "act_bits act_data_type act_dynamic act_group_size act_sym static_attention_granularity "
    "static_kv_granularity"
)
_GPTQ_OR_AWQ = {
    **_COMMON,
    **_WORDS,
    **_CALIBRATION,
    **_KERNELS,
    "dynamic": {EACH: _WORDS | _CALIBRATION},
    "meta": {EACH: ANY, "rotation": (), "adapter": ()},
}
_GROUPS = {"config_groups": {EACH: _FLOAT8_GROUP}}
_METHODS: dict[str, Rules] = {
    "gptq": _GPTQ_OR_AWQ,
    "awq": _GPTQ_OR_AWQ,
    "auto-round": {
        **_GPTQ_OR_AWQ,
        **_OF_ACTIVATIONS,
        "packing_format": tuple(AUTO_ROUND),
        "extra_config": {EACH: _WORDS | _OF_ACTIVATIONS | {"data_type": ("int", "fp", "float")}},
    },
    "mxfp4": _COMMON | _harmless("dequantize"),
    "fp8": _COMMON | _FLOAT8,
    "fbgemm_fp8": _COMMON | _FLOAT8,
    "modelopt": _COMMON | _GROUPS | {"quant_algo": ("fp8",), "kv_cache_quant_algo": ANY},
    "compressed-tensors": {
        **_COMMON,
        "config_groups": {EACH: _TENSORS_GROUP},
        **_harmless("global_compression_ratio version"),
        "format": _TENSORS_FORMATS,
        "quantization_status": ("compressed", "frozen"),
        "sparsity_config": {EACH: ANY, "format": ("dense",)},
    },
}
#: For settings that name no method, as older ones do.
_ANY_METHOD = {**_METHODS["fp8"], **_GPTQ_OR_AWQ}
#: Two files may differ on others, but not on what the codes mean.
_DECISIVE: tuple[str, ...] = (
    "quant_method",
    "checkpoint_format",
    "sym",
    "zero_point",
    "weight_block_size",
)
_DECISIVE += ("packing_format",)

_FINDERS: dict[str, Callable[[dict[str, Any]], list[Any]]] = {
    "quant_config.json": lambda content: [content],
    "quantization_config.json": lambda content: [content],
    "quantize_config.json": lambda content: [content],
    "hf_quant_config.json": lambda content: [
        isinstance(own := content.get("quantization"), dict) and {"quant_method": "modelopt", **own}
    ],
    "config.json": lambda content: [
        part.get(key)
        for part in (content, content.get("text_config"))
        for key in (KEY, "compression_config")
        if isinstance(part, dict)
    ],
}


class Settings:
    def __init__(self, tensors: Weights) -> None:
        self._sources = list(_find(tensors))
        #: All together, and unchecked.
        self.values = {key: x for _, own in self._sources for key, x in own.items() if _is_set(x)}

    @property
    def method(self) -> str | None:
        return str(self.values.get("quant_method", "")).lower() or None

    def check(self) -> None:
        """Raise ValueError for the first setting that is not understood."""
        if self.method and self.method not in _METHODS:
            raise ValueError(f"the scheme {self.method!r} is none of {SCHEMES}")
        for place, own in self._sources:
            _check(own, _METHODS.get(self.method or "", _ANY_METHOD), place, "")
            for key in _DECISIVE:
                if _is_set(own.get(key)) and _plain(own[key]) != _plain(self.values[key]):
                    raise ValueError(
                        f"{key!r} is {own[key]!r} in {place}, but {self.values[key]!r} elsewhere"
                    )


def _find(tensors: Weights) -> Iterator[tuple[str, dict[str, Any]]]:
    if KEY in tensors.metadata:
        try:
            yield "the file's metadata", dict(json.loads(tensors.metadata[KEY]))
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"{tensors.path} has a damaged {KEY!r}") from None
    folder = tensors.path if tensors.path.is_dir() else tensors.path.parent
    for name, find in _FINDERS.items():
        if (folder / name).is_file():
            yield from ((name, x) for x in find(read_json(folder / name)) if isinstance(x, dict))


def _check(value: Any, rules: Any, place: str, name: str) -> None:
    if rules is ANY or not _is_set(value):
        return
    if isinstance(rules, Mapping) and isinstance(value, dict):
        for key, inner in value.items():
            _check(inner, rules.get(key, rules.get(EACH, ())), place, f"{name}.{key}")
    elif not isinstance(rules, tuple) or _plain(value) not in rules:
        raise ValueError(
            f"the setting {name[1:]!r} in {place} is {repr(value)[:60]}, which is not supported"
        )


def _is_set(value: Any) -> bool:
    return value not in (None, {}, [])


def _plain(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
