"""Installing outside the checkout. `make install-test` runs these."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.installs
ROOT = Path(__file__).parent.parent.resolve()


def install(folder, *requirements):
    """A function that runs a program of a new environment, and gives what it prints."""
    venv.create(folder / "env", with_pip=True)
    programs = folder / "env" / Path(sys.executable).parent.name

    def run(program, *arguments):
        return subprocess.check_output([programs / program, *arguments], cwd=folder, text=True)

    run("pip", "install", "--quiet", *requirements)
    return run


def test_the_wheel_is_pure_and_runs_beside_numba(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
    )
    (wheel,) = tmp_path.glob("matmill-*-py3-none-any.whl")
    assert "matmill/py.typed" in zipfile.ZipFile(wheel).namelist()
    run = install(tmp_path, wheel, "numba")
    assert "speed-up" in run("matmill", "bench")
    code = """
import numba, numpy as np, matmill as mm
x = mm.matmul(np.ones((9, 70)), np.ones((70, 9)))
x = numba.njit(lambda x: x + 1)(x)
print(mm.matmul(x, x, activation="relu").mean())
"""
    assert float(run("python", "-c", code)) == 9 * 71 * 71


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs git")
def test_a_git_url_installs(tmp_path):
    assert "speed-up" in install(tmp_path, f"git+{ROOT.as_uri()}")("matmill", "bench")
