"""Other CPUs under qemu, and Windows under Wine. `make emulate` installs those and runs these."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import emulated
import pytest
from support import assert_same_bits, files_named

import matmill as mm
from matmill.targets import selection

pytestmark = pytest.mark.emulated
ROOT = Path(__file__).parent.parent
ARM, WINDOWS = ROOT / ".venv" / "aarch64", ROOT / ".venv" / "win64"
WINE = "/usr/lib/wine/wine64"
#: Emulating pointer authentication is slow.
NEWEST_ARM = "max,pauth=off"
PYTEST = "-m", "pytest", "-q", "--no-skipped-modules"


def under_qemu(arch, cpu):
    """The command of a Python, and its environment."""
    command = [f"qemu-{arch}", "-cpu", cpu, sys.executable]
    environment = without_settings()
    if arch == "aarch64":
        command[-1:] = ["-L", "/usr/aarch64-linux-gnu", ARM / "bin" / "python"]
        environment["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT / "src", ARM / "wheels")))
        environment["OPENBLAS_CORETYPE"] = "ARMV8"  # With qemu 7's SME, NumPy's sums are wrong.
    require(command[0], command[-1])
    return command, environment


def under_wine(folder):
    """Each test has a Windows of its own: a shared server would hold the others' pipes open."""
    require(WINE, WINDOWS / "python.exe")
    return [WINE, WINDOWS / "python.exe"], without_settings() | {
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        # No offers to install .NET or a browser, no debugger after a crash, and Python's C library.
        "WINEDLLOVERRIDES": "mscoree=;mshtml=;winedbg.exe=d;ucrtbase=n,b",
        "WINEPATH": f"Z:{WINDOWS / 'Library' / 'bin'}",
        "PYTHONPATH": f"Z:{ROOT / 'src'};Z:{WINDOWS / 'wheels'}",
    }


def without_settings():
    ignored = ("OPENBLAS", "MATMILL_T", "PYTEST", "PYTHONDONTWRITE")
    return {name: x for name, x in os.environ.items() if not name.startswith(ignored)}


def require(emulator, python):
    if platform.machine() != "x86_64" or not (shutil.which(emulator) and Path(python).exists()):
        pytest.skip("needs an x86 host on which tools/install_emulators has run")


def run(python, *arguments):
    """What it prints. Wine needs a pipe for its input."""
    command, environment = python
    done = subprocess.run(
        [*command, *arguments],
        env=environment,
        cwd=ROOT,
        input="",
        capture_output=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def assert_same_results_and_files(python, folder):
    """Gives the name of its target."""
    ours = emulated.weights()
    mm.save(folder / "ours", ours)
    target = run(python, emulated.__file__, folder / "ours", folder / "theirs")
    theirs = mm.load(folder / "theirs")
    with_their_weights = emulated.results({name: theirs[name] for name in ours})
    for name, expected in emulated.results(ours).items():
        assert_same_bits(theirs[name], expected)
        assert_same_bits(with_their_weights[name], expected)
    return target


@pytest.mark.parametrize(
    ("arch", "cpu", "expected"),
    [
        ("aarch64", NEWEST_ARM, "neon-i8mm"),
        ("aarch64", "neoverse-n1", "neon-dotprod"),
        ("aarch64", "cortex-a53", "neon"),
        ("x86_64", "Haswell", "avx2"),
        ("x86_64", "Nehalem", "portable"),
    ],
)
def test_other_cpus_have_the_same_results_and_files(tmp_path, arch, cpu, expected):
    assert assert_same_results_and_files(under_qemu(arch, cpu), tmp_path) == expected


@pytest.mark.parametrize(
    "names",
    [
        "scaled_formats packed_parts integers",
        "products complex symmetric gates permute",
        "functions reductions rows attention conv",
        "sort scans gather",
        "paged_attention grouped_products",
    ],
)
def test_arm_passes_the_kernel_tests(names):
    run(under_qemu("aarch64", NEWEST_ARM), *PYTEST, "--sample", *files_named(names.split()))


def test_windows_has_the_same_results_and_files(tmp_path):
    runnable = [target.name for target in selection.runnable()]
    assert assert_same_results_and_files(under_wine(tmp_path), tmp_path) in runnable


def test_windows_links_kernels_among_gigabytes_of_arrays(tmp_path):
    code = """
import numpy as np, matmill as mm
held = []
for size, dtype in enumerate(["f4", "f8", "f2", "i4"], start=70):
    held += [np.empty(1 << 20, "u1") for _ in range(1100)]
    x = np.ones((size, size), dtype)
    print(int(mm.fuse(lambda x: np.maximum(x @ x, 3) + 1)(x).min()))
"""
    assert run(under_wine(tmp_path), "-c", code).split() == ["71", "72", "73", "74"]


def test_windows_passes_what_depends_on_the_system(tmp_path):
    names = "threads process interface numpy_patch files cli arguments limits released".split()
    run(under_wine(tmp_path), *PYTEST, *files_named(names))


@pytest.mark.parametrize("system", ["Arm", "Windows"])
def test_onnx_files_and_models_that_were_saved_on_x86_linux_run(tmp_path, system):
    python = under_qemu("aarch64", NEWEST_ARM) if system == "Arm" else under_wine(tmp_path)
    # The package tokenizers does not load under Wine 8, and Arm's kernels have their test above.
    own = ["model_files"] if system == "Arm" else ["paged_attention", "grouped_products"]
    names = ["program_files", "onnx_faults", *own]
    chosen = "(format_version and not portable and not avx512) or a_branch or paged or grouped"
    run(python, *PYTEST, "--sample", "-k", chosen, *files_named(names))
