"""A short form of the fuzzers."""

import subprocess
import sys
from pathlib import Path

import fuzz
import pytest

from matmill.targets import selection


def test_a_few_cases_of_every_operation(target):
    fuzz.run(
        seed=selection.TARGETS.index(target), first=0, count=2 * len(fuzz.OPERATIONS), variants=2
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_a_few_damaged_files():
    script = Path(__file__).with_name("fuzz_files.py")
    subprocess.run([sys.executable, script, "--cases", "1000"], check=True)
