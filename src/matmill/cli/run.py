"""`matmill run`: a program as Python would run it, but with NumPy patched."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from matmill.frontends.ufunc_patch import patch_numpy


def run_patched(program: Sequence[str]) -> None:
    """The patch stays to the end, for the program's other threads and its exit handlers."""
    script = Path(program[0])
    sys.argv = list(program)
    if not sys.flags.safe_path:  # In place of our own folder. `runpy` adds a folder or an archive.
        sys.path[0] = str(script.resolve().parent)
    patch_numpy()
    runpy.run_path(program[0], run_name="__main__")
