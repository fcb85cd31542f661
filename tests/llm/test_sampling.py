"""The choice of a token, against the processors of `transformers`."""

import numpy as np
import pytest

from matmill.llm.files import Sampling, Scores
from matmill.llm.sampling import choose

transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
LOGITS = np.random.default_rng(0).standard_normal((1, 700), "f4") * 3
SEEN, DRAWS = np.argsort(-LOGITS[0])[:6:2].tolist(), 4000


def chosen(logits, how, seed=0):
    order = np.argsort(-logits)[:, :64]
    return choose(Scores(logits.copy(), logits[:, order[0]], order), 0, SEEN, how, seed)


@pytest.mark.parametrize(
    "how",
    [
        Sampling(1.0),
        Sampling(0.7, 5),
        Sampling(1.5, 40, 0.7),
        Sampling(2.0, 100, 0.9),
        Sampling(1.2, 0, 0.6),
        Sampling(1.0, 9000, 1e-9),
        Sampling(1.0, 10, 0.95, 1.5),
    ],
    ids=str,
)
def test_the_distribution(how):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(how.repetition_penalty),
        transformers.TemperatureLogitsWarper(how.temperature),
        transformers.TopKLogitsWarper(how.top_k or LOGITS.size),
        transformers.TopPLogitsWarper(how.top_p),
    ]
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([SEEN]), torch.tensor(LOGITS))
    expected = scores.softmax(-1)[0].numpy() * DRAWS
    counts = np.bincount([chosen(LOGITS, how, x) for x in range(DRAWS)], minlength=LOGITS.size)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) < 4 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize("how", [Sampling(), Sampling(1e-300), Sampling(1e-300, 5), Sampling(9, 1)])
def test_the_coldest_choice_is_the_likeliest(how):
    assert chosen(LOGITS, how) == LOGITS.argmax()


@pytest.mark.parametrize("how", [Sampling(), Sampling(1.0)])
def test_logits_that_are_no_numbers_raise(how):
    with pytest.raises(FloatingPointError, match="a logit of nan"):
        chosen(LOGITS * np.nan, how)
