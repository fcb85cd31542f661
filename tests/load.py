"""Serves an ONNX encoder, a saved program and a language model from 8 threads. For Linux.

    python tests/load.py [--seconds 600]

Requests have random sizes, some are bad, some streams are abandoned, and the process forks halfway.
The encoders' answers are checked against ONNX Runtime's, and the texts against those made alone.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from onnx_graphs import assert_near, peer
from support import downloaded

import matmill as mm
from matmill.jit import compiler
from matmill.program.planner import Planner

THREADS, MOST_BATCH, MOST_LENGTH, VOCABULARY = 8, 8, 64, 250


class Report(NamedTuple):
    requests: collections.Counter
    #: While it served.
    plans: int
    kernels: int
    #: The resident megabytes and the mappings after each tenth of the time.
    usage: list[tuple[int, int]]


class Server:
    """Its sizes are named as in the exports of Optimum."""

    def __init__(self, encoder, language_model, folder, cases):
        mm.onnx.load(encoder).save(saved := Path(folder, "encoder.program"))
        self.session, self.program = mm.onnx.InferenceSession(encoder), mm.Program.load(saved)
        for each in (self.session, self.program):
            each.prepare(batch_size=MOST_BATCH, sequence_length=MOST_LENGTH)
        self.model, alone = (mm.llm.load(language_model, context=512) for _ in range(2))
        self.model.prepare()
        rng, oracle = np.random.default_rng(0), peer(encoder)
        self.feeds, self.texts = [], []
        for _ in range(cases):
            ids = rng.integers(VOCABULARY, size=rng.integers(1, [MOST_BATCH + 1, MOST_LENGTH + 1]))
            feed = {x.name: ids if x.name == "input_ids" else ids**0 for x in oracle.get_inputs()}
            self.feeds.append((feed, oracle.run(None, feed)[:1]))
        starts = rng.integers(VOCABULARY, size=(3, 200)).tolist()
        for seed in range(cases):
            prompt = starts[seed % 3][: rng.integers(200)] + [seed % VOCABULARY] * (1 + seed % 20)
            options = {"max_tokens": 1 + seed % 30, "temperature": seed % 2, "seed": seed}
            alone._scheduler.cache.kept = []
            self.texts.append((prompt, options, alone.generate(prompt, **options)))

    def onnx(self, choose):
        feed, expected = choose(self.feeds)
        assert_near(self.session.run(None, feed)[:1], expected, 1e-4)

    def saved_program(self, choose):
        feed, expected = choose(self.feeds)
        assert_near([*self.program(**feed).values()][:1], expected, 1e-4)

    def generate(self, choose):
        prompt, options, expected = choose(self.texts)
        assert self.model.generate(prompt, **options) == expected

    def stream(self, choose):
        prompt, options, expected = choose(self.texts)
        assert "".join(self.model.stream(prompt, **options)) == expected.text

    def abandoned_stream(self, choose):
        prompt, options, expected = choose(self.texts)
        assert expected.text.startswith(next(self.model.stream(prompt, **options), ""))

    def bad_request(self, choose):
        feed, _ = choose(self.feeds)
        ids = feed["input_ids"]
        bad = feed | {"input_ids": choose([ids + 10**6, ids.astype("f4"), ids[0]])}
        calls = [lambda: self.session.run(None, bad), lambda: self.program(**bad)]
        calls.append(lambda: self.model.generate(choose([[], [10**6], [1] * 600])))
        with pytest.raises((ValueError, TypeError, IndexError)):
            choose(calls)()

    KINDS = (onnx, saved_program, generate, stream, abandoned_stream, bad_request)

    def first_calls(self):
        """For each size, on one thread: the time of its first call over the median of five more."""
        for feed in {x["input_ids"].shape: x for x, _ in self.feeds}.values():
            for call in (lambda x: self.session.run(None, x), lambda x: self.program(**x)):
                times = []
                for _ in range(6):
                    start = time.perf_counter()
                    call(feed)
                    times.append(time.perf_counter() - start)
                yield times[0] / statistics.median(times[1:])

    def serve(self, seconds):
        end, usage, kernels = time.monotonic() + seconds, [], compiler.linked_kernels()

        def client(seed):
            choose, served = random.Random(seed).choice, collections.Counter()
            while time.monotonic() < end:
                (kind := choose(self.KINDS))(self, choose)
                served[kind.__name__] += 1
            return served

        spy = mock.patch.object(Planner, "plan", autospec=True, side_effect=Planner.plan)
        with spy as plan, ThreadPoolExecutor(THREADS) as pool:
            clients = pool.map(client, range(THREADS))
            for tenth in range(10):
                time.sleep(seconds / 10)
                usage.append(_usage())
                if tenth == 4:
                    child = self._forked()
            requests = sum(clients, collections.Counter())
        assert os.waitpid(child, 0)[1] == 0, "the forked child failed"
        return Report(requests, plan.call_count, compiler.linked_kernels() - kernels, usage)

    def _forked(self):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if child := os.fork():
                return child
        with contextlib.ExitStack() as stack:
            stack.callback(os._exit, 1)
            for seed, kind in itertools.product(range(3), self.KINDS):
                kind(self, random.Random(seed).choice)
            os._exit(0)


def _usage():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    mappings = Path("/proc/self/maps").read_text().count("\n")
    return pages * os.sysconf("SC_PAGESIZE") // 10**6, mappings


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder:
        mm.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0").save(path := Path(folder, "llm"))
        server = Server(downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path, folder, 150)
        ratios = sorted(server.first_calls())
        print(
            f"A first call over the median: {statistics.median(ratios):.2f}, up to {ratios[-1]:.2f}"
        )
        print(*(f"{name}: {x}" for name, x in server.serve(seconds)._asdict().items()), sep="\n")


if __name__ == "__main__":
    main()
