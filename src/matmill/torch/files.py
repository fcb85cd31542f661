"""`save` and `load`: a model at its packed size."""

import copy
import json
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from matmill.formats.catalog import FORMATS
from matmill.formats.elements import is_real
from matmill.progress import shown
from matmill.torch.arrays import as_tensor
from matmill.torch.layers import install
from matmill.torch.places import places_in
from matmill.torch.shortcuts import is_whole
from matmill.torch.sources import ABOUT, FromGguf, Saved, TensorSource, source_for
from matmill.torch.tensors import PackedTensor, as_parameter
from matmill.torch.weights import Form, Recipe, Weight, unpacked
from matmill.weights.files import native
from matmill.weights.files.load import load as load_file
from matmill.weights.files.shards import some_of
from matmill.weights.mapped import release
from matmill.weights.pack import pack
from matmill.weights.packed import Packed
from matmill.weights.packed_conv import PackedConv

Model = TypeVar("Model", bound=nn.Module)

#: Parameters of `transformers` that published checkpoints lack. They mask speech for training.
ONLY_FOR_TRAINING = ("masked_spec_embed",)


class _Slot(NamedTuple):
    """A parameter or a buffer, under one of its names."""

    name: str
    module: nn.Module
    key: str
    tensor: Tensor

    @property
    def is_derived(self) -> bool:
        """Whether it is left out of state dicts, since the model computes it when it is made."""
        return self.key in self.module._non_persistent_buffers_set


