"""The suite contract."""

from collections.abc import Iterator

import numpy as np
import pytblis
import torch

import matmill as mm
from benchmarks import peers
from benchmarks.floats import TOLERANCES, random
from benchmarks.harness import OURS, Case
from matmill.formats.elements import element_of
from matmill.targets.target import MULTIPLY_ADD

#: A name, the type, the equation, and each label's length where it is not the default.
CONTRACTIONS = [
    ("four-index transform", "f8", "pi,qj,ijkl,rk,sl->pqrs", 40, {}),
    ("attention scores", "f4", "bqhd,bkhd->bhqk", 256, {"b": 4, "h": 12, "d": 64}),
    ("attention values", "f4", "bhqk,bkhd->bqhd", 256, {"b": 4, "h": 12, "d": 64}),
    ("rank 4", "f8", "aebf,dfce->abcd", 32, {}),
    ("rank 4", "f4", "aecf,bfde->abcd", 36, {}),
    ("rank 4 by a matrix", "f8", "ebad,ce->abcd", 48, {}),
    ("rank 5 by a matrix", "f4", "efbad,cf->abcde", 24, {}),
    ("rank 4 to rank 6", "f8", "dega,gfbc->abcdef", 14, {"g": 24}),
    ("rank 6 by rank 4", "f4", "abcdef,gfdb->agce", 16, {"g": 48}),
]


def contract(threads: int) -> Iterator[Case]:
    pytblis.set_num_threads(threads)
    for case in CONTRACTIONS:
        yield _contraction_case(*case)


def _contraction_case(name: str, dtype: str, equation: str, default: int, lengths: dict) -> Case:
    shapes = [
        [lengths.get(x, default) for x in term] for term in equation.split("->")[0].split(",")
    ]
    arrays = [random(tuple(shape), dtype, seed) for seed, shape in enumerate(shapes)]
    tensors, path = list(map(peers.tensor, arrays)), np.einsum_path(equation, *arrays)[0]
    contestants = {
        OURS: lambda: mm.einsum(equation, *arrays),
        "NumPy": lambda: np.einsum(equation, *arrays, optimize=path),
        "PyTorch": lambda: torch.einsum(equation, *tensors),
        "pytblis": lambda: pytblis.einsum(equation, *arrays, optimize=path),
    }
    expected = np.einsum(equation, *(array.astype(float) for array in arrays), optimize=path)
    problems = [
        getattr(plan, "problem", None) for plan in mm.explain(mm.einsum, equation, *arrays).plans
    ]
    work = sum(int(np.prod(p.shape)) * p.products[0].depth for p in problems if p and p.products)
    type = arrays[0].dtype
    nbytes = sum(array.nbytes for array in arrays) + expected.size * type.itemsize
    dot = MULTIPLY_ADD[element_of(type)]
    return Case(
        f"{name}, {type} {equation}",
        contestants,
        expected,
        TOLERANCES[type.name],
        dot,
        work,
        nbytes,
    )
