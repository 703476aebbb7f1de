"""Simulates the coverage of confidence intervals and the error rates of the significance tests.

    python benchmarks/calibration.py [TRIAL_COUNT]

The examples of one group share their reference and their prediction, which is the worst case.
"""

import sys
from math import comb
from pathlib import Path

import numpy as np

from capcli.dataset.records import Record, View
from capcli.evaluation.answers import AnswerScorer
from capcli.evaluation.bootstrap import SIGNIFICANCE_LEVEL
from capcli.evaluation.captions import CaptionScorer

WORDS = np.array(["red", "green", "blue", "yellow", "purple", "orange", "black", "white"])
TEXT_LENGTH = 4
QUESTION_COUNT, QUESTIONS_PER_GROUP = 20, 5


def simulate_trial(group_count: int, generator: np.random.Generator) -> list[bool]:
    """Score random texts, and return whether each interval covers and each test rejects."""
    groups = np.repeat(np.arange(group_count), generator.integers(1, 7, group_count))

    def sample_texts() -> list[str]:
        words = generator.choice(WORDS, (group_count, TEXT_LENGTH))
        return [" ".join(words[group]) for group in groups]

    references = [[text] for text in sample_texts()]
    scorer = CaptionScorer(references, groups=groups)
    evaluation, _ = scorer.evaluate_texts(sample_texts(), [], [("other", sample_texts())])
    low, high = evaluation.intervals["BLEU-1"]
    p_value = evaluation.comparisons[0].differences["BLEU-1"].p_value

    truths, guesses = generator.choice(WORDS[:3], (2, group_count)).tolist()
    records = [
        Record(0, (View(Path(), str(group)),), None, (truths[group],), question=str(question))
        for group in range(group_count)
        for question in generator.choice(QUESTION_COUNT, QUESTIONS_PER_GROUP, replace=False)
    ]
    answers = [guess for guess in guesses for _ in range(QUESTIONS_PER_GROUP)]
    tests = evaluation.permutation, AnswerScorer(records).evaluate_texts(answers, [])[0].permutation
    return [
        low <= EXPECTED_BLEU_1 <= high,
        p_value < SIGNIFICANCE_LEVEL,
        *(test is not None and test.uses_image for test in tests),
    ]


def compute_expected_bleu_1() -> float:
    """Return the expected unigram precision of one random text against another, times 100."""
    probability = 1 / len(WORDS)
    counts = np.arange(TEXT_LENGTH + 1)
    pmf = np.array([comb(TEXT_LENGTH, k) for k in counts]) * probability**counts
    pmf *= (1 - probability) ** (TEXT_LENGTH - counts)
    return 100 * len(WORDS) * float(pmf @ np.minimum.outer(counts, counts) @ pmf) / TEXT_LENGTH


EXPECTED_BLEU_1 = compute_expected_bleu_1()


def main(trial_count: int = 400) -> None:
    generator = np.random.default_rng(0)
    print("groups  coverage  paired test  permutation, captions  permutation, answers")
    for group_count in (10, 30, 100):
        rates = np.mean([simulate_trial(group_count, generator) for _ in range(trial_count)], 0)
        print("{:6}  {:8.1%}  {:11.1%}  {:21.1%}  {:20.1%}".format(group_count, *rates), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
