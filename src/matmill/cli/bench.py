"""`matmill bench`: a sample of products, checked and timed beside NumPy."""

from functools import partial
from typing import NamedTuple

import numpy as np
from rich.console import Console

import matmill as mm
from matmill.cli.display import duration, machine, race, relative_error, table_of, with_progress


class _Case(NamedTuple):
    dtype: str
    m: int
    k: int
    n: int
    packed: bool = False
    batch: tuple[int, ...] = ()


_CASES = [
    _Case("float32", 1, 768, 3072, packed=True),
    _Case("float32", 16, 768, 3072, packed=True),
    _Case("float32", 256, 768, 3072, packed=True),
    _Case("float32", 1000, 1000, 1000),
    _Case("float32", 8, 4096, 4096),
    _Case("float32", 50000, 32, 32),
    _Case("float32", 4, 4, 4, batch=(4096,)),
    _Case("float64", 500, 500, 500),
    _Case("float16", 16, 384, 1536, packed=True),
    _Case("bfloat16", 16, 768, 3072, packed=True),
    _Case("int8", 16, 768, 3072, packed=True),
    _Case("int32", 300, 300, 300),
]
_TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 1e-3, "bfloat16": 1e-2}


def compare_with_numpy(console: Console) -> None:
    figures = ["NumPy", "matmill", "speed-up", "error"]
    table = table_of(["type", "m x k x n", "b"], figures, machine())
    rng = np.random.default_rng(0)
    for dtype, m, k, n, packed, batch in with_progress(console, _CASES, "Timing"):
        a, b = (rng.standard_normal((*batch, *shape), np.float32) for shape in ((m, k), (k, n)))
        a, b = (2 * a).astype(dtype), (2 * b).astype(dtype)
        ours = partial(mm.matmul, a, mm.pack(b) if packed else b)
        shape = "".join(f"{count} of " for count in batch) + f"{m} x {k} x {n}"
        error = relative_error(ours(), a.astype(np.float64) @ b.astype(np.float64))
        if not error <= _TOLERANCES.get(dtype, 0):
            raise ValueError(f"the {dtype} product {shape} is wrong by {error:.1e}")
        numpy_time, our_time = race([partial(np.matmul, a, b), ours], rounds=3)
        speed_up = f"{numpy_time / our_time:.1f}x"
        figures = [duration(numpy_time), duration(our_time), speed_up, f"{error:.0e}"]
        table.add_row(dtype, shape, "packed" if packed else "plain", *figures)
    table.caption = "The error is relative to the float64 product."
    console.print(table)
