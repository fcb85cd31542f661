"""The peers that run whole models, each set up as its makers advise."""

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import matmill as mm
from examples.write_gguf import write_gguf

ONNX_RUNTIME, OPENVINO, IK = "ONNX Runtime", "OpenVINO", "ik_llama.cpp"
#: From a model's inputs by name to its first output.
Runtime = Callable[[dict[str, np.ndarray]], np.ndarray]


def onnx_runtime(path: Path | str, is_exact: bool = False) -> Runtime:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = mm.get_num_threads(), 3
    if is_exact:  # Without VNNI its sums of bytes would saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def import_openvino():
    """Without its telemetry."""
    sys.modules["openvino_telemetry"] = sys.modules["openvino.tools.ovc"] = None
    import openvino

    return openvino


def openvino_options(streams: int = 1, precision: str = "f32") -> dict[str, object]:
    """Left to itself it computes in bfloat16, where the CPU has that."""
    threads = {"INFERENCE_NUM_THREADS": mm.get_num_threads(), "NUM_STREAMS": streams}
    return {"INFERENCE_PRECISION_HINT": precision, **threads}


def openvino(
    path: Path | str, streams: int = 1, shapes: dict | None = None, precision: str = "f32"
) -> Runtime:
    """Each stream takes its share of a batch. `shapes` are then those of a share."""
    core = import_openvino().Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({name: list(shape) for name, shape in shapes.items()})
    compiled = core.compile_model(model, "CPU", openvino_options(streams, precision))
    requests = [compiled.create_infer_request() for _ in range(streams)]

    def in_streams(feed: dict[str, np.ndarray]) -> np.ndarray:
        for number, request in enumerate(requests):
            request.start_async({name: np.split(x, streams)[number] for name, x in feed.items()})
        for request in requests:
            request.wait()
        return np.concatenate([request.get_output_tensor(0).data for request in requests])

    def alone(feed: dict[str, np.ndarray]) -> np.ndarray:
        return requests[0].infer(feed, share_inputs=True, share_outputs=True)[0]

    return in_streams if streams > 1 else alone


def openvinos(
    path: Path | str, feed: dict[str, np.ndarray], is_fixed: bool, precision: str = "f32"
) -> dict[str, Callable[[], Runtime]]:
    """What makes each of its ways to run a file on batches like `feed`, or on just its shapes."""
    batch, makers = len(next(iter(feed.values()))), {}
    for streams in (1, 2) if batch % 2 == 0 and mm.get_num_threads() > 1 else (1,):
        shapes = {name: x.shape and (len(x) // streams, *x.shape[1:]) for name, x in feed.items()}
        name = OPENVINO + ", 2 streams" * (streams > 1)
        makers[name] = partial(openvino, path, streams, shapes if is_fixed else None, precision)
    return makers


def onnx_runtimes(
    path: Path | str, feed: dict[str, np.ndarray], is_fixed: bool
) -> dict[str, Runtime]:
    others = {name: make() for name, make in openvinos(path, feed, is_fixed).items()}
    return {ONNX_RUNTIME: onnx_runtime(path), **others}


class LlamaCpp:
    """Called as `Llama` is, through the C interface."""

    def __init__(self, path: Path, context: int, threads: int, flash: bool) -> None:
        import llama_cpp as api

        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = context
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type, options.no_perf = int(flash), True
        self.api = api
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        self.context = api.llama_init_from_model(self.model, options)
        self.size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))

    def __call__(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        api, ids = self.api, np.ctypeslib.as_ctypes(tokens.astype(np.int32))
        api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, int(positions[0]), -1)
        if api.llama_decode(self.context, api.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self.context, -1), [self.size])

    def __del__(self) -> None:
        self.api.llama_free(self.context)
        self.api.llama_model_free(self.model)


def quantized_gguf(folder: Path, format: str) -> Path:
    import llama_cpp as api

    source, path = folder / "f16.gguf", folder / f"{format}.gguf"
    if not source.exists():
        write_gguf(source, "f16")
    if not path.exists():
        options = api.llama_model_quantize_default_params()
        options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{format}")
        api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options))
    return path


