"""Finding a model's tensors in a file, which may name and arrange them otherwise."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from matmill.api.channels import concatenate, reorder_channels
from matmill.torch.renaming import Origin, find_origins
from matmill.torch.weights import self_describing
from matmill.weights.files.checkpoints import Checkpoint, naming
from matmill.weights.files.mapping import Weights
from matmill.weights.packed import Packed

#: The key, in a file's metadata, of what `matmill.torch.save` says about its tensors.
ABOUT = "torch"
_ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "gemma3", "phi3", "gpt2", "gpt-oss")


class TensorSource:
    """A file, in which each of a model's tensors is found by its name."""

    #: Whether a tensor that the model has no use for shows the file to be another model's.
    is_exact = False

    def __init__(self, file: Weights, prefix: str = "") -> None:
        """`prefix` is that of a `transformers` model's base, which a file may have or lack."""
        self.file, self._prefix = file, prefix and f"{prefix}."

    def members(self, name: str) -> tuple[str, ...] | None:
        """The names in the file of what makes the model's tensor."""
        return next(((x,) for x in self._candidates(name) if x in self.file), None)

    def _candidates(self, name: str) -> tuple[str, ...]:
        return name, self._prefix + name, name.removeprefix(self._prefix)

    def read(self, members: tuple[str, ...]) -> Any:
        return self.file[members[0]]

    def unused(self, used: Iterable[str]) -> list[str]:
        return sorted(self.file.keys() - set(used))


class StateDict(TensorSource):
    """A checkpoint, or what `matmill pack` has made of one. Its importers read quantized layers."""

    def __init__(
        self, file: Weights, model: Any, names: Collection[str], channel_axis: int
    ) -> None:
        """`names` are the model's. One that has a place for scales takes codes as they are."""
        super().__init__(file, getattr(model, "base_model_prefix", ""))
        own = {candidate for name in names for candidate in self._candidates(name)}
        self._checkpoint = Checkpoint(file, channel_axis)
        layers = self._checkpoint.layers()
        self._layers = {x.name: x for x in layers if not own.issuperset(x.members)}
        parts = {name for x in self._layers.values() for name in x.members}
        self._renamed = find_origins(model, (file.keys() - parts) | self._layers.keys(), names)
        self._origins: dict[tuple[str, ...], Origin] = {}

    def members(self, name: str) -> tuple[str, ...] | None:
        if not (origin := self._renamed.get(name)):
            found = (x for x in self._candidates(name) if x in self._layers or x in self.file)
            if (stored := next(found, None)) is None:
                return None
            origin = Origin((stored,))
        # A conversion may make several tensors of the same stored ones.
        members = (name,) * bool(origin.convert) + tuple(
            y
            for x in origin.sources
            for y in (self._layers[x].members if x in self._layers else [x])
        )
        self._origins[members] = origin
        return members

    def read(self, members: tuple[str, ...]) -> Any:
        sources, convert = self._origins[members]
        tensors = list(map(self._tensor, sources))
        return convert(tensors) if convert else tensors[0]

    def _tensor(self, name: str) -> Any:
        if not (layer := self._layers.get(name)):
            return self.file[name]
        with naming(name):
            return self._checkpoint.reader(layer)()


class Saved(TensorSource):
    """A file from `matmill.torch.save`."""

    is_exact = True

    def __init__(self, file: Weights) -> None:
        super().__init__(file)
        try:
            about = json.loads(file.metadata[ABOUT])
            #: Tied tensors are stored once, under the first of their names.
            self._aliases = {name: str(first) for name, first in about["aliases"].items()}
            #: For each packed one: its layout, its shape and its type in PyTorch.
            self.packed = {
                name: (str(layout), tuple(map(int, shape)), str(dtype))
                for name, (layout, shape, dtype) in about["packed"].items()
            }
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ValueError(f"{file.path} is damaged: its list of layers cannot be read") from None

    def members(self, name: str) -> tuple[str, ...] | None:
        return super().members(self._aliases.get(name, name))


