"""Requests share passes and pages, and none of that shows in an answer."""

import concurrent.futures
import contextlib
import itertools
import os
import sys

import numpy as np
import pytest
from support import run_python

import matmill as mm
from matmill.llm import cache, guessing

SAMPLED = {"temperature": 1.0, "seed": 7, "ignore_eos": True}
GREEDY = {"temperature": 0, "ignore_eos": True}


def prompts(*lengths):
    return [np.random.default_rng(x).integers(256, size=x[1]).tolist() for x in enumerate(lengths)]


def alone(file, prompt, count, cache="f16", **options):
    return mm.llm.load(file, cache=cache).generate(prompt, count, **options)


def pages_in_use(model):
    scheduler = model._scheduler
    return cache._pages_of((*scheduler.running, *scheduler.cache.kept))


@pytest.mark.parametrize("format", ["f32", "f16", "q8_0"])
@pytest.mark.parametrize("options", [SAMPLED, GREEDY], ids=["sampled", "greedy"])
def test_an_answer_is_the_same_alone_and_in_a_batch(chat_file, format, options):
    given = prompts(1, 63, 64, 200, 700, 5)
    answers = mm.llm.load(chat_file, cache=format).generate(given, 20, **options)
    assert answers == [alone(chat_file, x, 20, format, **options) for x in given]


def test_more_requests_than_a_pass_takes(model, chat_file, passes):
    answers = model.generate(given := prompts(*[3] * 70), 4, **SAMPLED)
    assert max(map(len, passes)) == 32
    assert answers[::23] == [alone(chat_file, x, 4, **SAMPLED) for x in given[::23]]


def test_requests_wait_for_room_in_the_cache(chat_file, monkeypatch, passes):
    expected = [alone(chat_file, x, 30, **SAMPLED) for x in prompts(*[90] * 5)]
    monkeypatch.setattr(cache, "_MOST_BYTES", 0)
    assert (
        mm.llm.load(chat_file, context=128).generate(prompts(*[90] * 5), 30, **SAMPLED) == expected
    )
    assert max(map(len, passes)) == 2


def test_threads_share_passes(model, chat_file, passes):
    given = prompts(*range(5, 125, 5))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda x: "".join(model.stream(x, 60, **SAMPLED)), given))
    assert max(map(len, passes)) > 1
    assert texts == [alone(chat_file, x, 60, **SAMPLED).text for x in given]


def test_a_long_prompt_joins_in_chunks_and_leaves(model, chat_file, passes):
    short, long = prompts(4, 900)
    stream = model.stream(short, 50, **SAMPLED)
    pieces = [next(stream)]
    passes.clear()
    answer = model.generate(long, 2, **SAMPLED)
    assert all(len(x) == 2 and sum(x) <= 128 for x in passes)
    assert answer == alone(chat_file, long, 2, **SAMPLED)
    assert "".join([*pieces, *stream]) == alone(chat_file, short, 50, **SAMPLED).text


def test_a_paused_stream_that_needs_a_plan_does_not_keep_the_room(chat_file, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 0)
    model, given = mm.llm.load(chat_file, context=128), prompts(3, 4, 5)
    streams = [model.stream(x, 100, **SAMPLED) for x in given[:2]]
    pieces = list(map(next, streams))
    model._scheduler.decoder.stage._pieces.clear()
    model._scheduler.decoder._latest = None
    assert model.generate(given[2], 9, **SAMPLED) == alone(chat_file, given[2], 9, **SAMPLED)
    assert "".join([pieces[1], *streams[1]]) == alone(chat_file, given[1], 100, **SAMPLED).text


def test_earlier_turns_are_not_computed_again(model, chat_file, passes):
    first, more = prompts(150, 9)
    second = first + model.generate(first, 10, **SAMPLED).tokens + more
    passes.clear()
    answers = [model.generate(x, 1, **SAMPLED) for x in (second, first[:100] + more, second)]
    assert passes == [[10], [9], [1]]
    assert answers == [
        alone(chat_file, x, 1, **SAMPLED) for x in (second, first[:100] + more, second)
    ]


def test_a_batch_reads_its_common_start_once(model, chat_file, passes):
    start, *ends = prompts(300, 3, 4, 5)
    answers = model.generate([start + x for x in ends], 1, **SAMPLED)
    assert sum(map(sum, passes)) == 300 + 3 + 4 + 5
    assert answers == [alone(chat_file, start + x, 1, **SAMPLED) for x in ends]


@pytest.mark.parametrize("wrong_from", [0, 2, 7])
def test_guesses_save_passes_and_change_no_token(chat_file, monkeypatch, passes, wrong_from):
    monkeypatch.setattr(guessing.Guesser, "guesses", lambda *_: [])
    (prompt,) = prompts(58)
    text = prompt + alone(chat_file, prompt, 25, **GREEDY).tokens

    def guesses(_, tokens, most):
        return [x ^ (n >= wrong_from) for n, x in enumerate(text[len(tokens) :][:most])]

    monkeypatch.setattr(guessing.Guesser, "guesses", guesses)
    passes.clear()
    assert prompt + alone(chat_file, prompt, 25, **GREEDY).tokens == text
    assert len(passes) == 1 + 24 // (wrong_from + 1)


