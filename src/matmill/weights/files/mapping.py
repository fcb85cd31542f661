"""What `load` returns, and the JSON files that come with a model."""

import json
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from matmill.formats.elements import Array
from matmill.typing import Narrowing
from matmill.weights.mapped import file_of
from matmill.weights.packed import Packed

#: The index of the largest models takes a tenth of this.
_LARGEST_JSON = 256 << 20


class Weights(Mapping[str, Any]):
    """A file's tensors by name: `Packed` operands and read-only arrays. Each is made on access."""

    #: Whether a converter has written it, so that the settings beside it are not its own.
    is_converted = False

    def __init__(
        self, path: Path, names: Collection[str], activations: Narrowing | None, memory: Any = None
    ) -> None:
        """`memory` is that of the file, if there is just one."""
        self.path, self._names, self._activations = path, names, activations
        self._file = None if memory is None else file_of(memory)
        self._in_use: WeakValueDictionary[str, Packed] = WeakValueDictionary()

    @property
    @abstractmethod
    def metadata(self) -> dict[str, Any]: ...

    @property
    def files(self) -> list[Path]:
        return [self.path]

    def stored(self, name: str) -> Any:
        """A tensor, or else its bytes, if its type is not supported but `save` can copy it."""
        return self[name]

    @abstractmethod
    def _make(self, name: str) -> Array | Packed: ...

    def _check_unchanged(self) -> None:
        if self._file:
            self._file.check()

    def __getitem__(self, name: str) -> Any:
        self._check_unchanged()
        tensor = self._in_use.get(name) or self._make(name)
        if isinstance(tensor, Packed):
            if self._activations and self._activations != tensor.activations:
                tensor = tensor.with_activations(self._activations)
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


def read_json(path: Path) -> dict[str, Any]:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    if path.stat().st_size > _LARGEST_JSON:
        raise ValueError(f"{path} is larger than {_LARGEST_JSON >> 20} MB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON in Unicode: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, in braces")
    return content
