"""Whole models after `matmill.torch.optimize`, beside eager PyTorch and ONNX Runtime."""

import copy
import inspect
import pydoc_data.topics

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, logging

import matmill as mm
from benchmarks.harness import OURS, race
from matmill.targets import host

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Prose that every Python has: the language reference's chapter on the data model.
TEXT = inspect.cleandoc(pydoc_data.topics.topics["objects"] + pydoc_data.topics.topics["types"])
ROUNDS, NEW_TOKENS = 5, 32


def row(name: str, contestants: dict, bar: float, quality: str) -> None:
    times = race(contestants, ROUNDS)
    eager = min(seconds for who, seconds in times.items() if who.startswith("PyTorch"))
    others = ", ".join(f"{who} {s * 1e3:.1f}" for who, s in times.items() if who != OURS)
    figures = f"{times[OURS] * 1e3:.1f} | {others} | {eager / times[OURS]:.2f} | {bar}"
    print(f"| {name} | {figures} | {quality} |", flush=True)


def encoder_row(format: str | None, sentences: int, length: int, file: str, bar: float) -> None:
    ids = AutoTokenizer.from_pretrained(ENCODER)(
        TEXT[:20000], return_tensors="pt", verbose=False
    ).input_ids
    ids = ids[0, : sentences * length].reshape(sentences, length)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": 0 * ids}
    eager = AutoModel.from_pretrained(ENCODER).eval()
    ours = mm.torch.optimize(copy.deepcopy(eager), format)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", file), options
    )
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    contestants = {
        OURS: lambda: ours(**inputs),
        "PyTorch": lambda: eager(**inputs),
        "ONNX Runtime": lambda: session.run(None, feed),
    }
    vectors = (model(**inputs).last_hidden_state.double().mean(1) for model in (ours, eager))
    quality = f"cosine {torch.cosine_similarity(*vectors).min():.6f}"
    row(f"MiniLM, {sentences} x {length} tokens, {format}", contestants, bar, quality)


def decoder_rows() -> None:
    ids = AutoTokenizer.from_pretrained(DECODER)(TEXT[:8000], return_tensors="pt").input_ids[
        :, :1024
    ]
    models = {
        f"PyTorch {name}": AutoModelForCausalLM.from_pretrained(DECODER, dtype=getattr(torch, name))
        for name in ("float32", "bfloat16")
    }
    models[OURS] = mm.torch.optimize(copy.deepcopy(models["PyTorch float32"]), "q8_0")
    losses = [models[name](ids, labels=ids).loss for name in (OURS, "PyTorch float32")]
    quality = f"perplexity {(losses[0] - losses[1]).exp() - 1:+.1%}"
    prompt = ids[:, :128]

    def decoding(model):
        cache = model(prompt).past_key_values

        def run():
            for position in range(128, 128 + NEW_TOKENS):
                model(ids[:, position : position + 1], past_key_values=cache)
            cache.crop(-NEW_TOKENS)

        return run

    prompts = {name: lambda m=m: m(prompt, logits_to_keep=1) for name, m in models.items()}
    row("SmolLM2, prompt of 128, q8_0", prompts, 1.5, quality)
    steps = {name: decoding(model) for name, model in models.items()}
    row(f"SmolLM2, {NEW_TOKENS} more tokens, q8_0", steps, 1.5, quality)


logging.set_verbosity_error()
logging.disable_progress_bar()
torch.set_grad_enabled(False)
print(f"### models, {torch.get_num_threads()} thread(s), {host.name()}\n")
print("| model | matmill, ms | others, ms | ratio to PyTorch | bar | quality |")
print("| --- | ---: | --- | ---: | ---: | --- |")
encoder_row(None, 1, 16, "onnx/model.onnx", 1.3)
encoder_row("int8", 16, 128, "onnx/model_quantized.onnx", 2)
decoder_rows()