class FromGguf(TensorSource):
    """A GGUF file, or what `matmill pack` has made of one."""

    is_exact = True

    def __init__(self, file: Weights, architecture: str) -> None:
        import gguf

        super().__init__(file)
        if architecture not in _ARCHITECTURES:
            raise ValueError(
                f"{file.path} is of the architecture {architecture!r}, "
                f"but must be of {', '.join(_ARCHITECTURES)}"
            )
        number = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._architecture = architecture
        self._names = gguf.get_tensor_name_map(number, self._size("block_count"))

    def members(self, name: str) -> tuple[str, ...] | None:
        layer, is_expert, kind = name.partition(".mlp.experts.")
        if is_expert:
            block, (parts, _, bias) = f"blk.{layer.rpartition('.')[2]}", kind.partition("_proj")
            suffix = "bias" if bias else "weight"
            found = tuple(f"{block}.ffn_{part}_exps.{suffix}" for part in parts.split("_"))
        else:
            name += ".weight" * name.endswith(".sinks")
            names = (self._names.get_name(x, (".weight", ".bias")) for x in (name, f"model.{name}"))
            found = (next(filter(None, names), ""),)
        return found if all(member in self.file for member in found) else None

    def read(self, members: tuple[str, ...]) -> Any:
        if len(members) > 1:
            return self._gate_and_up([self.file[member] for member in members])
        tensor, kind = self.file[members[0]], members[0].split(".")[-2]
        if self._architecture == "gemma3" and kind.endswith("norm"):  # The model adds 1 itself.
            return tensor - 1
        if self._architecture != "llama" or kind not in ("attn_q", "attn_k"):
            return tensor
        # Two numbers that turn together are neighbours here, and half a head apart in PyTorch.
        heads = self._size("attention.head_count")
        heads = self._size("attention.head_count_kv", heads) if kind == "attn_k" else heads
        depth, rest = divmod(tensor.shape[-1], heads)
        if rest or depth % 2:
            raise ValueError(f"{self.file.path}: {members[0]!r} is not {heads} heads of pairs")
        order = (*range(0, depth, 2), *range(1, depth, 2))
        if isinstance(tensor, Packed):
            return self_describing(reorder_channels(tensor, order))
        return tensor.reshape(heads, depth)[:, order].reshape(-1)

    def _gate_and_up(self, parts: list[Any]) -> Any:
        """One after the other, but gpt-oss has their channels in turn."""
        if parts[0].ndim == 2:  # Biases, which pass for matrices in a file.
            return np.stack([x.unpack().mT for x in parts], -1).reshape(parts[0].shape[1], -1)
        joined, count = concatenate(parts), parts[0].shape[-1]
        if self._architecture == "gpt-oss":
            joined = reorder_channels(
                joined, tuple(x // 2 + x % 2 * count for x in range(2 * count))
            )
        return self_describing(joined)

    def unused(self, used: Iterable[str]) -> list[str]:
        """The model computes its rotary frequencies from its own configuration."""
        return [name for name in super().unused(used) if not name.startswith("rope_")]

    def _size(self, key: str, default: int = 0) -> int:
        text = str(self.file.metadata.get(f"{self._architecture}.{key}", default))
        if not (text.isdecimal() and 0 < int(text) <= max(len(self.file), 1 << 10)):
            raise ValueError(f"{self.file.path} has no usable {self._architecture}.{key}")
        return int(text)


def source_for(
    file: Weights, model: Any, names: Collection[str], channel_axis: int
) -> TensorSource:
    metadata: Mapping[str, Any] = file.metadata
    if ABOUT in metadata:
        return Saved(file)
    if architecture := metadata.get("general.architecture"):
        return FromGguf(file, str(architecture))
    return StateDict(file, model, names, channel_axis)
