"""The values of a packed weight in memory of their own, for state dicts and for NumPy."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "a packed weight cannot change in place: assign to the layer's weight, or change a clone()"
    )


class Snapshot(torch.Tensor):
    """A write to it or to a view of it could not reach the model, and so raises."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            given = [x for x in tree_leaves((arguments, options)) if type(x) is cls]
            versions = [x._version for x in given]
            result = function(*arguments, **options or {})
            if versions != [x._version for x in given]:
                refuse_write()
            return tree_map(lambda x: _guarded(x, given), result, is_leaf=_is_size)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy belongs to no model, so it is a plain tensor."""
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()


def _is_size(x: Any) -> bool:
    return type(x) is torch.Size


def _guarded(result: Any, sources: list[Snapshot]) -> Any:
    if type(result) is np.ndarray and not result.flags.owndata:
        result.flags.writeable = False
    if type(result) is torch.Tensor and any(_is_alias(result, x) for x in sources):
        return result.as_subclass(Snapshot)
    return result
