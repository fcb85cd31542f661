"""Kernels and the plans of programs, on disk: one checksummed file each, written atomically.

The cache is only ever a shortcut. Whatever is wrong with it costs a compilation.
"""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Literal

import platformdirs

Kind = Literal["kernel", "plan", "model"]

_PACKAGE = Path(__file__).parent.parent
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("MATMILL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))  # Only a shell does that, and only without quotes.
    return platformdirs.user_cache_path("matmill", appauthor=False)


def files(kind: Kind = "kernel") -> list[Path]:
    return list(directory().glob(f"*.{kind}"))


def read(key: str, kind: Kind = "kernel") -> bytes | None:
    """What is stored under `key`, if it is there and whole."""
    path = path_of(key, kind)
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    return code if checksum == _checksum(path, code) else None


def write(key: str, code: bytes, kind: Kind = "kernel") -> None:
    path = path_of(key, kind)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)


def is_writable() -> bool:
    write("a trial", b"", "plan")
    try:
        path_of("a trial", "plan").unlink()
    except OSError:
        return False
    return True


def path_of(key: str, kind: Kind) -> Path:
    name = hashlib.sha256(source_digest(_PACKAGE) + key.encode()).hexdigest()[:40]
    return directory() / f"{name}.{kind}"


def _checksum(path: Path, code: bytes) -> bytes:
    # The name is part of it, so that one kernel's file never passes for another's.
    return hashlib.sha256(path.name.encode() + code).digest()


@cache
def source_digest(package: Path) -> bytes:
    """Changes when any module under `package` is edited, added, moved or removed."""
    digest = hashlib.sha256()
    # A .pyc outside __pycache__ is a module of an installation that has no sources.
    for folder, folders, names in os.walk(package):  # `pathlib` would take three times as long.
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith((".py", ".pyc"))):
            with open(path := os.path.join(folder, name), "rb", buffering=0) as module:
                digest.update(os.fsencode(path.removeprefix(str(package))))
                digest.update(hashlib.sha256(module.read()).digest())
    return digest.digest()
