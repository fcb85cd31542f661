"""Saved and cached language models, and the commands."""

import io
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import matmill as mm
from matmill.cli.main import main
from matmill.llm import sampling
from matmill.program import files

FROZEN = Path(__file__).parent.parent / "data" / "programs"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("name", ["language.llm", "language.pickle"])
def test_format_version_3(target, name):
    path = FROZEN / name
    model = pickle.loads(path.read_bytes()) if "pickle" in name else mm.llm.load(path, cache="f32")
    for prompt, tokens in json.loads((FROZEN / "language.json").read_text("utf-8")):
        assert model.generate(prompt, len(tokens), ignore_eos=True).tokens == tokens


def test_a_saved_model_and_its_pickle_answer_as_their_source(chat_folder, chat_file):
    expected = mm.llm.load(chat_folder, context=99, cache="q8_0").generate(CHAT)
    model = pickle.loads(pickle.dumps(mm.llm.load(chat_file, context=99, cache="q8_0")))
    assert (model.context, model.generate(CHAT)) == (99, expected)


def test_saving_over_its_own_file(chat_file, tmp_path):
    model = mm.llm.load(path := shutil.copy(chat_file, tmp_path))
    expected = model.generate(CHAT, 5)
    model.save(path)
    assert model.generate(CHAT, 5) == mm.llm.load(path).generate(CHAT, 5) == expected


def test_a_later_run_needs_no_pytorch_and_no_compiler(chat_folder, chat_file):
    for source in (chat_folder, chat_file):
        code = f"""
            import sys, matmill as mm
            sys.modules["torch"] = sys.modules["transformers"] = None
            mm.llm.load({str(source)!r}).generate({CHAT}, 5)
            print([x for x in sys.modules if x.startswith("matmill.compiler")])
        """
        run_python(code)
        assert run_python(code) == "[]"


def test_a_changed_folder_is_converted_again(chat_folder, tmp_path):
    folder = shutil.copytree(chat_folder, tmp_path / "copy")
    tokens = mm.llm.load(folder).generate(CHAT, 5).tokens
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[0]}))
    assert mm.llm.load(folder).generate(CHAT, 5).tokens == tokens[:1]


def test_a_damaged_file_raises_or_runs(chat_file, tmp_path, rng):
    image, refused = chat_file.read_bytes(), 0
    texts = files.texts_in(mm.load(chat_file))
    digits = [image.index(x) + n for x in texts for n in range(len(x)) if x[n : n + 1].isdigit()]
    for number, place in enumerate(rng.choice(digits, 12)):
        changed = image[:place] + b"%d" % rng.integers(10) + image[place + 1 :]
        (path := tmp_path / str(number)).write_bytes(changed if number else image[:-999])
        try:
            assert len(mm.llm.load(path).generate([1, 2], 2, ignore_eos=True).tokens) == 2
        except (ValueError, IndexError, FloatingPointError):
            refused += 1
    assert refused > 3


def test_each_kind_of_file_names_what_opens_it(chat_file, tmp_path):
    with pytest.raises(ValueError, match=r"matmill\.llm\.load"):
        mm.Program.load(chat_file)
    mm.export(np.negative, np.ones(2)).save(tmp_path / "program")
    with pytest.raises(ValueError, match=r"Program\.load"):
        mm.llm.load(tmp_path / "program")
    with pytest.raises(ValueError, match="has its formats already"):
        mm.llm.load(chat_file, "q4_0")
    with pytest.raises(FileNotFoundError, match=r"there is no model\.gguf"):
        mm.llm.load("model.gguf")


def test_export_and_info(chat_folder, tmp_path, capsys):
    main(["export", str(chat_folder), str(tmp_path / "out"), "--format", "q8_0"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "A language model of 2 layers and 258 tokens" in printed
    assert "q8_0" in printed
    assert mm.llm.load(tmp_path / "out").generate(CHAT, 3).tokens


def test_nothing_is_planned_after_prepare(chat_file, plannings, capsys):
    main(["prepare", str(chat_file)])
    assert "plans for" in capsys.readouterr().out
    plannings.clear()
    mm.llm.load(chat_file).generate([[n] * (n * n) for n in range(1, 31)], 9)
    assert not plannings


def chat(monkeypatch, file, typed, *options):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    main(["chat", str(file), *options])


def test_a_chat_prints_text_and_no_codes(chat_file, monkeypatch, capsys):
    said = iter([*"\x1b[2J[b]é\r\u202e\n".encode(), 257, *b"second", 257])
    monkeypatch.setattr(sampling, "choose", lambda *_: next(said))
    chat(monkeypatch, chat_file, "one\n\ntwo\n", "--temperature", "1")
    assert capsys.readouterr().out == "\\x1b[2J[b]é\\r\\u202e\n\n\nsecond\n\n"


def test_a_chat_forgets_its_first_turns(chat_file, monkeypatch, capsys, passes):
    typed = "a question\n" * 6 + "long" * 99 + "\nthe last\n"
    chat(monkeypatch, chat_file, typed, "--context", "128", "--max-tokens", "3")
    assert capsys.readouterr().err.count("too long for a context of 128") == 1
    assert sum(sum(x) > 8 for x in passes) == 7
