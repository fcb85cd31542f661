"""Nearest neighbours among a million int8 vectors, which several processes share.

    python examples/search.py [--vectors 1000000] [--processes 2]

The vectors are random. Each query is one of them with noise added, so the right answer is known.
"""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import matmill as mm

DIMENSIONS, QUERIES_AT_ONCE, BATCHES, NEIGHBOURS = 128, 16, 8, 10


@mm.fuse(strict=True)
def search(queries, vectors, squares):
    """The largest of |q|**2 - |q - v|**2, exactly, in one pass and without storing the others."""
    return mm.topk(2 * (queries @ vectors) - squares, NEIGHBOURS)


def nearest(path, queries):
    """Runs in a worker. Loading maps the file, so all workers read the same pages."""
    index = mm.load(path)
    _, indices = search(queries, index["vectors"], index["squares"])
    return indices


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vectors", type=int, default=1_000_000)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    vectors = rng.integers(-100, 100, (arguments.vectors, DIMENSIONS), np.int8)
    wanted = rng.integers(0, len(vectors), (BATCHES, QUERIES_AT_ONCE))
    queries = vectors[wanted] + rng.integers(-25, 25, (*wanted.shape, DIMENSIONS), np.int8)
    squares = mm.einsum("nk,nk->n", vectors, vectors, dtype=np.int32)

    threads = max(1, mm.get_num_threads() // arguments.processes)
    pool = ProcessPoolExecutor(
        arguments.processes, get_context("spawn"), mm.set_num_threads, [threads]
    )
    with tempfile.TemporaryDirectory() as folder, pool:
        paths = [Path(folder, "index.safetensors")] * BATCHES
        mm.save(paths[0], {"vectors": mm.pack(vectors.T), "squares": squares})
        list(pool.map(nearest, paths, queries))  # Starts the workers.
        start = time.perf_counter()
        found = np.array(list(pool.map(nearest, paths, queries)))
        each = (time.perf_counter() - start) / wanted.size
    print(f"Found {(found[..., 0] == wanted).sum()} of {wanted.size} among {len(vectors)} vectors")
    print(f"{each * 1e3:.2f} ms for each query, in {arguments.processes} processes")


if __name__ == "__main__":
    main()
