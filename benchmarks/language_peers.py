"""The peers that run language models.

Each tells its own seconds: `read` for some prompts in turn, and `decode` for so many tokens after
each of some prompts of one length, all at once.
"""

import ctypes
import json
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

import matmill as mm
from benchmarks.runtimes import OPENVINO, import_openvino, openvino_options
from benchmarks.tables import rows_in, tables_in
from examples.write_gguf import write_gguf

IK = "ik_llama.cpp"
Prompts = Sequence[Sequence[int]]
_MOST_STREAMS = 8


class LlamaCpp:
    """Through the C interface."""

    def __init__(self, path: Path, context: int, threads: int, flash: bool) -> None:
        import llama_cpp as api

        self.api, self.flash, self.threads, self.length = api, flash, threads, context
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        self.size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        self.contexts = {streams: self._context(streams) for streams in (1, _MOST_STREAMS)}

    def _context(self, streams: int):
        options = self.api.llama_context_default_params()
        options.n_ctx = options.n_batch = self.length
        options.n_threads = options.n_threads_batch = self.threads
        options.flash_attn_type, options.no_perf, options.n_seq_max = int(self.flash), True, streams
        return self.api.llama_init_from_model(self.model, options)

    def __call__(self, prompts: Prompts, first: int) -> np.ndarray:
        """The last logits, after each sequence has gone on from the position `first`."""
        api, context, count = self.api, self.contexts[len(prompts)], len(prompts[0])
        api.llama_memory_seq_rm(api.llama_get_memory(context), -1, first, -1)
        batch = api.llama_batch_init(len(prompts) * count, 0, 1)
        batch.n_tokens = len(prompts) * count
        for place, token in enumerate(x for prompt in prompts for x in prompt):
            batch.token[place], batch.pos[place] = token, first + place % count
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, place // count
            batch.logits[place] = place % count == count - 1
        failed = api.llama_decode(context, batch)
        api.llama_batch_free(batch)
        if failed:
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), [self.size])

    def logits(self, prompt: Sequence[int]) -> np.ndarray:
        return self([prompt], 0)

    def read(self, prompts: Prompts) -> float:
        start = time.perf_counter()
        for prompt in prompts:
            self([prompt], 0)
        return time.perf_counter() - start

    def decode(self, prompts: Prompts, count: int) -> float:
        self(prompts, 0)
        start = time.perf_counter()
        for step in range(count):
            self([[x[step]] for x in prompts], len(prompts[0]) + step)
        return time.perf_counter() - start

    def __del__(self) -> None:
        for context in self.contexts.values():
            self.api.llama_free(context)
        self.api.llama_model_free(self.model)


class OpenVinoGenAI:
    def __init__(self, path: Path, precision: str) -> None:
        self.tensor = import_openvino().Tensor
        import openvino_genai

        options = openvino_options(precision=precision) | {"ATTENTION_BACKEND": "SDPA"}
        self.pipeline = openvino_genai.LLMPipeline(with_vocabulary(path), "CPU", **options)

    def _generate(self, prompts: Prompts, count: int):
        tokens = self.tensor(np.array(prompts))
        return self.pipeline.generate(tokens, max_new_tokens=count, ignore_eos=True)

    def read(self, prompts: Prompts) -> float:
        start = time.perf_counter()
        for prompt in prompts:
            self._generate([prompt], 1)
        return time.perf_counter() - start

    def decode(self, prompts: Prompts, count: int) -> float:
        """By its own clock, which leaves out all up to the first token."""
        metrics = self._generate(prompts, count + 1).perf_metrics
        return (metrics.get_generate_duration().mean - metrics.get_ttft().mean) / 1e3