def _slots(function: str, model: nn.Module) -> Iterator[_Slot]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model is a {type(model).__name__}, but must be an nn.Module")
    for path, module in model.named_modules(remove_duplicate=False):
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise TypeError(f"{function}: layer {path!r} has extra state, which no file can hold")
        steps = [step for step in path.split(".") if step not in ("", "_orig_mod")]  # If compiled.
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield _Slot(".".join([*steps, key]), module, key, tensor)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model's parameters and buffers, the packed ones as they are, for `load`."""
    tensors: dict[str, Any] = {}
    first_names: dict[int, str] = {}
    aliases, packed = {}, {}
    for name, _, _, tensor in _slots("save", model):
        if tensor.is_meta:
            raise ValueError(f"save: {name!r} is on the meta device, and so has no values")
        if (first := first_names.setdefault(id(tensor), name)) != name:
            aliases[name] = first
        elif type(tensor) is PackedTensor and is_whole(tensor, weight := tensor._weight):
            tensors[name] = weight.matrices
            packed[name] = *weight.form[:2], str(tensor.dtype).removeprefix("torch.")
        else:
            tensors[name] = tensor
    native.save(path, tensors, {ABOUT: json.dumps({"aliases": aliases, "packed": packed})})


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Give a model the weights of a file, in place, and return it. Packed ones are mapped.

    Args:
        model: It may be on the meta device. If it does not suit the file, it stays as it was.
        path: A file from `save`, what `matmill pack` reads or writes, or a GGUF
            of a family that `matmill.llm` takes.
    """
    load_packed(model, path, {}, False, lambda text: warnings.warn(f"load: {text}", stacklevel=4))
    return model


def load_packed(
    model: nn.Module,
    path: str | os.PathLike[str],
    recipes: Mapping[int, Recipe],
    in_logs: bool,
    on_spare: Callable[[str], None],
) -> None:
    """`load`, which packs some parameters as each is read. `recipes` goes by their ids.

    `on_spare` is told of any tensors that the model has no place for.
    """
    slots = list(_slots("load", model))
    names = [slot.name for slot in slots]
    has_channels_last = any(x.form.layout == "kn" and x.key == "weight" for x in places_in(model))
    source = source_for(load_file(path), model, names, channel_axis=int(has_channels_last))
    found = _find(slots, source)
    wanted = {found[x.name]: recipes.get(id(x.tensor)) for x in slots if x.name in found}
    stored = {x: _following(wanted[x], source.read(x)) for x in shown(wanted, "Loading", in_logs)}
    pairs = [(x, stored[found[x.name]]) for x in slots if x.name in found]
    maker = _Maker(model, source, pairs, is_oriented=bool(recipes) or isinstance(source, FromGguf))

    made: dict[tuple[str, ...], Tensor] = {}
    faults = []
    for slot in slots:
        if members := found.get(slot.name):
            shape = maker.shape(slot, members[0], stored[members])
            if shape != slot.tensor.shape:
                faults.append(f"{slot.name!r} has shape {shape}, not {tuple(slot.tensor.shape)}")
            elif _are_codes(stored[members], slot) and not isinstance(source, Saved):
                faults.append(f"{slot.name!r} is stored as {stored[members].dtype}, without scales")
            elif members not in made:
                made[members] = maker.tensor(slot, members[0], stored[members])
    new = {slot.name: made.get(found[slot.name]) for slot in slots if slot.name in found}
    new |= _recomputed(model, [x for x in slots if x.name not in new and x.is_derived])
    unused = (x for x in slots if x.name not in new and x.key in ONLY_FOR_TRAINING)
    new |= {x.name: _zeros_like(x.tensor) if x.tensor.is_meta else x.tensor for x in unused}
    missing = [
        x.name for x in slots if x.name not in new and (x.tensor.is_meta or not x.is_derived)
    ]
    spare = source.unused(x for members in stored for x in members)
    no_place = f"the model has no place for {some_of(spare)}"
    _check(source, missing, faults, [no_place] if spare and source.is_exact else [])
    if spare:
        on_spare(no_place)

    for name, module, key, _ in slots:
        if type(tensor := new.get(name)) is PackedTensor:
            install(module, key, tensor)
        elif tensor is not None:
            (module._parameters if key in module._parameters else module._buffers)[key] = tensor  # type: ignore[assignment]


def _following(recipe: Recipe | None, stored: Any) -> Any:
    """What does not suit the recipe stays, and gets its error later."""
    if not recipe or recipe.form.layout == "conv":
        return stored
    if type(stored) is Packed:
        return stored if recipe.format in (None, stored.format) else pack(stored, recipe.format)
    if stored.shape != recipe.form.shape or not is_real(stored.dtype):
        return stored
    packed = pack(stored.mT if recipe.form.layout == "nk" else stored, recipe.format)
    release(stored)
    return packed


def _zeros_like(x: Tensor) -> Tensor:
    return nn.Parameter(torch.zeros_like(x, device="cpu"), x.requires_grad)


def _are_codes(stored: Any, slot: _Slot) -> bool:
    """Whether it is no weight by itself. A buffer, such as a mask, may be stored in any type."""
    is_weight = slot.key in slot.module._parameters and slot.tensor.is_floating_point()
    return is_weight and not is_real(stored.dtype)


def _find(slots: list[_Slot], source: TensorSource) -> dict[str, tuple[str, ...]]:
    """The file's names for each of the model's. Of tied tensors it need have only one."""
    own = {slot.name: members for slot in slots if (members := source.members(slot.name))}
    tied = {id(slot.tensor): own[slot.name] for slot in reversed(slots) if slot.name in own}
    return {x.name: tied[id(x.tensor)] for x in slots if id(x.tensor) in tied} | own


def _check(source: TensorSource, missing: list[str], faults: list[str], others: list[str]) -> None:
    problems = [f"it lacks {some_of(missing)}"] if missing else []
    problems += faults[:3] + [f"{len(faults) - 3} more do not fit"] * (len(faults) > 3)
    problems += others
    if problems:
        raise ValueError(f"load: {source.file.path} does not suit the model: {'; '.join(problems)}")


class _Maker:
    """Makes the model's tensors from the file's."""

    def __init__(
        self,
        model: nn.Module,
        source: TensorSource,
        pairs: list[tuple[_Slot, Any]],
        is_oriented: bool,
    ) -> None:
        """`is_oriented` says that each packed matrix is its layer's (k, n)."""
        self._source, self._is_oriented = source, is_oriented
        self._forms = {(id(x.module), x.key): x.form for x in places_in(model)}
        # `matmill pack` takes a stored matrix for (n, k) unless it is told otherwise, and does not
        # note which it was. The matrices that are not square tell.
        shapes = [(x.shape, y.tensor.shape) for y, x in pairs if type(x) is Packed and x.ndim == 2]
        telling = [own == wanted for own, wanted in shapes if own[-2:] != own[:-3:-1]]
        self._layout = "kn" if telling and all(telling) and not source.is_exact else "nk"

    def shape(self, slot: _Slot, member: str, stored: Any) -> tuple[int, ...]:
        return (
            self._form(slot, member, stored).shape if isinstance(stored, Packed) else stored.shape
        )

    def tensor(self, slot: _Slot, member: str, stored: Any) -> Tensor:
        """A file from `save` also decides the type, so that the results have the same bits."""
        old, source = slot.tensor, self._source
        is_parameter = slot.key in slot.module._parameters
        if not isinstance(stored, Packed):
            values = as_tensor(stored if stored.flags.writeable else np.array(stored))
            release(stored)
            values = values if isinstance(source, Saved) else values.to(old.dtype)
        elif isinstance(source, Saved):
            form = self._form(slot, member, stored)
            packed = PackedConv(form.shape, stored, "auto") if form.layout == "conv" else stored
            values = PackedTensor(Weight(form, packed), getattr(torch, source.packed[member][2]))
        else:
            values = self._for_place(slot, self._form(slot, member, stored), stored)
        if type(values) is PackedTensor:
            return as_parameter(values, old.requires_grad) if is_parameter else values.clone()
        return nn.Parameter(values, old.requires_grad) if is_parameter else values

    def _for_place(self, slot: _Slot, form: Form, stored: Packed) -> Tensor:
        wanted, dtype = self._forms.get((id(slot.module), slot.key)), slot.tensor.dtype
        if wanted == form:
            return PackedTensor(Weight(form, stored), dtype)
        values = unpacked(stored, form.layout, dtype)
        if wanted is None or wanted.layout == "conv":
            return values
        format = stored.format if stored.format in FORMATS else None  # It was packed the other way.
        return PackedTensor(Recipe(wanted, format, stored.activations).follow(values), dtype)

    def _form(self, slot: _Slot, member: str, stored: Packed) -> Form:
        """The form of the tensor that `stored` was packed from."""
        if stored.side != "rhs" or stored.ndim < 2:
            raise ValueError(f"load: {member!r} is not packed as a layer's weight")
        *batch, k, n = stored.shape
        if not isinstance(self._source, Saved):
            wanted = self._forms.get((id(slot.module), slot.key))  # A stack has k where it says.
            layout = "nk" if self._is_oriented else self._layout
            if (batch or self._is_oriented) and wanted and wanted.layout != "conv":
                layout = wanted.layout
            return Form(layout, (*batch, n, k) if layout == "nk" else stored.shape)
        layout, shape, dtype = self._source.packed.get(member, ("", (), ""))
        fits = {
            "nk": shape == (*batch, n, k),
            "kn": shape == stored.shape,
            "conv": len(batch) == 1 < len(shape) - 1
            and (shape[0], math.prod(shape[1:])) == (batch[0] * n, k),
        }
        if not (fits.get(layout) and isinstance(getattr(torch, dtype, None), torch.dtype)):
            raise ValueError(f"{self._source.file.path}: tensor {member!r} is damaged")
        return Form(layout, shape, batch[0] if layout == "conv" else 1)


def _recomputed(model: nn.Module, slots: list[_Slot]) -> dict[str, Any]:
    """Recompute the derived buffers on the meta device, where `transformers` can."""
    initialize, found = getattr(model, "_init_weights", None), {}
    for name, module, key, tensor in slots:
        if not (initialize and tensor.is_meta):
            continue
        results = []
        for filler in (0, 1):  # What it leaves alone differs between the two.
            twin = copy.copy(module)
            children = module._modules.items()
            twin._modules = {x: y and copy.deepcopy(y).to("meta") for x, y in children}
            twin._parameters = {
                x: y if y is None else nn.Parameter(torch.empty(y.shape, device="meta"))
                for x, y in module._parameters.items()
            }
            twin._buffers = {
                x: y if y is None else torch.full_like(y, filler, device="cpu")
                for x, y in module._buffers.items()
            }
            with torch.device("cpu"), torch.no_grad():
                initialize(twin)
            results.append(getattr(twin, key))
        if torch.equal(*results):
            found[name] = results[0]
    return found
