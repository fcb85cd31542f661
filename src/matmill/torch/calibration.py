"""Safer modes for the layers that an example shows to need them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.utils._python_dispatch import TorchDispatchMode

from matmill.formats.catalog import has_scales
from matmill.torch.tensors import PackedTensor
from matmill.torch.weights import Weight

#: A layer's error may be this share of how much its outputs vary, as root mean squares.
_TOLERANCE = 0.02
#: A safer mode is slower, and so is worth it only if it divides the error by this.
_WORTHWHILE = 1.3


def calibrated(
    model: nn.Module, example: Any, weights: Sequence[tuple[Tensor, Weight]]
) -> list[Weight]:
    """For each of the model's parameters with its packed form: that form, or a safer one."""
    judge = _Judge(weights)
    modes = {module: module.training for module in model.modules()}
    had_fast_path = mha.get_fastpath_enabled()
    try:
        # So `linear` and its like arrive whole, and not as parts of larger operators.
        mha.set_fastpath_enabled(False)
        with torch.inference_mode(), torch.random.fork_rng([]), judge:
            if isinstance(example, Mapping):
                model.eval()(**example)
            else:
                model.eval()(*example if isinstance(example, tuple) else (example,))
    finally:
        mha.set_fastpath_enabled(had_fast_path)
        for module, training in modes.items():
            module.training = training
    return judge.weights


class _Judge(TorchDispatchMode):
    """Repeats each operator that reads one of the weights, with that weight packed."""

    def __init__(self, weights: Sequence[tuple[Tensor, Weight]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.originals = [values for values, _ in weights]
        self.weights = [weight for _, weight in weights]
        self._numbers = {
            id(values): number
            for number, (values, weight) in enumerate(weights)
            if has_scales(weight.recipe.format) and values.is_contiguous()
        }

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        result = operator(*arguments, **options)
        is_product = isinstance(result, Tensor) and not operator.is_view and len(arguments) > 1
        if not is_product or operator._schema.is_mutable or not result.is_floating_point():
            return result
        for position, view in enumerate(arguments[1:], start=1):
            base = view._base if isinstance(view, Tensor) and view._is_view() else view
            if (number := self._numbers.get(id(base))) is None:
                continue

            def error(weight: Weight, position: int = position, base: Any = base) -> float:
                view, given = arguments[position], list(arguments)
                offset = view.storage_offset() - base.storage_offset()
                given[position] = PackedTensor(
                    weight, view.dtype, view.shape, view.stride(), offset
                )
                return _relative_error(operator(*given, **options), result, weight.form.layout)

            self._choose(number, error)
        return result

    def _choose(self, number: int, error_with: Any) -> None:
        least = error_with(self.weights[number])
        for safer in _safer(self.originals[number], self.weights[number]):
            if not least > _TOLERANCE:
                return
            if (error := error_with(safer)) * _WORTHWHILE < least:
                self.weights[number], least = safer, error


def _safer(values: Tensor, weight: Weight) -> Iterator[Weight]:
    """Safer forms of a weight, the fastest first."""
    recipe = weight.recipe
    if recipe.form.layout == "conv":
        yield recipe._replace(format=None).follow(values)
        return
    if recipe.format == "int8":  # A scale for each block confines an outlier's harm to that block.
        yield (weight := recipe._replace(format="q8_0").follow(values))
    yield weight.with_activations("exact")


def _relative_error(result: Tensor, exact: Tensor, layout: str) -> float:
    """What is the same in every row tells the next layer nothing, and would hide the error."""
    axis = 1 if layout == "conv" else -1
    result, exact = (
        x.movedim(axis, -1).reshape(-1, x.shape[axis]).float() for x in (result, exact)
    )
    varying = exact - exact.mean(0) if len(exact) > 1 else exact
    return float((result - exact).norm() / varying.norm())
