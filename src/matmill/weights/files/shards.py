"""Models that lie in several files: split GGUF, and safetensors with an index."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from matmill.formats.elements import Array
from matmill.lazy import lazy
from matmill.weights.files.ggml import Gguf
from matmill.weights.files.mapping import Weights, read_json
from matmill.weights.packed import Packed

#: As in "model-00002-of-00003.gguf". Some models count from 0, or pad the count to six digits.
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>0?\d{5})(?P<suffix>\.\w+)")

Opener = Callable[[Path], Weights]


class Sharded(Weights):
    """The tensors of all shards. If several have one, `listed` must say which is meant."""

    def __init__(
        self, path: Path, shards: Sequence[Weights], listed: Mapping[str, Weights] | None = None
    ) -> None:
        self._shards, self._holders = shards, dict(listed or {})
        for shard in shards:
            for name in shard:
                other = self._holders.setdefault(name, shard)
                if other is not shard and name not in (listed or ()):
                    raise ValueError(f"tensor {name!r} is both in {other.path} and in {shard.path}")
        super().__init__(path, self._holders, None)
        self.is_converted = all(shard.is_converted for shard in shards)

    @property
    def files(self) -> list[Path]:
        return [shard.path for shard in self._shards]

    @lazy
    def metadata(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for shard in self._shards:
            merged |= {key: x for key, x in shard.metadata.items() if key not in merged}
        return merged

    def stored(self, name: str) -> Any:
        return self._holders[name].stored(name)

    def _make(self, name: str) -> Array | Packed:
        tensor: Array | Packed = self._holders[name][name]
        return tensor


def numbered_like(path: Path) -> list[Path]:
    """The files that its name says it is one of, or else itself."""
    parts = _NUMBERED.fullmatch(path.name)
    if not parts or int(parts["number"]) > int(parts["count"]):
        return [path]
    stem, own, count, suffix = parts.groups()
    numbers = range(min(int(own), 1), int(count) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in numbers]


def without_number(path: Path) -> str:
    """A name that is the same for all shards of one model."""
    return _NUMBERED.sub(r"\g<stem>-of-\g<count>\g<suffix>", path.name)


def from_split(one: Gguf, open_file: Opener) -> Sharded:
    """The model of which `one` is a shard."""
    paths, (_, count, tensors) = numbered_like(one.path), one.split
    if len(paths) != count:
        raise ValueError(
            f"{one.path} is one of {count} shards, which are found by their names. "
            f"Those must end like '-00001-of-{count:05}.gguf'"
        )
    shards = open_all(one.path, paths, lambda path: one if path == one.path else open_file(path))
    for number, shard in enumerate(shards):
        if not isinstance(shard, Gguf) or shard.split != (number, count, tensors):
            raise ValueError(f"{shard.path} is not shard {number + 1} of the model in {one.path}")
    whole = Sharded(one.path, shards)
    if tensors and len(whole) != tensors:
        raise ValueError(f"the shards of {one.path} hold {len(whole)} tensors, but claim {tensors}")
    return whole


def from_index(path: Path, open_file: Opener) -> Sharded:
    places = read_json(path).get("weight_map")
    if not (isinstance(places, dict) and places and all(type(x) is str for x in places.values())):
        raise ValueError(f"{path} is no index: it needs a 'weight_map' from tensors to files")
    paths = {name: _beside(path, name) for name in sorted(set(places.values()))}
    shards = {x.path: x for x in open_all(path, list(dict.fromkeys(paths.values())), open_file)}
    listed = {name: shards[paths[file]] for name, file in places.items()}
    for name, shard in listed.items():
        if name not in shard:
            raise ValueError(f"{path} puts tensor {name!r} in {shard.path}, which lacks it")
    return Sharded(path, list(shards.values()), listed)


def open_all(model: Path, paths: Sequence[Path], open_file: Opener) -> list[Weights]:
    if missing := [path for path in paths if not path.exists()]:
        raise MissingShard(f"{model} needs the missing {some_of([x.name for x in missing])}")
    return list(map(open_file, paths))


class MissingShard(FileNotFoundError, ValueError):
    """A file is not there, and so the model is not whole, which is a ValueError elsewhere."""


def some_of(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def _beside(index: Path, name: str) -> Path:
    relative = PureWindowsPath(name)  # It takes either kind of slash.
    if relative.anchor or ".." in relative.parts or not relative.parts:
        raise ValueError(f"{index} names the shard {name!r}, which is not within its folder")
    return index.parent.joinpath(*relative.parts)
