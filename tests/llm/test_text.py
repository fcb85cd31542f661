"""Tokenizers, templates, streams and the ends of answers."""

import json
import shutil

import pytest

pytest.importorskip("transformers")

import transformers
from language_models import END, START, greedy, network, write_gguf
from support import downloaded

import matmill as mm
from matmill.llm import sampling
from matmill.llm.convert import checkpoints, gguf_tokenizer
from matmill.llm.text import Detokenizer, Text

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "<é> & \n"}]


@pytest.fixture
def say(monkeypatch):
    """A function that makes every model answer with these tokens."""

    def script(tokens):
        remaining = iter(tokens)
        monkeypatch.setattr(sampling, "choose", lambda *_: next(remaining))

    return script


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(downloaded(SMOL, name), folder)
    return Text(memoryview(checkpoints.Folder(folder).tokenizer()[0].encode()), None, None)


def test_a_character_in_several_tokens(smol):
    words = Detokenizer(smol, [])
    pieces = [words.step(x) for x in (81, 10813, 116, 121, 82)]
    assert [x for x in pieces if x] == ["a", "\U0001f9ab", "b"]


def test_the_tokenizer_is_its_file(smol):
    assert smol.encode("a\n\n7", adds_special=True) == [81, 1116, 39]


def test_a_template_gives_what_transformers_does(model, chat_folder):
    theirs = transformers.AutoTokenizer.from_pretrained(chat_folder)
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert model._tokens(CHAT)[0] == expected
    assert model.generate(CHAT, 5).tokens == model.generate(expected, 5).tokens


@pytest.mark.parametrize("prompt", [CHAT, "text"])
def test_the_first_token_comes_once(model, prompt):
    tokens, _ = model._tokens(prompt)
    assert (tokens[0], tokens.count(START)) == (START, 1)


def test_a_template_cannot_reach_python(model):
    text = model._text
    text._about = text._about._replace(chat_template="{{ messages.__class__.__base__ }}")
    with pytest.raises(ValueError, match="unsafe"):
        model.generate(CHAT)


@pytest.mark.parametrize(
    ("stop", "text", "count", "reason"),
    [
        ((), "añb. ab!", 9, "length"),
        ("ab", "añb. ", 8, "stop"),
        (["ab!", "b. a"], "añ", 7, "stop"),
        ("ñ", "a", 3, "stop"),
        ("ab!!", "añb. ab!", 9, "length"),
    ],
)
def test_stop_strings(model, say, stop, text, count, reason):
    say(tokens := list("añb. ab!".encode()))
    assert model.generate("x", 9, 1.0, stop=stop) == (text, tokens[:count], reason)
    say(tokens)
    assert "".join(model.stream("x", 9, 1.0, stop=stop)) == text


def test_an_end_token_and_a_character_that_is_cut_off(model, say):
    say([65, END, 66, 0xC3] * 2)
    assert model.generate("x", 4, 1.0, ignore_eos=True) == (
        "AB\ufffd",
        [65, END, 66, 0xC3],
        "length",
    )
    assert model.generate("x", 4, 1.0) == ("A", [65, END], "stop")


def test_several_end_tokens_and_the_models_own_sampling(tmp_path, say):
    network("llama", eos_token_id=2).save_pretrained(tmp_path)
    settings = {"eos_token_id": [2, 5], "do_sample": True, "temperature": 0.5, "top_p": 0.75}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    model = mm.llm.load(tmp_path)
    assert model.generate([1], 9, seed=0) == model.generate([1], 9, 0.5, 50, 0.75, seed=0)
    assert model.generate([1], 9, seed=0) != model.generate([1], 9, seed=1)
    say([9, 5, 8, 2])
    assert model.generate([1]) == (None, [9, 5], "stop")
    assert list(model.stream([1])) == [8, 2]
    with pytest.raises(ValueError, match="no tokenizer"):
        model.generate("text")


def test_a_gguf_whose_padding_token_means_none(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "\u2581", "a", "b", "\u2581a", "\u2581ab"]
    pieces += [f"<0x{x:02X}>" for x in range(256)]
    fields = {"model": "llama", "tokens": pieces, "scores": [-1.0] * len(pieces)}
    fields |= {"token_type": [2, 3, 3] + [1] * 5 + [6] * 256, "unknown_token_id": 0}
    fields |= {"bos_token_id": 1, "eos_token_id": 2, "padding_token_id": 4294967295}
    metadata = {f"tokenizer.ggml.{name}": x for name, x in fields.items()}
    reference = network("llama", vocab_size=len(pieces))
    model = mm.llm.load(write_gguf(reference, tmp_path / "model.gguf", **metadata), cache="f32")
    tokens = [1, 7, 6, 8 + ord("!")]
    assert model._tokens("ab a!")[0] == tokens
    assert model.generate("ab a!", 8, ignore_eos=True).tokens == greedy(reference, tokens, 8)


def test_the_tokenizer_of_a_gguf_splits_as_its_source(smol):
    source = json.loads(smol.tokenizer.to_str())["model"]
    tokens = sorted(source["vocab"], key=source["vocab"].get)
    fields = {"model": "gpt2", "pre": "smollm", "tokens": tokens}
    fields |= {"merges": list(map(" ".join, source["merges"]))}
    fields |= {"token_type": [3] * 17 + [1] * (len(tokens) - 17)}
    metadata = {f"tokenizer.ggml.{name}": x for name, x in fields.items()}
    built = gguf_tokenizer.tokenizer_of(metadata | {"general.architecture": "llama"})
    ours = Text(memoryview(built.encode()), None, None)
    text = "<|im_start|>It's  2027,\n\n7 naïve \U0001f9ab\t x=12.50 <|im_end|>"
    assert ours.encode(text, adds_special=True) == smol.encode(text, adds_special=True)
