"""A short suite on the oldest and the newest versions. `make install-test` runs it."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from support import files_named

pytestmark = [
    pytest.mark.installs,
    pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba"),
]
ROOT = Path(__file__).parent.parent.resolve()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
#: These lean most on CPython's and NumPy's insides.
SHORT = "interface arguments tracing outside_state threads numpy_patch released".split()
#: The settings of this pytest, and one that would have each subprocess compile the source again.
IGNORED = ("PYTEST", "PYTHONDONTWRITEBYTECODE")
#: These lean most on the insides of PyTorch, `transformers` and `onnx`.
MODELS = "architectures model_files text torch_export torch_backend onnx_values".split()


def passes(folder, conda, pip, tests, *options):
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder]
    subprocess.run([*create, "--override-channels", "-c", "conda-forge", "pip", *conda], check=True)
    python = folder / "bin" / "python"
    install = [python, "-m", "pip", "install", "--quiet", ROOT, "hypothesis", "pytest"]
    subprocess.run([*install, *pip], check=True)
    files = [ROOT / file for file in files_named(tests)]
    environment = {name: x for name, x in os.environ.items() if not name.startswith(IGNORED)}
    command = [python, "-m", "pytest", "-q", "--basetemp", folder / "tmp", *options, *files]
    return subprocess.run(command, env=environment).returncode == 0


def floor(requirement):
    name, version = re.match(r"([^<>=]+)>=([\d.]+)", requirement).groups()
    return f"{name}=={version}"


def test_the_floor_of_every_dependency(tmp_path):
    extras = PROJECT["optional-dependencies"]
    wanted = [*PROJECT["dependencies"]]
    wanted += (x for extra in ("dask", "cuda", "webgpu", "onnx", "llm") for x in extras[extra])
    # PyPI's build of PyTorch would bring gigabytes of CUDA.
    conda = [f"python={PROJECT['requires-python'][2:]}", f"py{floor(*extras['torch'])}=cpu*"]
    tests = [*SHORT, "fuzz", "files", "cli", "gguf", "dask", "gpu", "torch", "program_files"]
    tests += ["onnx_faults", "onnx_files", "onnx_session", "model_files"]
    assert passes(tmp_path / "env", conda, [*map(floor, wanted), "safetensors"], tests)


@pytest.mark.parametrize("build", ["python-gil", "python-freethreading"])
def test_the_newest_python_and_dependencies(tmp_path, build):
    tests = [*SHORT, "tracers", "breaks", "process", "programs", "export"]
    assert passes(tmp_path / "env", [f"{build}=3.14"], ["scipy"], tests)


def test_the_floors_for_converting_models(tmp_path):
    _, torch, transformers = PROJECT["optional-dependencies"]["convert"]
    conda = ["python=3.11", f"py{floor(torch)}=cpu*"]
    assert passes(tmp_path / "env", conda, [floor(transformers)], MODELS[:4], "--sample")


def test_the_newest_libraries_of_models(tmp_path):
    wanted = ["--upgrade", "numpy", "onnx", "onnxruntime", "transformers"]
    conda = ["python=3.13", "pytorch=*=cpu*"]
    assert passes(tmp_path / "env", conda, wanted, MODELS, "--sample")
