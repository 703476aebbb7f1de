import math
from collections import Counter
from itertools import pairwise

import pytest
import torch
from toy_models import make_decoding_config

from capcli.errors import UsageError
from capcli.inference.search import search
from capcli.models.decoders.interface import Decoder, DecoderOutput
from capcli.text.vocabulary import END, START, UNKNOWN

A, B, C = 4, 5, 6


class BigramDecoder(Decoder):
    """A bigram model, defined by a table of transition probabilities."""

    def __init__(self, table):
        super().__init__()
        self.table = torch.full((10, 10), 1e-9)
        for token, probabilities in table.items():
            self.table[token, list(probabilities)] = torch.tensor(
                list(probabilities.values()), dtype=torch.float
            )

    def init_state(self, inputs):
        return (), (inputs,)

    def forward(self, tokens, context, state):
        return DecoderOutput(self.table[tokens].log(), state)

    def compute_logits(self, outputs):
        return outputs


def run_search(table, image_count=1, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    results = search(
        BigramDecoder(table),
        torch.zeros(image_count),
        make_decoding_config(**options),
        5,
        generator,
    )
    return [hypothesis for hypotheses in results for hypothesis in hypotheses]


GREEDY_SUBOPTIMAL = {
    START: {A: 0.6, B: 0.4},
    A: {END: 0.4, A: 0.3, C: 0.3},
    B: {END: 1},
    C: {END: 1},
}
CYCLIC = {START: {A: 1}, A: {B: 0.9, C: 0.1}, B: {A: 0.9, END: 0.1}, C: {END: 1}}
SINGLE_TOKEN = {START: {A: 0.5, B: 0.3, C: 0.2}, A: {END: 1}, B: {END: 1}, C: {END: 1}}


def test_beam_search_finds_higher_probability_than_greedy():
    assert run_search(GREEDY_SUBOPTIMAL, beam=1)[0].tokens == (A,)
    assert run_search(GREEDY_SUBOPTIMAL, count=2, length_penalty=0) == [
        ((B,), pytest.approx(math.log(0.4))),
        ((A,), pytest.approx(math.log(0.24))),
    ]


def test_finished_hypothesis_is_retained_after_pruning():
    # (B,) finishes at step 2. At step 3, three longer hypotheses of probability 0.27 replace it.
    thirds = dict.fromkeys((7, 8, 9), 1 / 3)
    table = {START: {A: 0.8, B: 0.2}, B: {END: 1}, A: {C: 1}, C: thirds}
    table |= {token: {END: 0.25, 7: 0.25, 8: 0.25, 9: 0.25} for token in thirds}
    (best,) = run_search(table, beam=3, length_penalty=0)
    assert best == ((B,), pytest.approx(math.log(0.2)))


def test_length_penalty_favors_longer_captions():
    table = {START: {A: 0.55, B: 0.45}, A: {END: 1}, B: {C: 1}, C: {END: 1}}
    assert run_search(table, length_penalty=0)[0].tokens == (A,)
    assert run_search(table, length_penalty=1)[0].tokens == (B, C)


@pytest.mark.parametrize("algorithm", [{"beam": 1}, {"beam": 4}, {"sample": True}])
class TestDecodingConstraints:
    def test_caption_without_end_token_stops_at_max_length(self, algorithm):
        (hypothesis,) = run_search({START: {A: 1}, A: {A: 1}}, **algorithm)
        assert hypothesis.tokens == (A,) * 5

    def test_empty_caption_and_unknown_token_are_suppressed(self, algorithm):
        (hypothesis,) = run_search(
            {START: {END: 0.5, UNKNOWN: 0.49, A: 0.01}, A: {END: 1}}, **algorithm
        )
        assert hypothesis == ((A,), pytest.approx(math.log(0.01)))

    def test_length_limits_are_enforced(self, algorithm):
        assert {
            len(h.tokens)
            for h in run_search(GREEDY_SUBOPTIMAL, 20, min_length=7, max_length=7, **algorithm)
        } == {7}

    def test_ngrams_do_not_repeat(self, algorithm):
        for tokens, _ in run_search(
            CYCLIC, 20, no_repeat_ngram=2, min_length=4, max_length=9, **algorithm
        ):
            assert len(set(pairwise(tokens))) == len(tokens) - 1 >= 3

    def test_caption_ends_when_all_tokens_are_forbidden(self, algorithm):
        (hypothesis,) = run_search(CYCLIC, no_repeat_ngram=1, min_length=8, **algorithm)
        assert sorted(hypothesis.tokens) == [A, B, C, 7, 8, 9]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [5, 3, 2]),
        ({"temperature": 0.5}, [25, 9, 4]),
        ({"temperature": 0}, [1, 0, 0]),
        ({"top_k": 2}, [5, 3, 0]),
        ({"top_p": 0.6}, [5, 3, 0]),
        ({"top_p": 0.1}, [1, 0, 0]),
    ],
)
def test_sample_frequencies_match_distribution(options, weights):
    counts = Counter(h.tokens[0] for h in run_search(SINGLE_TOKEN, 4000, sample=True, **options))
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 4000 for token in (A, B, C)] == pytest.approx(expected, abs=0.025)


def test_diverse_beam_groups_select_different_tokens():
    assert [h.tokens for h in run_search(SINGLE_TOKEN, count=3, groups=3, diversity=5)] == [
        (A,),
        (B,),
        (C,),
    ]
    assert [h.tokens for h in run_search(SINGLE_TOKEN, count=3, groups=3, diversity=0)] == [(A,)]


@pytest.mark.parametrize(
    "options",
    [
        *({"beam": 10**6}, {"beam": 2, "count": 3}, {"beam": 4, "groups": 3}, {"bem": 2}),
        *({"top_k": 3}, {"seed": 1}, {"diversity": 2}, {"beam": 1, "length_penalty": 1}),
        *({"sample": True, "temperature": 0, "top_p": 0.5}, {"count": "many"}),
    ],
)
def test_invalid_option_raises_error_with_its_name(options):
    with pytest.raises(UsageError, match=list(options)[-1].replace("_", "-")):
        make_decoding_config(**options)
