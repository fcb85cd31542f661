"""The suite search. Results are compared by their scores, since near ties may fall either way."""

import os
from collections.abc import Iterator
from types import ModuleType

import numpy as np
import torch

import matmill as mm
from benchmarks import peers
from benchmarks.floats import random
from benchmarks.harness import OURS, Case, Contestant
from matmill.jit.types import f32
from matmill.targets import selection
from matmill.targets.target import MULTIPLY_ADD

#: Queries, dimensions, vectors and k.
SEARCHES = [
    (1, 384, 100_000, 10),
    (1, 128, 20_000, 10),
    (16, 128, 200_000, 10),
    (256, 384, 50_000, 10),
    (100, 64, 100_000, 100),
    (1000, 96, 20_000, 5),
]
#: Points, dimensions and centres.
ASSIGNMENTS = [(100_000, 16, 64), (50_000, 64, 256), (20_000, 128, 1024)]


@mm.fuse(strict=True)
def best(queries, vectors, k):
    return mm.topk(queries @ vectors, k)


@mm.fuse(strict=True)
def assign(points, centres):
    return ((centres * centres).sum(1) - 2 * (points @ centres.T)).argmin(1)


def _faiss() -> ModuleType:
    """Its own OpenBLAS is old, and unless told takes newer CPUs for ones without AVX."""
    if core := {32: "Haswell", 64: "SkylakeX"}.get(selection.current().vector_bytes):
        os.environ.setdefault("OPENBLAS_CORETYPE", core)
    import faiss

    return faiss


def _through_blas(run: Contestant) -> Contestant:
    """By default faiss leaves BLAS out of many searches that would gain by it."""
    settings = _faiss().cvar

    def forced() -> np.ndarray:
        usual = settings.distance_compute_blas_threshold
        settings.distance_compute_blas_threshold = 0
        result = run()
        settings.distance_compute_blas_threshold = usual
        return result

    return forced


def search(threads: int) -> Iterator[Case]:
    _faiss().omp_set_num_threads(threads)
    for m, d, n, k in SEARCHES:
        yield _search_case(random((m, d)), random((n, d), seed=1), k)
    for m, d, n in ASSIGNMENTS:
        yield _assignment_case(random((m, d)), random((n, d), seed=1))


def _search_case(queries: np.ndarray, vectors: np.ndarray, k: int) -> Case:
    packed, index = mm.pack(vectors.T), _faiss().IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    tq, rows, columns = map(peers.tensor, (queries, vectors, vectors.T.copy()))
    contestants = {
        OURS: lambda: best(queries, packed, k)[1],
        "faiss": lambda: index.search(queries, k)[1],
        "PyTorch": lambda: torch.topk(tq @ columns, k)[1],
        "PyTorch linear": lambda: torch.topk(tq @ rows.T, k)[1],
    }
    return _case(f"top {k}", contestants, queries, vectors, queries.astype(float) @ vectors.T, k)


def _assignment_case(points: np.ndarray, centres: np.ndarray) -> Case:
    knn = _faiss().knn
    tp, tc = map(peers.tensor, (points, centres))
    contestants = {
        OURS: lambda: assign(points, centres),
        "faiss": lambda: knn(points, centres, 1)[1],
        "PyTorch": lambda: torch.addmm((tc * tc).sum(1), tp, tc.T, alpha=-2).min(1)[1],
    }
    scores = 2 * points.astype(float) @ centres.T - np.square(centres, dtype=float).sum(1)
    return _case("k-means", contestants, points, centres, scores, 1)


def _case(name, contestants, queries, vectors, scores, k) -> Case:
    def scores_at(indices: np.ndarray) -> np.ndarray:
        return np.take_along_axis(scores, indices.reshape(len(scores), k), 1)

    contestants["faiss, BLAS"] = _through_blas(contestants["faiss"])
    title, expected = f"{name} {*queries.shape, len(vectors)}", torch.from_numpy(scores).topk(k)[0]
    work, nbytes = len(queries) * vectors.size, queries.nbytes + vectors.nbytes
    return Case(
        title, contestants, expected.numpy(), 1e-5, MULTIPLY_ADD[f32], work, nbytes, read=scores_at
    )
