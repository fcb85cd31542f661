"""The tokenizer that a GGUF file describes, as `transformers` builds it."""

from collections.abc import Mapping
from typing import Any

from tokenizers import normalizers, pre_tokenizers, processors
from transformers.integrations.gguf import gguf_tokenizer_mapping as mapping

_PREFIX = "tokenizer.ggml."
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
#: Ways to split a text that its table lacks: as GPT-2, and so after taking each digit apart.
_AS_GPT2 = (None, "default", "gpt-2", "phi-2", "mpt", "olmo")
_BY_DIGITS = ("smollm", "starcoder", "refact", "command-r")
#: Chat models end a turn with one of these, though a file often names only the end of a text.
_ENDS = "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <end_of_turn> <|endoftext|> <|return|> <|call|>"


def _token_id(metadata: Mapping[str, Any], kind: str) -> int | None:
    """Writers store a missing one as -1, in any type."""
    number, tokens = metadata.get(f"{_PREFIX}{kind}_token_id"), metadata.get(f"{_PREFIX}tokens")
    return (
        number
        if type(number) is int and 0 <= number < (len(tokens) if tokens else 1 << 31)
        else None
    )


def special_tokens(metadata: Mapping[str, Any]) -> dict[str, str]:
    tokens = metadata.get(f"{_PREFIX}tokens")
    numbers = {name: _token_id(metadata, kind) for name, kind in _SPECIAL.items()}
    return {name: tokens[x] for name, x in numbers.items() if tokens and x is not None}


def end_tokens(metadata: Mapping[str, Any]) -> tuple[int, ...]:
    tokens, names = metadata.get(f"{_PREFIX}tokens", ()), set(_ENDS.split())
    if "<|return|>" in tokens:  # gpt-oss goes on from its reasoning to its answer after this one.
        names.remove("<|end|>")
    ends = {_token_id(metadata, kind) for kind in ("eos", "eot", "eom")}
    ends.update(number for number, token in enumerate(tokens) if token in names)
    return tuple(sorted(x for x in ends if x is not None))


def tokenizer_of(metadata: Mapping[str, Any]) -> str | None:
    """The text of a `tokenizer.json`."""
    kind, split = metadata.get(f"{_PREFIX}model"), metadata.get(f"{_PREFIX}pre")
    if kind in (None, "none", "no_vocab"):
        return None
    if kind == "gpt2" and split not in (*mapping.GGUF_PRE_TOKENIZER_SPLITS, *_AS_GPT2, *_BY_DIGITS):
        raise ValueError(f"its way to split a text, {split!a:.40}, is not known")
    renames = mapping.GGUF_TOKENIZER_MAPPING["tokenizer"].items()
    fields = {name: metadata[key] for x, name in renames if (key := f"tokenizer.{x}") in metadata}
    tokenizer, _ = mapping.convert_gguf_tokenizer(metadata["general.architecture"], fields)
    if kind == "gpt2" and split in _BY_DIGITS:
        steps = [pre_tokenizers.Digits(individual_digits=True), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif split in ("llama-bpe", "llama3", "llama-v3", "gpt-4o"):
        tokenizer.model.ignore_merges = True
    elif split == "qwen2":
        tokenizer.normalizer = normalizers.NFC()

    start, usually = _token_id(metadata, "bos"), kind == "llama" or split == "llama-bpe"
    adds_start = metadata.get(f"{_PREFIX}add_bos_token", usually) and start is not None
    special = [("start", start)] if adds_start else []
    single = [*(name for name, _ in special), "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=special)
    return str(tokenizer.to_str())
