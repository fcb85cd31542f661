"""What `load` returns."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from matmill.formats.elements import Array
from matmill.weights.packed import Packed


class Weights(Mapping[str, Any]):
    """A file's tensors by name: `Packed` operands and read-only arrays. Each is made on access."""

    def __init__(self, path: Path, names: Collection[str], activations: str | None) -> None:
        self.path, self._names, self._activations = path, names, activations
        self._in_use: WeakValueDictionary[str, Packed] = WeakValueDictionary()

    @property
    @abstractmethod
    def metadata(self) -> dict[str, Any]: ...

    @abstractmethod
    def _make(self, name: str) -> Array | Packed: ...

    def __getitem__(self, name: str) -> Any:
        tensor = self._in_use.get(name) or self._make(name)
        if isinstance(tensor, Packed):
            if self._activations not in (None, tensor.activations):
                tensor = tensor.with_activations(str(self._activations))
            self._in_use[name] = tensor
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {str(self.path)!r}>"

    def _unsupported(self, name: str, type: str) -> ValueError:
        return ValueError(f"{self.path}: tensor {name!r} has type {type}, which is not supported")
