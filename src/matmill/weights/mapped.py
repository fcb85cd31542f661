"""Files that are mapped. Writing over one would change its weights, or kill the process."""

import mmap
import os
import time
import weakref
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from matmill.formats.elements import Array

#: The clock that stamps files may stand still for so many seconds.
_TICK = 0.011
_LFS_POINTER = b"version https://git-lfs"

Identity = tuple[int, ...]
_mapped: weakref.WeakValueDictionary[Identity, "MappedFile"] = weakref.WeakValueDictionary()


class MappedFile(mmap.mmap):
    path: Path
    identity: Identity
    #: When its status last changed, which tells even a rewrite that has restored its time.
    changed: int
    _descriptor: int

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        """A file that is mapped already, and has not changed, is not mapped again."""
        with path.open("rb") as file:
            age = time.time() - os.fstat(file.fileno()).st_mtime
            if 0 <= age < _TICK:  # Or a write right after this would leave the same stamp.
                time.sleep(_TICK - age)
            identity = _identity(file.fileno())
            new = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            new.path, new.identity, new._descriptor = path, identity, os.dup(file.fileno())
        weakref.finalize(new, os.close, new._descriptor).atexit = False
        known = _mapped.setdefault(identity, new)
        known.changed = os.fstat(new._descriptor).st_ctime_ns
        return known

    def array(self) -> Array:
        return np.ndarray(len(self), np.uint8, self)

    def check(self) -> None:
        if _identity(self._descriptor) != self.identity:
            raise ValueError(
                f"{self.path} has been overwritten since it was loaded, so load it again. "
                "To keep loaded weights valid, replace the file by renaming, as matmill.save does"
            )


def _identity(descriptor: int) -> Identity:
    """Without the time of the last change of status, which renaming and replacing move too."""
    status = os.fstat(descriptor)
    return status.st_mtime_ns, status.st_size, status.st_ino, status.st_dev


def map_file(path: Path) -> Array:
    if path.stat().st_size < 8 or not path.is_file():
        raise ValueError(
            f"{path} is not a whole safetensors, GGUF or ONNX file: it is empty or no file"
        )
    memory = MappedFile.open(path).array()
    if memory[: len(_LFS_POINTER)].tobytes() == _LFS_POINTER:
        raise ValueError(f"{path} is only a Git LFS pointer: run 'git lfs pull' to get the weights")
    return memory


def external_path(model: Path, location: str) -> Path:
    """The file that a model names for its data. A download's cache has links for both."""
    ways = PurePosixPath(location), PureWindowsPath(location)
    if any(x.anchor or ".." in x.parts for x in ways):
        raise ValueError(f"its location {location!a:.200} must be relative, with no '..'")
    real = Path(os.path.realpath(model.parent / location))
    if not any(map(real.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise ValueError(f"its location {location!a:.200} leads out of the model's folder")
    if not (os.path.isfile(real) and real.stat().st_size):
        raise ValueError(f"its file {location!a:.200} is missing or empty, beside {model}")
    return real


def file_of(array: Array) -> MappedFile | None:
    owner: Any = array.base
    while type(owner) is np.ndarray:
        owner = owner.base
    return owner if type(owner) is MappedFile else None


def release(array: Any) -> None:
    """Let go of the pages of a mapped array that has been copied. Reading brings them back."""
    file = file_of(array) if type(array) is np.ndarray and array.size else None
    if file and hasattr(mmap, "MADV_DONTNEED"):  # Windows trims them by itself.
        start = array.ctypes.data - file.array().ctypes.data
        skipped = start % mmap.PAGESIZE
        file.madvise(mmap.MADV_DONTNEED, start - skipped, array.nbytes + skipped)


def checking(files: Collection[Identity], function: Callable[..., None]) -> Callable[..., None]:
    """`function` after a check of some files. Its arguments must keep them mapped."""

    def checked(*arguments: Any) -> None:
        for identity in files:
            _mapped[identity].check()
        function(*arguments)

    return checked if files else function
