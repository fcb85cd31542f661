"""The two kinds of source: a folder of `transformers`, and a GGUF file."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from matmill.llm.convert import gguf_config, gguf_tokenizer, tracing
from matmill.llm.files import Sampling
from matmill.torch.files import load_packed
from matmill.torch.optimize import recipes_with_tables
from matmill.typing import Format
from matmill.weights.files.load import load

#: What `transformers` takes for a model that samples, and does not say.
_USUAL_TOP_K = 50
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizing(NamedTuple):
    #: The text of a `tokenizer.json`.
    tokenizer: str | None = None
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}  # noqa: RUF012


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def network(self) -> Any:
        """No code from the folder is run."""
        try:
            config = transformers.AutoConfig.from_pretrained(self.path, trust_remote_code=False)
        except Exception as error:  # Its checks of a configuration have classes of their own.
            raise ValueError(f"{self.path} has no usable config.json: {error}") from None
        return tracing.on_meta(config)

    def fill(self, network: Any, format: Format | None, in_logs: bool) -> None:
        recipes = recipes_with_tables(network, format)
        load_packed(network, self.path, recipes, in_logs, self._on_spare)

    def _on_spare(self, text: str) -> None:
        """`transformers` goes without such tensors too."""

    def tokenizer(self) -> Tokenizing:
        """`transformers` builds a tokenizer anew, which may split otherwise than its file does."""
        if not any((self.path / name).is_file() for name in _VOCABULARIES):
            return Tokenizing()
        try:
            theirs = transformers.AutoTokenizer.from_pretrained(self.path, trust_remote_code=False)
            own = self.path / "tokenizer.json"
            text = (
                own.read_text("utf-8-sig") if own.is_file() else theirs.backend_tokenizer.to_str()
            )
        except Exception as error:
            raise ValueError(f"{self.path} has no usable tokenizer: {error}") from None
        template = theirs.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        special = {name: x for name, x in theirs.special_tokens_map.items() if isinstance(x, str)}
        return Tokenizing(text, template, special)

    def generation(self, config: Any) -> tuple[tuple[int, ...], Sampling]:
        """The end tokens, and the settings for sampling."""
        kind = transformers.GenerationConfig
        has_own = (self.path / "generation_config.json").is_file()
        own = kind.from_pretrained(self.path) if has_own else kind.from_model_config(config)
        ends = own.eos_token_id
        ends = getattr(config.get_text_config(), "eos_token_id", None) if ends is None else ends
        usual = Sampling(1.0, _USUAL_TOP_K)._asdict()
        settings = {
            x: y if (z := getattr(own, x)) is None else type(y)(z) for x, y in usual.items()
        }
        settings["temperature"] *= bool(own.do_sample)
        return tuple([ends] if isinstance(ends, int) else ends or ()), Sampling(**settings)


class GgufFile(Folder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = load(path)

    def network(self) -> Any:
        try:
            config = transformers.AutoConfig.for_model(**gguf_config.settings_of(self._file))
        except NotImplementedError as error:
            raise ValueError(f"matmill.llm cannot run {self.path}: {error}") from None
        except Exception as error:
            raise ValueError(f"{self.path} does not describe a model: {error!r}") from None
        return tracing.on_meta(config)

    def fill(self, network: Any, format: Format | None, in_logs: bool) -> None:
        super().fill(network, format, in_logs)
        if (name := "rope_freqs.weight") in self._file:  # As Llama 3 slows its long waves.
            network.model.rotary_emb.inv_freq /= torch.tensor(self._file[name])

    def _on_spare(self, text: str) -> None:
        raise ValueError(f"matmill.llm cannot run {self.path}: {text}")

    def tokenizer(self) -> Tokenizing:
        metadata = self._file.metadata
        try:
            found = gguf_tokenizer.tokenizer_of(metadata)
        except Exception as error:
            raise ValueError(f"{self.path} has no usable tokenizer: {error}") from None
        special = gguf_tokenizer.special_tokens(metadata)
        return Tokenizing(found, metadata.get("tokenizer.chat_template"), special)

    def generation(self, config: Any) -> tuple[tuple[int, ...], Sampling]:
        metadata, usual = self._file.metadata, Sampling(top_k=_USUAL_TOP_K)
        keys = (f"general.sampling.{x}" for x in ("temp", "top_k", "top_p", "penalty_repeat"))
        settings = (
            type(x)(max(metadata.get(key, x), 0)) for key, x in zip(keys, usual, strict=True)
        )
        return gguf_tokenizer.end_tokens(metadata), Sampling._make(settings)


def opened(path: Path) -> Folder:
    if path.is_dir() and (path / "config.json").is_file():
        return Folder(path)
    if path.is_dir() and not any(path.glob("*.gguf")):
        raise ValueError(f"{path} has neither a config.json nor a GGUF file")
    return GgufFile(path)
