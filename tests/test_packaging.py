"""Installing outside the checkout. `make install-test` runs these."""

import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = pytest.mark.installs
ROOT = Path(__file__).parent.parent.resolve()
GIT_URL = "git+" + ROOT.as_uri().replace("//", "//localhost", 1)  # pip wants a host after a name.
LANGUAGE_MODEL = str(ROOT / "tests" / "data" / "programs" / "language.llm")
_IMPORTS = "import numpy as np, matmill as mm\n"


def install(folder, *requirements):
    """A function that runs a program of a new environment, and gives what it prints."""
    venv.create(folder / "env", with_pip=True)
    programs = folder / "env" / Path(sys.executable).parent.name

    def run(program, *arguments):
        return subprocess.check_output([programs / program, *arguments], cwd=folder, text=True)

    run("pip", "install", "--quiet", *requirements)
    return run


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT]
    subprocess.run(build, check=True)
    return next(folder.glob("matmill-*-py3-none-any.whl"))


def test_the_wheel_is_pure_and_runs_beside_numba(tmp_path, wheel):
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


needs_git = pytest.mark.skipif(
    not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs git"
)


@needs_git
def test_a_missing_extra_is_named(tmp_path):
    run = install(tmp_path, GIT_URL)
    assert "speed-up" in run("matmill", "bench")
    jobs = {
        "torch": "import matmill.torch",
        "onnx": "mm.onnx.InferenceSession(b'model')",
        "llm": f"mm.llm.load({LANGUAGE_MODEL!r}).generate('text')",
        "convert": "mm.llm.load('.')",
        "webgpu": "import matmill.gpu; matmill.gpu.upload(np.ones(3))",
    }
    for extra, job in jobs.items():
        code = f"{_IMPORTS}try: {job}\nexcept ImportError as error: print(error)"
        assert f"pip install 'matmill[{extra}]'" in run("python", "-c", code)


JOBS = {
    "onnx": """
import onnx.parser
graph = "g (float[n, n] x) => (float[n, n] y) {y = MatMul(x, x)}"
model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + graph)
(y,) = mm.onnx.InferenceSession(model.SerializeToString()).run(None, {"x": np.ones((3, 3), "f4")})
assert (y == 3).all()
""",
    "llm": f"""
answer = mm.llm.load({LANGUAGE_MODEL!r}).generate([{{"role": "user", "content": "Hi"}}], 5)
assert answer.text and len(answer.tokens) == 5
""",
    "torch": """
import torch
layer, x = torch.nn.Linear(8, 8).requires_grad_(False), torch.ones(2, 8)
expected, program = layer(x), mm.torch.export(layer, (x,))
assert np.allclose(program(x), expected, atol=1e-5)
assert torch.compile(mm.torch.optimize(layer), backend="matmill")(x).allclose(expected, atol=1e-5)
""",
    "convert": """
model = mm.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
assert "Paris" in model.generate("The capital of France is", 3).text
""",
    "dask": """
import dask.array
lazy = mm.matmul(dask.array.ones((40, 5), chunks=10), mm.pack(np.ones((5, 5))))
assert lazy.mean().compute() == 5
""",
    "webgpu": """
from matmill import gpu
x = np.arange(6, dtype="f4").reshape(2, 3)
assert (gpu.permute(gpu.upload(x), (1, 0)).numpy() == x.T).all()
""",
    # Without a GPU, it can only show that the driver's bindings are there.
    "cuda": "import matmill.gpu.cuda; assert matmill.gpu.cuda._driver().cuLaunchKernel",
}


@needs_git
@pytest.mark.parametrize("extra", JOBS)
def test_an_extra_installs_alone_and_does_its_job(tmp_path, wheel, extra):
    # The release that the tests use. The newest would bring gigabytes of CUDA.
    pins = [f"torch=={version('torch').partition('+')[0]}"] * (extra in ("torch", "convert"))
    run = install(tmp_path, "--no-compile", f"{wheel}[{extra}]", *pins)
    run("python", "-c", _IMPORTS + JOBS[extra])
    run("pip", "uninstall", "--quiet", "--yes", "matmill")
    run("pip", "install", "--quiet", f"matmill[{extra}] @ {GIT_URL}")
    run("python", "-c", _IMPORTS + JOBS[extra])
    shutil.rmtree(tmp_path / "env")