def with_vocabulary(path: Path) -> Path:
    """A copy with made-up tokens. OpenVINO opens no GGUF file without a tokenizer."""
    reader, copy = gguf.GGUFReader(path), path.with_suffix(".tokens.gguf")
    if copy.exists():
        return copy
    writer = gguf.GGUFWriter(copy, "llama")
    for name, field in reader.fields.items():
        if name.startswith("llama.") or name == "general.file_type":
            writer.add_key_value(name, field.contents(), field.types[0])
    count = reader.fields["llama.vocab_size"].contents()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(["<s>", "a", "aa", *map(str, range(count - 3))])
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (count - 1))
    writer.add_token_merges(["a a"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy


def openvino_prompt_readers(path: Path) -> dict[str, Callable]:
    """`openvino-genai` in each precision. Each gives the likeliest token after a prompt."""
    openvino = import_openvino()
    import openvino_genai

    def reader(precision: str) -> Callable:
        # The default back end would remember the common start of the prompts.
        options = openvino_options(precision=precision) | {"ATTENTION_BACKEND": "SDPA"}
        pipeline = openvino_genai.LLMPipeline(with_vocabulary(path), "CPU", **options)
        return lambda tokens, _: pipeline.generate(
            openvino.Tensor(tokens[None]), max_new_tokens=1, ignore_eos=True
        ).tokens[0][0]

    has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if gguf.GGMLQuantizationType.Q5_0 in {x.tensor_type for x in gguf.GGUFReader(path).tensors}:
        return {}  # It cannot read that type, which SmolLM2's Q4_K_M has.
    return {f"{OPENVINO}, {x}": reader(x) for x in ("f32", "bf16")[: 1 + has_bf16]}


def ik_timers(path: Path) -> dict[str, Callable[..., float]]:
    """Its `llama-bench`, plain and repacked. Each gives the seconds for prompts of some lengths,
    or else for so many new tokens after one.
    """

    def seconds(repacks: int, prompts: Sequence[int], new_tokens: int = 0) -> float:
        options = {"-m": path, "-t": mm.get_num_threads(), "-fa": 1, "-rtr": repacks, "-r": 1}
        options |= {"-o": "json", "-n": 0, "-p": ",".join(map(str, prompts))}
        if new_tokens:
            options |= {"-p": 0, "-gp": f"{prompts[0]},{new_tokens}"}
        command = [program, *(str(word) for pair in options.items() for word in pair)]
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True)
        return sum(test["avg_ns"] for test in json.loads(output[output.index("[\n") :])) / 1e9

    program = os.environ.get("IK_BENCH")
    return {IK + ", repacked" * x: partial(seconds, x) for x in (0, 1) if program}


def without_ik() -> str:
    """For a table's title."""
    return "" if os.environ.get("IK_BENCH") else f", without {IK}"


def quantize_static(model, path: Path, feeds: Sequence[dict], **options) -> None:
    """Unsigned activations, and signed weights with a scale for each channel."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(remaining, None)

    remaining, unsigned = iter(feeds), quantization.QuantType.QUInt8
    quantization.quantize_static(
        model, path, Calibration(), per_channel=True, activation_type=unsigned, **options
    )


def in_int8(plain: Path | str, folder: Path, feeds: Sequence[dict]) -> tuple[Path, Path]:
    """With dynamic scales, which suit ONNX Runtime, and with static ones, which OpenVINO needs."""
    import onnx
    from onnxruntime import quantization

    dynamic, static = folder / "dynamic.onnx", folder / "static.onnx"
    quantization.quantize_dynamic(plain, dynamic, per_channel=True, reduce_range=True)
    model = onnx.load(plain)
    if model.opset_import[0].version < 13:  # The first with a scale for each channel.
        model = onnx.version_converter.convert_version(model, 13)
    graph = model.graph
    weights = {x.name for x in graph.initializer}
    layers = [x.name for x in graph.node if x.op_type == "MatMul" and x.input[1] in weights]
    in_floats = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    quantize_static(model, static, feeds, nodes_to_quantize=layers, extra_options=in_floats)
    return dynamic, static
