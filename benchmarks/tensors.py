"""The suite contract."""

import math
import string
from collections.abc import Iterator

import numpy as np
import pytblis
import torch
from scipy.linalg import blas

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
    ("rank 4", "c16", "aebf,dfce->abcd", 24, {}),
    (
        "two sites of a chain",
        "c16",
        "xwa,asb,wvst,bzc->xtvzc",
        96,
        {"s": 2, "t": 2, "z": 2, "w": 5, "v": 5},
    ),
    ("four-index transform", "c8", "pi,qj,ijkl,rk,sl->pqrs", 32, {}),
]
#: The types of a and b, and m, k and n.
COMPLEX = [
    *((x, x, size, size, size) for x in ("c8", "c16") for size in (64, 250, 1000)),
    ("c8", "c8", 8, 2048, 2048),
    ("c16", "c16", 2000, 2000, 1),
    ("c16", "c16", 20000, 32, 32),
    ("f8", "c16", 500, 500, 500),
    ("c8", "f4", 500, 500, 500),
]
#: The type, the product and the shape of A.
SYMMETRIC = [
    *((x, "A.T @ A", shape) for x in ("f4", "f8") for shape in ((20000, 64), (2000, 1000))),
    *((x, "A @ A.T", shape) for x in ("f4", "f8") for shape in ((300, 5000), (2000, 100))),
    ("f8", "A.T @ A", (200, 200)),
    ("c16", "A.T @ A", (1000, 500)),
    ("c16", "A.conj().T @ A", (1000, 500)),
]
_PRODUCTS = {
    "A.T @ A": lambda a: a.T @ a,
    "A @ A.T": lambda a: a @ a.T,
    "A.conj().T @ A": lambda a: a.conj().T @ a,
}
QUBITS = 20
#: The type, and the qubits that a gate acts on. The last are neighbours in memory.
GATES = [
    *(("c16", qubits) for qubits in ((0,), (10,), (19,), (3, 11), (18, 19), (2, 9, 17))),
    *(("c8", qubits) for qubits in ((7,), (18,), (19, 4))),
]


def contract(threads: int) -> Iterator[Case]:
    pytblis.set_num_threads(threads)
    for case in CONTRACTIONS:
        yield _contraction_case(*case)
    for case in COMPLEX:
        yield _complex_case(*case)
    for case in SYMMETRIC:
        yield _symmetric_case(*case)
    for case in GATES:
        yield _gate_case(*case)


def _case(name: str, contestants: dict, expected: np.ndarray, work: float, *arrays) -> Case:
    """`work` counts multiply-adds, each of which takes up to four real ones."""
    type = np.result_type(*arrays)
    element = element_of(type)
    nbytes = sum(array.nbytes for array in arrays) + expected.size * type.itemsize
    work *= math.prod(1 + (x.dtype.kind == "c") for x in (arrays[0], arrays[-1]))
    dot = MULTIPLY_ADD[element.part]
    return Case(name, contestants, expected, TOLERANCES[type.name], dot, int(work), nbytes)


def _exactly(array: np.ndarray) -> np.ndarray:
    return array.astype(np.result_type(array, float))


def _complex_case(a_type: str, b_type: str, m: int, k: int, n: int) -> Case:
    a, b = random((m, k), a_type), random((k, n), b_type, 1)
    ta, tb = peers.tensor(a), peers.tensor(b)
    common = torch.promote_types(ta.dtype, tb.dtype)
    contestants = {
        OURS: lambda: mm.matmul(a, b),
        "NumPy": lambda: a @ b,
        "PyTorch": lambda: ta.to(common) @ tb.to(common),
    }
    name = f"{a.dtype} @ {b.dtype}, {m} x {k} x {n}"
    return _case(name, contestants, _exactly(a) @ _exactly(b), m * k * n, a, b)


def _symmetric_case(dtype: str, name: str, shape: tuple[int, int]) -> Case:
    """NumPy finds the BLAS's `syrk` by itself, and `herk` is asked for through SciPy."""
    a, product = random(shape, dtype), _PRODUCTS[name]
    fused, tensor, expected = mm.fuse(product), peers.tensor(a), product(_exactly(a))
    contestants = {
        OURS: lambda: fused(a),
        "NumPy": lambda: product(a),
        "PyTorch": lambda: product(tensor),
    }
    if "conj" in name:
        contestants["SciPy's herk"] = lambda: _completed(blas.zherk(1, a.T).T)
    work = a.size * len(expected) / 2
    return _case(f"{name}, {a.dtype} {shape[0]} x {shape[1]}", contestants, expected, work, a)


def _completed(lower: np.ndarray) -> np.ndarray:
    return lower + np.tril(lower, -1).conj().T


def _gate_case(dtype: str, qubits: tuple[int, ...]) -> Case:
    """The peers apply it both ways that simulators do. The ceiling is a copy of the state."""
    count, labels = len(qubits), string.ascii_letters[:QUBITS]
    state, gate = random((2,) * QUBITS, dtype), random((2,) * (2 * count), dtype, 1)
    new, old = string.ascii_letters[QUBITS:][:count], "".join(labels[x] for x in qubits)
    equation = f"{new}{old},{labels}->{labels.translate(str.maketrans(old, new))}"
    axes, firsts = (list(range(count, 2 * count)), list(qubits)), tuple(range(count))
    tensors = peers.tensor(gate), peers.tensor(state)
    contestants = {
        OURS: lambda: mm.einsum(equation, gate, state),
        "NumPy": lambda: np.einsum(equation, gate, state, optimize=True),
        "NumPy's tensordot": lambda: np.moveaxis(np.tensordot(gate, state, axes), firsts, qubits),
        "PyTorch": lambda: torch.einsum(equation, *tensors),
        "pytblis": lambda: pytblis.einsum(equation, gate, state),
    }
    expected = np.einsum(equation, _exactly(gate), _exactly(state), optimize=True)
    name = f"a gate on qubits {qubits} of {QUBITS}, {state.dtype}"
    case = _case(name, contestants, expected, state.size * 2**count, gate, state)
    case.copies = {"NumPy's copy": state.copy, "PyTorch's copy": tensors[1].clone}
    return case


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
    expected = np.einsum(equation, *map(_exactly, arrays), optimize=path)
    problems = [
        getattr(plan, "problem", None) for plan in mm.explain(mm.einsum, equation, *arrays).plans
    ]
    work = sum(int(np.prod(p.shape)) * p.products[0].depth for p in problems if p and p.products)
    return _case(f"{name}, {arrays[0].dtype} {equation}", contestants, expected, work, *arrays)