class PagedOpenVino:
    """Its first step reads all the prompts."""

    def __init__(self, path: Path, precision: str) -> None:
        self.tensor = import_openvino().Tensor
        import openvino_genai as genai

        scheduling, self.settings = genai.SchedulerConfig(), genai.GenerationConfig
        scheduling.max_num_batched_tokens, scheduling.cache_size = 1 << 16, 1  # In GB.
        self.pipeline = genai.ContinuousBatchingPipeline(
            with_vocabulary(path), scheduling, "CPU", openvino_options(precision=precision)
        )

    def _started(self, prompts: Prompts, count: int) -> list:
        """A request lasts as long as its handle."""
        settings = self.settings(max_new_tokens=count, ignore_eos=True)
        tensors = (self.tensor(np.array([x])) for x in prompts)
        handles = [self.pipeline.add_request(n, x, settings) for n, x in enumerate(tensors)]
        self.pipeline.step()
        return handles

    def read(self, prompts: Prompts) -> float:
        start = time.perf_counter()
        for prompt in prompts:
            self._started([prompt], 1)
        return time.perf_counter() - start

    def decode(self, prompts: Prompts, count: int) -> float:
        handles, start = self._started(prompts, count + 1), time.perf_counter()
        for _ in range(count):
            self.pipeline.step()
        seconds = time.perf_counter() - start
        assert all(len(x.read_all()[0].generated_ids) == count + 1 for x in handles)
        return seconds


class IkLlamaCpp:
    """Its programs for benchmarks, which choose their own tokens."""

    def __init__(self, program: Path, path: Path, repacks: bool) -> None:
        self.program, self.repacks = program, repacks
        self.common = "-m", path, "-t", mm.get_num_threads()

    def _output(self, program: Path, *options: object, log: int = subprocess.DEVNULL) -> str:
        command = list(map(str, (program, *self.common, *options)))
        return subprocess.check_output(command, stderr=log, text=True)

    def _bench(self, *options: object) -> float:
        usual = "-fa", 1, "-rtr", int(self.repacks), "-r", 1, "-o", "json", "-n", 0
        output = self._output(self.program, *usual, *options)
        return sum(test["avg_ns"] for test in json.loads(output[output.index("[\n") :])) / 1e9

    def read(self, prompts: Prompts) -> float:
        return self._bench("-p", ",".join(str(len(x)) for x in prompts))

    def decode(self, prompts: Prompts, count: int) -> float:
        streams, known = len(prompts), len(prompts[0])
        if streams == 1:
            return self._bench("-p", 0, "-gp", f"{known},{count}")
        sizes = "-npp", known, "-ntg", count, "-npl", streams, "-c", streams * (known + count)
        program = self.program.with_name("llama-batched-bench")
        output = self._output(
            program, *sizes, "-fa", "on", *["-rtr"] * self.repacks, log=subprocess.STDOUT
        )
        return streams * count / float(rows_in(tables_in(output)[-1])[-1]["S_TG t/s"])


def llama_cpps(path: Path, context: int, threads: int) -> dict[str, LlamaCpp]:
    return {"llama.cpp" + ", flash" * x: LlamaCpp(path, context, threads, x) for x in (False, True)}


def ik_llama_cpps(path: Path) -> dict[str, IkLlamaCpp]:
    program = os.environ.get("IK_BENCH")
    ways = (False, True) if program else ()
    return {IK + ", repacked" * x: IkLlamaCpp(Path(program), path, x) for x in ways}


def openvinos(path: Path) -> dict:
    """In each precision, with a plain cache, and in the fastest also with a paged one."""
    reader = gguf.GGUFReader(path)
    has_q5_0 = gguf.GGMLQuantizationType.Q5_0 in {x.tensor_type for x in reader.tensors}
    if has_q5_0 or "llama.block_count" not in reader.fields:
        return {}  # It cannot read that type, which SmolLM2's Q4_K_M has, nor experts.
    abilities = import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    precisions = ("f32", "bf16")[: 1 + ("BF16" in abilities)]
    plain = {f"{OPENVINO}, {x}": OpenVinoGenAI(path, x) for x in precisions}
    return plain | {f"{OPENVINO}, paged": PagedOpenVino(path, precisions[-1])}


def engines(path: Path, context: int, threads: int) -> dict:
    return llama_cpps(path, context, threads) | openvinos(path) | ik_llama_cpps(path)


def without_ik() -> str:
    """For a table's title."""
    return "" if os.environ.get("IK_BENCH") else f", without {IK}"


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
