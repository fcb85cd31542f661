"""How `transformers` renames and joins a checkpoint's tensors, by that library's own table."""

import copy
import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from matmill.api.channels import concatenate
from matmill.arguments import as_array
from matmill.formats.elements import is_real
from matmill.torch.arrays import as_tensor
from matmill.weights.mapped import release
from matmill.weights.packed import Packed, stacked


class Origin(NamedTuple):
    """The stored tensors of which one of a model's is made."""

    sources: tuple[str, ...]
    #: Takes a list of those. None if there is just one, which stays as it is.
    convert: Callable[[list[Any]], Any] | None = None


def find_origins(model: Any, stored: Collection[str], names: Collection[str]) -> dict[str, Origin]:
    """By the model's `names`. There are none unless it is of `transformers` 5 or later."""
    model, library = getattr(model, "_orig_mod", model), sys.modules.get("transformers")
    if not (library and isinstance(model, library.PreTrainedModel)):
        return {}
    if int(library.__version__.partition(".")[0]) < 5:
        return {}
    loading = importlib.import_module("transformers.core_model_loading")
    mapping = importlib.import_module("transformers.conversion_mapping")
    table, wanted = mapping.get_model_conversion_mapping(model), dict.fromkeys(names, True)
    renamings = [x for x in table if isinstance(x, loading.WeightRenaming)]
    converters = [x for x in table if isinstance(x, loading.WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}

    origins, groups = {}, defaultdict(list)
    for source in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            source, renamings, converters, model.base_model_prefix, wanted
        )
        if name in wanted and pattern is None:
            origins[name] = Origin((source,))
        elif name in wanted:
            groups[name].append((source, pattern))
    for first, pairs in groups.items():
        sources, patterns = zip(*pairs, strict=True)
        conversion = _Conversion(model, by_pattern[patterns[0]], first, patterns)
        for name in conversion.names:
            origins[name] = Origin(sources, partial(conversion.tensor, name))
    return origins


class _Conversion:
    def __init__(self, model: Any, converter: Any, first: str, patterns: Sequence[str]) -> None:
        """`patterns` are those that the sources have matched. `first` is the first target."""
        self._model, self._converter, self._patterns = model, converter, patterns
        targets = converter.target_patterns
        self.names = [first.replace(targets[0], target) for target in targets]

    def tensor(self, name: str, sources: list[Any]) -> Any:
        if not all(is_real(x.dtype) for x in sources if x.ndim > 1):
            raise ValueError(f"load: {name!r} is stored as integers or float8, without scales")
        if (experts := self._packed_experts(sources)) is not None:
            return experts
        converter = copy.deepcopy(self._converter)
        try:
            for pattern, x in zip(self._patterns, sources, strict=True):
                converter.add_tensor(self.names[0], pattern, pattern, _as_stored(x))
            made = converter.convert(self.names[0], model=self._model, config=self._model.config)
            tensor = made[name][0] if isinstance(made[name], list) else made[name]
        except (RuntimeError, LookupError) as error:
            raise ValueError(f"load: the stored tensors do not make {name!r}: {error}") from None
        return as_array(tensor.contiguous())

    def _packed_experts(self, sources: list[Any]) -> Packed | None:
        """One stack, if they are packed alike and the table only stacks them and joins outputs."""
        steps = [(type(x).__name__, getattr(x, "dim", None)) for x in self._converter.operations]
        joins = [("MergeModulelist", 0), ("Concatenate", 1)]
        headers = {x._header if type(x) is Packed else None for x in sources}
        if steps not in (joins[:1], joins) or len(headers) > 1 or None in headers:
            return None
        pairs = list(zip(self._patterns, sources, strict=True))
        kinds = ([x for own, x in pairs if own == y] for y in self._converter.source_patterns)
        first, *others = [stacked(matrices) for matrices in kinds if matrices]
        return concatenate([first, *others]) if others else first


def _as_stored(x: Any) -> torch.Tensor:
    """A packed matrix was (n, k)."""
    tensor = as_tensor(x.unpack().mT if type(x) is Packed else np.array(x))
    release(x)
    return tensor
