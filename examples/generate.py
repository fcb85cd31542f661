"""Text generation with SmolLM2-135M-Instruct, before and after one line of matmill.

    python examples/generate.py ["a question"] [--format q4_0] [--tokens 60] [--compile]

It needs torch and transformers. The first run downloads the model (270 MB) from huggingface.co.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import matmill.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(model, tokenizer, question, tokens):
    """The model's answer, and its tokens per second."""
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model.generate(**prompt, max_new_tokens=tokens, do_sample=False)  # Compiles what it needs.
    start = time.perf_counter()
    output = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)
    new = output[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True), len(new) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--format", default="q8_0", help="how to pack the weights (default: q8_0)")
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate (default: 60)")
    parser.add_argument("--compile", action="store_true", help="fuse it too, which takes a minute")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    _, before = answer(model, tokenizer, arguments.question, arguments.tokens)
    matmill.torch.optimize(model, arguments.format)
    if arguments.compile:
        model.compile(backend="matmill")
    text, after = answer(model, tokenizer, arguments.question, arguments.tokens)
    print(text)
    print(f"{before:.0f} tokens/s in float32, {after:.0f} with matmill's {arguments.format}")


if __name__ == "__main__":
    main()
