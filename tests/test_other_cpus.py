"""Other CPUs under qemu. `make emulate` runs these, after `tools/install_emulators` has run."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import emulated
import pytest
from support import assert_same_bits

import matmill as mm

pytestmark = pytest.mark.emulated
ROOT = Path(__file__).parent.parent
ARM = ROOT / ".venv" / "aarch64"


@pytest.mark.parametrize(
    ("arch", "cpu", "target"),
    [
        ("aarch64", "max,pauth=off", "neon-i8mm"),
        ("aarch64", "neoverse-n1", "neon-dotprod"),
        ("aarch64", "cortex-a53", "neon"),
        ("x86_64", "Haswell", "avx2"),
        ("x86_64", "Nehalem", "portable"),
    ],
)
def test_same_results_and_files(tmp_path, arch, cpu, target):
    command = [f"qemu-{arch}", "-cpu", cpu, sys.executable]
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("OPENBLAS", "MATMILL_T"))
    }
    if arch == "aarch64":
        command[-1:] = ["-L", "/usr/aarch64-linux-gnu", ARM / "bin" / "python"]
        environment["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT / "src", ARM / "wheels")))
    if platform.machine() != "x86_64" or not (
        shutil.which(command[0]) and Path(command[-1]).exists()
    ):
        pytest.skip("needs an x86 host on which tools/install_emulators has run")

    ours = emulated.weights()
    mm.save(tmp_path / "ours", ours)
    command += [emulated.__file__, tmp_path / "ours", tmp_path / "theirs"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, target), done.stderr

    theirs = mm.load(tmp_path / "theirs")
    with_their_weights = emulated.results({name: theirs[name] for name in ours})
    for name, expected in emulated.results(ours).items():
        assert_same_bits(theirs[name], expected)
        assert_same_bits(with_their_weights[name], expected)
