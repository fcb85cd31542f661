"""A short form of the fuzzers."""

import subprocess
import sys
from pathlib import Path

import fuzz
import pytest
from support import draws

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
