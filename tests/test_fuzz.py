"""A short form of the fuzzers."""

import subprocess
import sys
from pathlib import Path

import fuzz
import pytest
from fuzz_operators import OperatorCase
from support import draws

from matmill.compiler.lowering import Environment
from matmill.ir.stored.signatures import OPERANDS
from matmill.program import cache
from matmill.targets import selection


def test_a_few_cases_of_every_operation(target):
    count = draws(3) * len(fuzz.OPERATIONS)
    fuzz.run(seed=selection.TARGETS.index(target), first=0, count=count, variants=2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
@pytest.mark.parametrize(("kind", "cases"), [("files", 1500), ("programs", 450), ("onnx", 300)])
def test_a_few_damaged_files(kind, cases):
    if kind == "onnx":
        pytest.importorskip("onnx")
    script = Path(__file__).with_name(f"fuzz_{kind}.py")
    subprocess.run([sys.executable, script, "--cases", str(draws(cases))], check=True)


def test_the_fuzzer_reaches_every_operator(monkeypatch):
    reached, original = set(), Environment.apply
    monkeypatch.setattr(Environment, "apply", lambda *x: reached.add(type(x[1])) or original(*x))
    cache.entries.clear()
    fuzz.run(seed=99, first=0, count=4 * len(fuzz.OPERATIONS), variants=2)
    fuzz.run(seed=99, first=0, count=90, operations=[OperatorCase.numpy_functions])
    assert {x.__name__ for x in set(OPERANDS) - reached} == set()
