"""Embeds a corpus on several processes, with a MiniLM that was exported once.

    matmill export sentence-transformers/all-MiniLM-L6-v2 minilm.program
    python examples/corpus.py minilm.program corpus.txt vectors.npy [--workers 2] [--dask]

The corpus has a text on each line. Even a blank one gets a vector, so that rows match lines.
No process here imports PyTorch.
"""

import argparse
import multiprocessing
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import matmill as mm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 32


def batches_of(texts):
    """Each has texts of about one length, so that little is padding. With their numbers."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    order = np.argsort([len(text) for text in texts])
    for first in range(0, len(texts), BATCH):
        numbers = order[first : first + BATCH]
        encodings = tokenizer.encode_batch([texts[number] for number in numbers])
        yield numbers, np.array([(x.ids, x.attention_mask) for x in encodings]).swapaxes(0, 1)


def embed(program, batch):
    """One vector of length 1 for each text."""
    ids, mask = batch
    with mm.num_threads(1):  # There is a process on each core.
        states = program(ids, mask, np.zeros_like(ids))["last_hidden_state"]
    pooled = np.where(mask[..., None], states, 0).sum(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def start_worker(path):
    """Each worker maps the file, so all share one copy of the weights."""
    global worker_program
    worker_program = mm.Program.load(path)


def embed_on_worker(batch):
    return embed(worker_program, batch)


def on_a_pool(path, batches, workers):
    with multiprocessing.get_context("spawn").Pool(workers, start_worker, (path,)) as pool:
        return pool.map(embed_on_worker, batches)


def on_dask(path, batches, workers):
    """The program travels once to each worker, which need not see the file."""
    from distributed import Client, LocalCluster

    options = {"n_workers": workers, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        program = client.scatter(mm.Program.load(path), broadcast=True)
        return client.gather([client.submit(embed, program, batch) for batch in batches])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("program", "corpus", "vectors"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--workers", type=int, default=mm.get_num_threads())
    parser.add_argument("--dask", action="store_true", help="on a cluster of Dask's")
    given = parser.parse_args()

    with given.corpus.open(encoding="utf-8-sig") as file:
        texts = [line.strip() for line in file]
    if not texts:
        parser.error(f"{given.corpus} is empty")
    numbers, batches = zip(*batches_of(texts), strict=True)
    results = (on_dask if given.dask else on_a_pool)(given.program, batches, given.workers)
    vectors = np.concatenate(results)[np.argsort(np.concatenate(numbers))]
    np.save(given.vectors, vectors)
    print(f"Wrote {len(vectors)} vectors of {vectors.shape[1]} numbers.")


if __name__ == "__main__":
    main()