def test_what_is_guessed():
    assert guessing.Guesser().guesses([*range(20), 0, 1, 2], 7) == []
    assert guessing.Guesser().guesses([*range(20), *range(4)], 7) == [4, 5, 6]
    assert guessing.Guesser().guesses([*range(20), *range(8)], 5) == [8, 9, 10, 11, 12]
    assert guessing.Guesser().guesses([1, 2] * 6, 5) == [1, 2, 1, 2, 1]


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("", {}, ValueError, "the prompt is empty"),
        ([], {}, ValueError, "the prompt is empty"),
        ([[1], []], {}, ValueError, "the prompt is empty"),
        ([1, 258], {}, ValueError, "token 258, but they go from 0 to 257"),
        ([-1], {}, ValueError, "token -1"),
        ([1.0], {}, TypeError, "must be integers"),
        (b"bytes", {}, TypeError, "no bytes"),
        ([1] * 1024, {}, ValueError, "1024 tokens.*context of 1024"),
        ("long" * 300, {}, ValueError, "1201 tokens"),
        ([{"content": "a"}], {}, ValueError, "needs a 'role'"),
        ([{"role": "tool", "content": "a"}], {}, ValueError, "It has no tools"),
        ("a", {"max_tokens": -1}, ValueError, "max_tokens is -1"),
        ("a", {"temperature": float("nan")}, ValueError, "temperature is nan"),
        ("a", {"top_p": 1.5}, ValueError, "top_p is 1.5"),
        ("a", {"top_k": 2.5}, TypeError, "top_k is 2.5"),
        ("a", {"stop": [""]}, ValueError, "not empty"),
    ],
    ids=lambda x: x[:20] if type(x) is str else "",
)
def test_a_bad_request_harms_no_other(model, chat_file, prompt, options, error, message):
    stream = model.stream("good", 12, **SAMPLED)
    pieces = [next(stream)]
    with pytest.raises(error, match=message):
        model.generate(prompt, **options)
    assert "".join([*pieces, *stream]) == alone(chat_file, "good", 12, **SAMPLED).text


def test_an_answer_ends_with_the_context(chat_file):
    model = mm.llm.load(chat_file, context=70)
    answer = model.generate([1] * 60, **GREEDY)
    assert (len(answer.tokens), answer.finish_reason) == (10, "length")
    assert model.generate([1], 0) == ("", [], "length")


def test_an_abandoned_stream_frees_its_pages(model):
    next(stream := model.stream(prompts(200)[0], **SAMPLED))
    assert len(pages_in_use(model)) == 4
    del stream
    assert not pages_in_use(model)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_frees_the_pages_and_spoils_nothing(model, chat_file):
    start, *ends = prompts(70, 2, 3)
    given, folder = [start + x for x in ends], os.path.dirname(mm.llm.__file__)
    expected = [alone(chat_file, x, 3, **SAMPLED) for x in given]
    model.generate(given, 3, **SAMPLED)

    def interrupt(frame, event, _):
        """Python looks for signals when a function starts, and after one in C."""
        is_ours = frame.f_code.co_filename.startswith(folder)
        if is_ours and event in ("call", "c_return") and next(points) == last:
            raise KeyboardInterrupt

    for last in itertools.count():
        points, model._scheduler.cache.kept = itertools.count(), []
        sys.setprofile(interrupt)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                model.generate(given, 3, **SAMPLED)
        finally:
            sys.setprofile(None)
        if next(points) <= last:
            break
        assert model.generate(given, 3, **SAMPLED) == expected
        assert not model._scheduler.running
    assert last > 300


def test_the_memory_of_the_cache_follows_the_tokens(model, monkeypatch):
    monkeypatch.setattr(cache, "_SPARE_BYTES", 0)
    pages = model._scheduler.cache
    model.generate([1, 2, 3], 1)
    assert len(pages.touched) == 1
    model.generate(prompts(*[500] * 10), 1)
    assert len(pages.touched) <= model.context // 64


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_fork_beside_a_running_request(chat_file):
    run_python(f"""
        import os, threading, warnings, matmill as mm
        warnings.simplefilter("ignore")
        model, options = mm.llm.load({str(chat_file)!r}), {SAMPLED}
        expected, answers = model.generate([[1, 2], [3]], 400, **options), []
        answer = lambda: answers.append(model.generate([3], 400, **options))
        thread = threading.Thread(target=answer)
        thread.start()
        if not (child := os.fork()):
            os._exit(model.generate([1, 2], 400, **options) != expected[0])
        thread.join()
        assert os.waitpid(child, 0)[1] == 0 and answers == expected[1:]
    """)
