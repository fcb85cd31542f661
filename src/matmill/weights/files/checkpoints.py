"""Quantized checkpoints, in which several stored tensors make one matrix."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from matmill.formats.elements import Array, is_real
from matmill.lazy import lazy
from matmill.weights.files import compressed, quantized
from matmill.weights.files.mapping import Weights
from matmill.weights.files.settings import SCHEMES, Settings
from matmill.weights.mapped import release
from matmill.weights.packed import Packed

#: The last parts of names, in the schemes that are in use: those of codes, and of what else it
#: takes to read them. The scales of activations are not among those.
_CODES = re.compile(r"weight|_blocks$|^W_q$")
_COMPANIONS = re.compile(r"scale|zero|g_idx|absmax|SCB|biases|^weight_shape$")
_OF_ACTIVATIONS = re.compile(r"input|output|activation|_act$|^[qkv]+_scale$")
_FLOAT8_SCALES = re.compile(r"(weight_scale|_scale_inv)$")

Reader: TypeAlias = Callable[[], Array | Packed]


class Layer(NamedTuple):
    """Stored tensors that belong together, the codes first."""

    #: That of their matrix.
    name: str
    members: list[str]
    #: Checks them, and raises ValueError for a variant that is not handled.
    #: None for float8 that can only be copied.
    prepare: Callable[[], Reader] | None


class Checkpoint:
    def __init__(self, tensors: Weights, channel_axis: int) -> None:
        """A plain matrix has its output channels along `channel_axis`."""
        self._tensors, self._channel_axis = tensors, channel_axis
        self._companions = defaultdict(list)
        for name in filter(_is_companion, tensors):
            self._companions[name.rpartition(".")[0]].append(name)

    def layers(self) -> Iterator[Layer]:
        """A tensor may be in several, of which the last counts."""
        layers = [
            layer for x in self._tensors if not _is_companion(x) and (layer := self._layer(x))
        ]
        if not (layers or self._tensors.is_converted):
            self.settings.check()  # Floats too may have been changed, by a rotation for instance.
        for name in filter(_FLOAT8_SCALES.search, self._tensors):  # Their codes may be elsewhere.
            yield Layer(name, [name], None)
        yield from layers

    def _layer(self, name: str) -> Layer | None:
        module, dot, leaf = name.rpartition(".")
        members = [name, *self._companions[module], *self._companions[name]]
        if leaf == "qweight":
            return Layer(f"{module}{dot}weight", members, partial(self._words, members))
        if not members[1:]:
            return None
        codes = self._tensors.stored(name)
        if not isinstance(codes, np.ndarray) or codes.ndim < 2 or is_real(codes.dtype):
            return None
        if codes.dtype.name.startswith("float8"):
            own = [x for x in members if x.startswith(f"{name}_")]
            members = members if leaf == "weight" else [name, *own]
            is_read = members[1:] and codes.ndim == 2 and codes.dtype.name in quantized.TYPES
            return Layer(name, members, partial(self._float8, members) if is_read else None)
        if (
            leaf.endswith("_blocks")
            and f"{(stem := name.removesuffix('_blocks'))}_scales" in members
        ):
            members = [name, f"{stem}_scales"]
            return Layer(stem, members, partial(self._mxfp4, members))
        if leaf in ("weight", "weight_packed"):
            return Layer(name.removesuffix("_packed"), members, partial(self._integers, members))
        return Layer(name, members, partial(self._refuse, members)) if _CODES.search(leaf) else None

    def reader(self, layer: Layer) -> Reader:
        """Check a layer. The stored tensors leave memory once it has been read."""
        if not layer.prepare:
            raise ValueError("float8 is read only as a matrix of E4M3 or E5M2 with its scales")
        if layer.name != layer.members[0] and layer.name in self._tensors:
            raise ValueError(f"it is stored, and so is {layer.members[0]!r}")
        read = layer.prepare()

        def read_and_release() -> Array | Packed:
            matrix = read()
            for name in layer.members:
                release(self._tensors.stored(name))
            return matrix

        return read_and_release

    def _integers(self, members: list[str]) -> Reader:
        if self.settings.method != "compressed-tensors":
            self._refuse(members)
        self.settings.check()
        return compressed.prepare_integers(self._parts(members), self.settings.values)

    def _mxfp4(self, members: list[str]) -> Reader:
        if self.settings.method not in (None, "mxfp4"):
            self._refuse(members)
        self.settings.check()
        return compressed.prepare_mxfp4(*self._parts(members).values())

    def _parts(self, members: list[str]) -> dict[str, Any]:
        return {_leaf(name): self._tensors[name] for name in members}

    def _words(self, members: list[str]) -> Reader:
        read = quantized.prepare_words(self._parts(members), self.settings.values)
        self.settings.check()
        return read

    def _float8(self, members: list[str]) -> Reader:
        codes, scales, *others = (self._tensors[name] for name in members)
        if others or not quantized.SCALES.search(_leaf(members[1])):
            self._refuse(members)
        self.settings.check()
        return quantized.prepare_float8(codes, scales, self.settings.values, self._channel_axis)

    def _refuse(self, members: list[str]) -> NoReturn:
        method, leaves = self.settings.method, ", ".join(map(_leaf, members))
        scheme = f"the scheme {method!r}" if method else "the scheme"
        raise ValueError(f"{scheme} of its {leaves} is none of {SCHEMES}")

    @lazy
    def settings(self) -> Settings:
        return Settings(self._tensors)


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as cause:
        raise ValueError(f"tensor {name!r}: {cause}") from None


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_companion(name: str) -> bool:
    return bool(_COMPANIONS.search(_leaf(name))) and not _OF_ACTIVATIONS.search(_leaf(name))
