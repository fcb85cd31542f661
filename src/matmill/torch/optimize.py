"""Choosing the weights of a model, and packing them."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from matmill.arguments import check_choice
from matmill.formats.catalog import ACTIVATIONS, FORMATS, has_scales
from matmill.torch.calibration import calibrated
from matmill.torch.layers import install
from matmill.torch.places import WeightPlace, places_in
from matmill.torch.tensors import PackedTensor, as_parameter
from matmill.torch.weights import Form, Recipe, Weight
from matmill.typing import Format, Narrowing
from matmill.weights import policy

Model = TypeVar("Model", bound=nn.Module)
Chooser = Callable[[str, nn.Module], Format | Literal[False] | None]

#: The share of the weights that may stay unpacked without a word.
_MOST_UNPACKED = 0.1
_MOST_NAMED = 3


class _Change(NamedTuple):
    """One parameter, and the places that are to share its packed form."""

    values: Tensor
    weight: Weight
    places: list[WeightPlace]


def optimize(
    model: Model,
    format: Format | Chooser | None = None,
    *,
    activations: Narrowing | None = None,
    example: Any = None,
) -> Model:
    """Pack the model's weights in place, for inference on the CPU, and return it.

    Args:
        model: Its linear layers, attention projections, experts and convolutions are packed, with
            the embeddings that are tied to one. If one cannot be, the model stays as it was.
        format: As for `matmill.pack`. A layer that scores a vocabulary gets 16 bits in place of
            "int8", and q8_0 in place of fewer bits.
            Or a function of (name, module) that gives a format, or False to skip that layer.
            Convolutions keep their own type in place of a block format.
        activations: As for `matmill.pack`.
        example: A tensor, a tuple of arguments or a dict of keyword arguments. The model is run on
            it, and each layer whose error would be large gets a safer mode.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize: model is a {type(model).__name__}, but must be an nn.Module")
    if not callable(format):
        check_choice("optimize", "format", format, (None, *FORMATS))
    check_choice("optimize", "activations", activations, (None, *ACTIVATIONS))

    places = list(places_in(model))
    chosen = dict(_recipes(model, places, format, activations))
    changes = _packed(chosen)
    if example is not None:
        weights = calibrated(model, example, [(x.values, x.weight) for x in changes])
        changes = [x._replace(weight=y) for x, y in zip(changes, weights, strict=True)]

    tables = [place for place in places if place.is_table]
    for values, weight, holders in changes:
        parameter = as_parameter(PackedTensor(weight, values.dtype), values.requires_grad)
        tied = [x for x in tables if x.parameter is values and weight.form.layout == "nk"]
        for place in (*holders, *tied):
            install(place.module, place.key, parameter)
    _warn_of_the_rest(model, [place for place in places if place not in chosen])
    return model


def recipes_with_tables(model: nn.Module, format: Format | None) -> dict[int, Recipe]:
    """By the ids of the parameters. A table of the vocabulary is packed as its output layer is."""
    places = list(places_in(model))
    recipes = {id(x.parameter): recipe for x, recipe in _recipes(model, places, format, None)}
    for x in (x for x in places if x.is_table):
        is_words = x.module is model.get_input_embeddings()  # type: ignore[operator]
        own = policy.for_vocabulary(format, is_bfloat16=False) if is_words else None
        recipes.setdefault(id(x.parameter), Recipe(x.form, own, None))
    return recipes


def _recipes(
    model: nn.Module, places: list[WeightPlace], format: Any, activations: Narrowing | None
) -> Iterator[tuple[WeightPlace, Recipe]]:
    """Each place that is to be packed, with its recipe."""
    outputs = _output_weights(model, places) if isinstance(format, str) else set()
    for place in places:
        if place.is_table:
            continue
        chosen = format(place.path, place.module) if callable(format) else format
        if chosen is False:
            continue
        try:
            check_choice("optimize", "format", chosen, (None, *FORMATS))
        except ValueError as error:
            raise ValueError(f"layer {place.path!r}: {error}") from None
        if place.form.layout == "conv":
            chosen = policy.for_convolution(
                chosen, activations, place.form.shape, place.form.groups
            )
        safer = chosen
        if id(place.parameter) in outputs:
            safer = policy.for_vocabulary(chosen, place.parameter.dtype == torch.bfloat16)
        is_half = safer != chosen and not has_scales(safer)
        yield place, Recipe(place.form, safer, None if is_half else activations)


def _output_weights(model: nn.Module, places: list[WeightPlace]) -> set[int]:
    """The weights that score a vocabulary."""
    tables = [place for place in places if place.is_table]
    found = {id(place.parameter) for place in tables}
    for module in model.modules():
        if find := getattr(module, "get_output_embeddings", None):
            found.add(id(getattr(find(), "weight", None)))
    matrices = [x for x in places if x.form.layout == "nk" and not x.is_table]
    if matrices and any(matrices[-1].form.shape[0] == x.form.shape[0] for x in tables):
        found.add(id(matrices[-1].parameter))
    return found


def _packed(chosen: dict[WeightPlace, Recipe]) -> list[_Change]:
    changes: dict[tuple[int, Form], _Change] = {}
    kept = set()
    for place, recipe in chosen.items():
        values = place.parameter
        if (key := (id(values), place.form)) not in changes:
            try:
                weight = _weight_for(values, recipe)
            except (TypeError, ValueError) as error:
                raise type(error)(f"layer {place.path!r}: {error}") from None
            changes[key] = _Change(values, weight, [])
            if recipe.format is None and has_scales(weight.recipe.format):
                kept.add(str(weight.recipe.format))
        changes[key].places.append(place)
    if kept:
        listed = ", ".join(sorted(kept))
        warnings.warn(f"optimize: layers stay in {listed}; name a format to repack", stacklevel=3)
    return list(changes.values())


def _weight_for(values: Tensor, recipe: Recipe) -> Weight:
    """Pack a parameter. One that is packed already keeps its format, unless another is named."""
    if type(values) is PackedTensor and values._weight.form == recipe.form:
        old: Weight = values._weight
        if recipe.format in (None, old.recipe.format):
            return old.with_activations(recipe.activations)
    return recipe.follow(values)


def _warn_of_the_rest(model: nn.Module, left: list[WeightPlace]) -> None:
    """Tables that are only looked up do not count, nor layers that the caller has skipped."""
    excused = {id(place.parameter) for place in left}
    parameters = model.named_parameters()
    weights: dict[str, Tensor] = {
        name: x for name, x in parameters if x.ndim > 1 and id(x) not in excused
    }
    tables = {id(x.parameter) for x in left if x.is_table}
    total = sum(x.numel() for x in model.parameters() if x.ndim > 1 and id(x) not in tables)
    sizes = {name: x.numel() for name, x in weights.items() if type(x) is not PackedTensor}
    if sum(sizes.values()) > _MOST_UNPACKED * total:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_NAMED]
        warnings.warn(
            f"optimize: {sum(sizes.values()) / total:.0%} of the weights stay unpacked, since it "
            f"does not know their layers. The largest are {', '.join(map(repr, largest))}",
            stacklevel=3,
        )
