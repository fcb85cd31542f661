import pytest

import matmill as mm


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    pytest.importorskip("transformers")
    from language_models import write_chat_model

    write_chat_model(folder := tmp_path_factory.mktemp("chat"))
    return folder


@pytest.fixture(scope="session")
def chat_file(chat_folder, tmp_path_factory):
    mm.llm.load(chat_folder).save(path := tmp_path_factory.mktemp("saved") / "chat.llm")
    return path


@pytest.fixture
def model(chat_file):
    return mm.llm.load(chat_file)


@pytest.fixture
def passes(monkeypatch):
    """For each pass from now on, how many tokens each sequence has in it."""
    from matmill.llm.decoder import Decoder

    seen, original = [], Decoder.scores

    def scores(decoder, spans):
        seen.append([len(x.tokens) for x in spans])
        return original(decoder, spans)

    monkeypatch.setattr(Decoder, "scores", scores)
    return seen
