"""Converted models in the cache, so that one starts at once the second time.

Like all of the cache, they are only ever a shortcut.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from matmill.jit import disk_cache
from matmill.program import files
from matmill.targets import selection
from matmill.weights.files.atomic import replacing
from matmill.weights.files.native import Safetensors
from matmill.weights.mapped import map_file

T = TypeVar("T")
#: Those that were used longest ago make room. Each write looks at them all, so their number counts.
MOST_BYTES, MOST_FILES = 8 * 10**9, 512


def read(key: str, version: str, reader: Callable[[Safetensors], T]) -> T | None:
    path = _path(key)
    try:
        tensors, _ = files.opened(path, map_file(path), [version])
        with files.blamed(path):
            found = reader(tensors)
    except (OSError, ValueError):
        return None
    with suppress(OSError):  # A new time of change would tell other processes of an overwrite.
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    return found


def write(key: str, size: int, writer: Callable[[BinaryIO], None]) -> None:
    """`size` is about that of the file."""
    path = _path(key)
    with suppress(OSError, ValueError, TypeError):
        if size <= MOST_BYTES:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _make_room(size, path)
            with replacing(path) as file:
                writer(file)


def _make_room(size: int, replaced: Path) -> None:
    statuses = {}
    for path in disk_cache.files("model"):
        with suppress(OSError):
            statuses[path] = path.stat()
    statuses.pop(replaced, None)
    newest_first = sorted(statuses, key=lambda x: -statuses[x].st_atime_ns)
    for count, path in enumerate(newest_first, start=2):
        size += statuses[path].st_size
        if size > MOST_BYTES or count > MOST_FILES:
            with suppress(OSError):
                path.unlink()


def _path(key: str) -> Path:
    return disk_cache.path_of(f"{key} {selection.current().name}", "model")
