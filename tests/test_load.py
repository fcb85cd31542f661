"""A short form of `load.py`, and what one thread's compiling does to the others."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx_graphs import Writer

import matmill as mm
from matmill.jit import compiler, disk_cache
from matmill.program import drafts, planner

LANGUAGE_MODEL = Path(__file__).parent / "data" / "programs" / "language.llm"


@pytest.fixture
def encoder(rng):
    g = Writer()
    ids = g.input("input_ids", ["batch_size", "sequence_length"], "i8")
    x = g.Gather(rng.standard_normal((250, 128), "f4"), ids)
    q, k = (g.MatMul(x, w) for w in rng.standard_normal((2, 128, 128), "f4") / 40)
    mixed = g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]))), x)
    return g.bytes((g.LayerNormalization(g.Add(x, mixed), np.ones(128, "f4")), "f4", None))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")
def test_a_few_seconds_of_load(encoder, tmp_path):
    from load import Server

    report = Server(encoder, LANGUAGE_MODEL, tmp_path, cases=40).serve(seconds=5)
    assert len(report.requests) == len(Server.KINDS)
    assert (report.plans, report.kernels) == (0, 0)
    megabytes, mappings = np.subtract(report.usage[-2], report.usage[5])
    assert megabytes < 30
    assert mappings < 30


def test_a_slow_first_call_holds_up_no_known_call(encoder, monkeypatch):
    session, program = mm.onnx.InferenceSession(encoder), mm.onnx.load(encoder)
    fused, model = mm.fuse(lambda x: x.T @ x + 1, strict=True), mm.llm.load(LANGUAGE_MODEL)
    calls = [lambda x: session.run(None, {"input_ids": x}), program, fused]
    calls.append(lambda x: model.generate([x.size % 7] * min(x.size, 100), 3))
    known = [lambda call=call: call(np.ones((2, 5), "i8")) for call in calls]
    for call in known * 2:
        call()

    has_started, may_end, lowered = threading.Event(), threading.Event(), drafts.Lowered

    def slowly(*given):
        with compiler._lock:
            has_started.set()
            may_end.wait()
        return lowered(*given)

    for module in (drafts, planner):
        monkeypatch.setattr(module, "Lowered", slowly)
    monkeypatch.setattr(disk_cache, "read", lambda *_: None)
    with ThreadPoolExecutor(2) as pool:
        for call in calls:
            has_started.clear()
            may_end.clear()
            first = pool.submit(call, np.ones((9, 70), "i8"))
            try:
                assert has_started.wait(20)
                for other in known:
                    pool.submit(other).result(20)
            finally:
                may_end.set()
            first.result()
