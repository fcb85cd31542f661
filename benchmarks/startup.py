"""From a new process to a model's first answer: `python -m benchmarks.startup`.

The files are in the page cache, and matmill's kernel cache is warm unless a row says otherwise.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import matmill as mm
from benchmarks.decoders import MODELS, file_of
from benchmarks.jobs import minilm_file
from benchmarks.tables import head, line, print_title
from examples.embed import MODEL

_FEED = """
ids = np.arange(1000, 1016)[None]
feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
"""
#: Each is run after `import numpy as np`, with `threads` and the `path` of the ONNX file.
ENCODERS = {
    "matmill, a saved program": _FEED
    + """
import matmill as mm
mm.Program.load(path.removesuffix(".onnx"))(**feed)
""",
    "matmill, the ONNX file": _FEED
    + """
import matmill.onnx
matmill.onnx.InferenceSession(path).run(None, feed)
""",
    "matmill, `examples/embed.py`": _FEED
    + """
from examples.embed import Encoder
Encoder().encode(ids, feed["attention_mask"])
""",
    "matmill, `torch.compile`": _FEED
    + """
import torch, transformers, matmill as mm
from examples.embed import MODEL
model = mm.torch.optimize(transformers.AutoModel.from_pretrained(MODEL))
with torch.no_grad():
    torch.compile(model, backend="matmill")(torch.from_numpy(ids))
""",
    "ONNX Runtime": _FEED
    + """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
onnxruntime.InferenceSession(path, options).run(None, feed)
""",
    "OpenVINO": _FEED
    + """
import sys
sys.modules["openvino_telemetry"] = sys.modules["openvino.tools.ovc"] = None
import openvino
options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
openvino.Core().compile_model(path, "CPU", options)(feed)
""",
}
DECODERS = {
    "matmill, a saved model": """
import matmill.llm
matmill.llm.load(path.removesuffix("gguf") + "llm", context=512).generate(range(100, 116), 1)
""",
    "matmill, the GGUF file": """
import matmill.llm
matmill.llm.load(path, context=512).generate(range(100, 116), 1)
""",
    "llama.cpp": """
import llama_cpp as api
options = api.llama_context_default_params()
options.n_ctx, options.n_threads, options.n_threads_batch = 512, threads, threads
model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
ids = np.ctypeslib.as_ctypes(np.arange(100, 116, dtype=np.int32))
context = api.llama_init_from_model(model, options)
assert not api.llama_decode(context, api.llama_batch_get_one(ids, 16))
""",
}
#: A child's own peak. Its `ru_maxrss` would start at this process's.
_PEAK = """
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], flush=True)
"""


def first_answer(code: str, path: object, **environment: str) -> tuple[float, int]:
    """The seconds until it is there, and the most bytes that were resident."""
    given = f"import numpy as np\npath, threads = {str(path)!r}, {mm.get_num_threads()}\n"
    # An installation has its bytecode, as the peers do. A clone writes that in the first run.
    usual = {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", given + code + _PEAK],
        env=os.environ | usual | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as child:
        kibibytes = int(child.stdout.readline())
        return time.perf_counter() - start, kibibytes << 10


def row(model: str, engine: str, runs: list[tuple[float, int]]) -> str:
    seconds, peak = map(statistics.median, zip(*runs, strict=True))
    return line(model, engine, f"{seconds:.2f}", f"{peak / 1e6:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--files", type=Path, help="a folder that keeps the quantized models")
    arguments = parser.parse_args()
    print_title("start-up")
    print(head("model", "engine", "seconds:", "peak memory, MB:"))
    with tempfile.TemporaryDirectory() as temporary:
        large = file_of(MODELS["1B"], "Q4_0", arguments.files or Path(temporary))
        mm.llm.load(large).save(large.with_suffix(".llm"))
        (small := Path(temporary, "minilm.onnx")).symlink_to(minilm_file())
        export = [sys.executable, "-m", "matmill", "export", MODEL, small.with_suffix("")]
        subprocess.run(export, check=True, capture_output=True)
        size = f"1B in Q4_0, {large.stat().st_size / 1e6:.0f} MB"
        for model, path, engines in (("MiniLM", small, ENCODERS), (size, large, DECODERS)):
            for engine, code in engines.items():
                _, *runs = (first_answer(code, path) for _ in range(1 + arguments.rounds))
                print(row(model, engine, runs), flush=True)
            for engine in (x for x in engines if x.startswith("matmill") and "torch" not in x):
                with tempfile.TemporaryDirectory() as empty:
                    cold = first_answer(engines[engine], path, MATMILL_CACHE_DIR=empty)
                print(row(model, f"{engine}, with an empty cache", [cold]), flush=True)


if __name__ == "__main__":
    main()
