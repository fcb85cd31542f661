"""Exact nearest neighbours among float32 vectors, which several processes share.

    python examples/search.py [--vectors 400000] [--processes 2]

A first pass in int8 picks candidates, and float32 orders them. The vectors are random. Each
query is one of them with noise added, so the right answer is known.
"""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import matmill as mm

DIMENSIONS, QUERIES_AT_ONCE, BATCHES, NEIGHBOURS, CANDIDATES = 384, 16, 8, 10, 64
#: More than rounding in float32 moves a score, relative to the lengths that it is made of.
ROUNDING = 1e-4


def norms(x):
    return np.linalg.norm(x, axis=1)


def in_steps(x):
    """Each row in units that take its largest magnitude to 127, and those units."""
    units = np.maximum(abs(x).max(axis=1, keepdims=True) / 127, 1e-30)
    return x / units, units


@mm.fuse(strict=True)
def quantized(vectors):
    """The codes, their units, and the length of what rounding has lost."""
    steps, units = in_steps(vectors)
    return np.rint(steps).astype(np.int8), units[:, 0], norms(steps - np.rint(steps)) * units[:, 0]


def make_index(vectors):
    codes, units, errors = quantized(vectors)
    numbers = {"units": units, "errors": errors, "lengths": mm.fuse(norms)(vectors)}
    return {"vectors": vectors, "codes": mm.pack(codes.T), **numbers}


def closeness(products, lengths):
    """(|q|**2 - |q - v|**2) / 2, which is largest for the nearest v."""
    return products - lengths * lengths / 2


@mm.fuse(strict=True)
def among_candidates(queries, index):
    """The nearest of the candidates, and for each query whether no other vector can be nearer."""
    vectors, lengths = index["vectors"], index["lengths"]
    steps, units = in_steps(queries)
    codes = np.rint(steps)
    size, lost = norms(codes)[:, None], norms(steps - codes)[:, None]
    # By Cauchy and Schwarz, rounding moves q . v by no more than the last two terms.
    rough = (codes.astype(np.int8) @ index["codes"]).astype(np.float32) * index["units"]
    most = rough + size * index["errors"] + (lost + ROUNDING * size) * lengths
    bounds, candidates = mm.topk(closeness(most * units, lengths), min(CANDIDATES, len(vectors)))

    candidates = np.sort(candidates)  # So that a tie goes to the lower index.
    products = (vectors[candidates] * queries[:, None]).sum(axis=2)
    scores, order = mm.topk(closeness(products, lengths[candidates]), NEIGHBOURS)
    return np.take_along_axis(candidates, order, 1), scores[:, -1] > bounds[:, -1]


@mm.fuse(strict=True)
def among_all(queries, columns, lengths):
    return mm.topk(closeness(queries @ columns, lengths), NEIGHBOURS)[1]


def search(queries, index):
    """The indices of each query's nearest vectors, the nearest first."""
    found, is_proven = among_candidates(queries, index)
    if not is_proven.all():  # Many vectors are almost as near as the last neighbour.
        found[~is_proven] = among_all(queries[~is_proven], index["vectors"].T, index["lengths"])
    return found


def nearest(path, queries):
    """Runs in a worker. Loading maps the file, so all workers read the same pages."""
    return search(queries, opened(path))


@cache
def opened(path):
    return dict(mm.load(path))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vectors", type=int, default=400_000)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.vectors < NEIGHBOURS:
        parser.error(f"there must be at least {NEIGHBOURS} vectors")

    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((arguments.vectors, DIMENSIONS), np.float32)
    wanted = rng.integers(0, len(vectors), (BATCHES, QUERIES_AT_ONCE))
    queries = vectors[wanted] + rng.standard_normal((*wanted.shape, DIMENSIONS), np.float32) / 2

    threads = max(1, mm.get_num_threads() // arguments.processes)
    pool = ProcessPoolExecutor(
        arguments.processes, get_context("spawn"), mm.set_num_threads, [threads]
    )
    with tempfile.TemporaryDirectory() as folder, pool:
        paths = [Path(folder, "index.safetensors")] * BATCHES
        mm.save(paths[0], make_index(vectors))
        list(pool.map(nearest, paths, queries))  # Starts the workers.
        start = time.perf_counter()
        found = np.array(list(pool.map(nearest, paths, queries)))
        each = (time.perf_counter() - start) / wanted.size
    print(f"Found {(found[..., 0] == wanted).sum()} of {wanted.size} among {len(vectors)} vectors")
    print(f"{each * 1e3:.2f} ms for each query, in {arguments.processes} processes")


if __name__ == "__main__":
    main()
