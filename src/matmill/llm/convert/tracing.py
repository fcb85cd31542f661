"""Traces a model of `transformers` on a flat batch, with our attention and our experts in it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from matmill.formats.pages import PageLayout
from matmill.frontends.torch.export import contents_of
from matmill.jit.types import f32
from matmill.llm.convert import shortcuts
from matmill.llm.files import INPUTS
from matmill.llm.sources import LANGUAGE_MODELS
from matmill.program.files import Contents
from matmill.torch.operators import attend_paged

_OURS = "matmill"
#: Arguments of an attention function that change nothing here. The mask tells the window.
_HARMLESS = frozenset(
    """position_ids cache_position use_cache sliding_window output_attentions return_dict
    output_hidden_states output_router_logits logits_to_keep""".split()
)
_ATTENTION = ("full_attention", "sliding_attention")
#: For a model that names no limit.
_ANY_CONTEXT = 1 << 20
#: The sizes of the trace, which differ so that PyTorch takes them for independent.
_TOKENS, _KEPT = 5, 3
#: The largest `top_k` that models come with.
_BEST = 64


class Heads(NamedTuple):
    layers: int
    groups: int
    depth: int
    value_depth: int


class _Mask(NamedTuple):
    """It stands for a causal mask. A model that computes with it fails, as it should."""

    window: int | None


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"matmill.llm cannot run a {name}: {reason}")


def check_class(kind: Any, config: Any) -> None:
    text, name = config.get_text_config(), kind.__name__
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - set(_ATTENTION)):
        raise refusal(name, f"it has layers of the kinds {', '.join(others)}")
    if getattr(kind, "_is_stateful", False):
        raise refusal(name, "it has recurrent layers")
    if config.is_encoder_decoder:
        raise refusal(name, "it has an encoder")
    if not kind.is_backend_compatible():
        raise refusal(name, "transformers does not let its attention be replaced")


def _mask(mask_function: Any, local_size: int | None = None, device: Any = None, **_: Any) -> _Mask:
    """On the meta device, where the model is probed, it also checks what the mask would be."""
    if torch.device(device).type == "meta":
        edge = local_size or 4
        places = torch.tensor(sorted({0, 1, 2, edge - 1, edge, edge + 1, 2 * edge, 2 * edge + 1}))
        queries, zero = places[:, None], torch.tensor(0)
        causal = (queries >= places) & (queries - places < (local_size or math.inf))
        if not torch.equal(mask_function(zero, zero, queries, places).expand_as(causal), causal):
            raise NotImplementedError("its mask is neither causal nor a sliding window")
    return _Mask(local_size)


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, *,
    matmill_attend: Callable[..., Tensor], scaling: float | None = None, dropout: float = 0.0,
    softcap: float | None = None, s_aux: Tensor | None = None, is_causal: bool | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    if unknown := sorted(name for name, x in rest.items() if not (x is None or name in _HARMLESS)):
        raise NotImplementedError(f"its attention takes {', '.join(unknown)}")
    if type(attention_mask) is not _Mask or is_causal is False or dropout:
        raise NotImplementedError("its attention is not just causal")
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return matmill_attend(
        q, k, v, s_aux, float(scale), attention_mask.window, softcap or None
    ), None


def _experts(module: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Sorts the pairs of a token and an expert, so that each expert's rows are one group."""
    if getattr(module, "has_post_expert_norm", False):
        raise NotImplementedError("its experts have norms of their own")
    experts, order = chosen.reshape(-1).sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(module.down_proj.shape[0]), right=True)

    def product(rows: Tensor, name: str) -> Tensor:
        stack = getattr(module, name)
        result = torch._grouped_mm(rows, stack if module.is_transposed else stack.mT, ends)
        return result + getattr(module, f"{name}_bias")[experts] if module.has_bias else result

    rows = x[order // chosen.shape[-1]]
    if module.has_gate:
        hidden = module._apply_gate(product(rows, "gate_up_proj"))
    else:
        hidden = module.act_fn(product(rows, "up_proj"))
    results = product(hidden, "down_proj")[order.argsort().reshape(chosen.shape)]
    return (results * shares[..., None]).sum(-2)


transformers.AttentionInterface.register(_OURS, _attention)
transformers.AttentionMaskInterface.register(_OURS, _mask)
ExpertsInterface.register(_OURS, _experts)


def on_meta(config: Any) -> Any:
    """The model without its weights."""
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    named = (config.architectures or [type(config).__name__])[0]
    if kind is None or not named.endswith((*LANGUAGE_MODELS, "Config")):
        raise refusal(named, "it is no causal language model")
    check_class(kind, config)
    with torch.device("meta"):
        options = {"dtype": torch.float32, "attn_implementation": _OURS}
        models: Any = transformers.AutoModelForCausalLM
        model = models.from_config(config, **options).eval()
    parts = dict(model.base_model.named_children())
    if model.get_decoder() in parts.values():  # The others are for images or sound.
        for name in (x for x, part in parts.items() if part is not model.get_decoder()):
            setattr(model.base_model, name, None)
    return model


def _logits(model: Any, tokens: Tensor, positions: Tensor, kept: Tensor, attend: Any) -> Tensor:
    """Without a mask of ones, the model would look in the positions for packed sequences."""
    given = {"input_ids": tokens[None], "position_ids": positions[None], "logits_to_keep": kept}
    given["attention_mask"] = torch.ones_like(tokens)[None]
    logits: Tensor = model(**given, use_cache=False, matmill_attend=attend).logits[0]
    return logits


def heads_of(model: Any) -> Heads:
    """Runs a model without weights, which also shows early if it cannot work."""
    name, found = type(model).__name__, list[tuple[int, ...]]()

    def note(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        found.append((k.shape[1], k.shape[3], v.shape[3]))
        return q.new_empty(1, q.shape[2], q.shape[1], v.shape[3])

    tokens, kept = (torch.zeros(x, dtype=torch.long, device="meta") for x in (_TOKENS, _KEPT))
    try:
        _use_experts(model, "batched_mm")
        with torch.no_grad():
            logits = _logits(model, tokens, tokens, kept, note)
    except Exception as error:  # Whatever the model's code makes of a batch that it cannot take.
        raise refusal(name, str(error)) from error
    if len(set(found)) != 1 or len(logits) != _KEPT:
        raise refusal(name, "its layers do not all attend with heads of one size")
    return Heads(len(found), *found[0])


def _use_experts(model: Any, implementation: str) -> None:
    for module in model.modules():
        if hasattr(module, "is_transposed"):
            module.config._experts_implementation = implementation


def fix_frequencies(model: Any) -> int:
    """Gives the longest context. Some rotations go by a batch's largest position beyond it."""
    config = model.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or _ANY_CONTEXT
    for module in (x for x in model.modules() if hasattr(x, "rope_type")):
        kinds = module.rope_type if isinstance(module.rope_type, dict) else {None: module.rope_type}
        for layer, kind in kinds.items():
            if kind == "longrope":
                settings = module.config.rope_parameters
                longest = min(
                    longest, settings.get(layer, settings)["original_max_position_embeddings"]
                )
    return int(longest)


class _Pass(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        sequences: Tensor,
        kept: Tensor,
        table: Tensor,
        cache: Tensor,
    ) -> tuple[Tensor, ...]:
        layers = iter(range(cache.shape[1]))

        def attend(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
            return attend_paged(
                cache, q, k, v, positions, sequences, table, *options, next(layers)
            )[None]

        with shortcuts.only_kept_rows(self.model, kept):
            logits = _logits(self.model, tokens, positions, kept, attend)
        return logits, *logits.topk(min(_BEST, logits.shape[-1]))


def traced(model: Any, heads: Heads) -> Contents:
    _use_experts(model, _OURS)
    shortcuts.join_projections(model)
    for module in (x for x in model.modules() if hasattr(x, "rope_type")):
        is_each = isinstance(module.rope_type, dict)
        module.rope_type = dict.fromkeys(module.rope_type, "default") if is_each else "default"
    count, kept = torch.export.Dim("tokens", min=1), torch.export.Dim("kept", min=1)
    items = PageLayout(f32, heads.depth, heads.value_depth).items
    lengths = (_TOKENS,), (_TOKENS,), (_TOKENS,), (_KEPT,), (1, 1)
    examples = [torch.zeros(shape, dtype=torch.long) for shape in lengths]
    examples.append(torch.zeros(1, heads.layers, heads.groups, items))
    axes = [{0: count}, {0: count}, {0: count}, {0: kept}, None, None]
    try:
        return contents_of(_Pass(model), tuple(examples), {}, axes, state=INPUTS.index("cache"))
    except (TypeError, RuntimeError) as error:
        raise refusal(type(model).__name__, str(error).partition("\n")[0]) from error
