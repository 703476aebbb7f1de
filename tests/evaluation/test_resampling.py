"""Confidence intervals, paired tests and the permutation test treat a group as one sample."""

import math
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from scenes import write_table

import capcli
from capcli.dataset.records import Record, View
from capcli.evaluation.answers import AnswerScorer
from capcli.evaluation.blind_baseline import compare_with_blind_baseline
from capcli.evaluation.captions import CaptionScorer
from capcli.progress import SILENT
from capcli.report.tables import format_summary

COLORS = ["red", "green", "blue", "yellow", "purple", "orange", "black", "white"]


def score_table(tmp_path, header, rows, **options):
    """Score a table whose last columns are the reference and the prediction."""
    return capcli.score(write_table(tmp_path / "table.csv", [header, *rows]), **options)


def get_width(interval):
    return interval[1] - interval[0]


def test_intervals_and_p_values_are_invariant_to_repeating_patients(tmp_path):
    def score_repeated(repeat_count):
        rows = [
            (f"{patient}-{i}.jpg", f"P{patient}", f"site{patient % 2}", "clear lungs", prediction)
            for patient, prediction in enumerate(["clear lungs", "clear", "mass"] * 20)
            for i in range(repeat_count)
        ]
        other = {row[0]: "mass" if int(row[1][1:]) < 9 else row[-1] for row in rows}
        header = "image", "patient_id", "site", "reference", "prediction"
        return score_table(tmp_path, header, rows, metrics=["rouge"], by="site", against=other)

    single, repeated = score_repeated(1), score_repeated(6)
    assert (repeated.images, repeated.groups) == (360, 60)
    assert repeated.intervals["ROUGE-L"] == pytest.approx(single.intervals["ROUGE-L"])
    for site, part in single.by.parts.items():
        actual = repeated.by.parts[site].intervals["ROUGE-L"]
        assert actual == pytest.approx(part.intervals["ROUGE-L"])
    expected, actual = (r.comparisons[0].differences["ROUGE-L"] for r in (single, repeated))
    assert actual.interval == pytest.approx(expected.interval)
    assert actual.p_value == pytest.approx(expected.p_value, abs=0.003)


def test_answer_intervals_resample_patients(tmp_path):
    rows = [
        (f"{patient}-{i}.jpg", f"P{patient}", "Is it normal?", "yes", ("yes", "no")[patient % 2])
        for patient in range(100)
        for i in range(6)
    ]
    result = score_table(
        tmp_path, ("image", "patient_id", "question", "answer", "prediction"), rows
    )
    binomial_width = 2 * 1.96 * 100 * math.sqrt(0.25 / 100)
    assert get_width(result.intervals["accuracy"]) == pytest.approx(binomial_width, rel=0.12)


def test_interval_on_few_groups_matches_students_t():
    predictions = [" ".join(COLORS[:n] + ["x"] * (8 - n)) for n in (3, 4, 4, 5, 3, 5)]
    measurement = CaptionScorer([[" ".join(COLORS)]] * 6, ["rouge"]).measure(predictions)
    standard_error = measurement.compute_example_scores()["ROUGE-L"].std(ddof=1) / math.sqrt(6)
    expected_width = 2 * 2.571 * standard_error  # the 97.5% quantile for 5 degrees of freedom
    assert get_width(measurement.compute_intervals()["ROUGE-L"]) == pytest.approx(
        expected_width, rel=0.1
    )


def test_three_groups_cannot_give_a_significant_gain():
    scorer = CaptionScorer([["yes"]] * 90, ["rouge"], groups=np.arange(90) % 3)
    gain = scorer.measure(["yes"] * 90).compare(scorer.measure(["no"] * 90))["ROUGE-L"]
    assert (gain.difference, gain.p_value) == (pytest.approx(100), 0.25)


def test_permutation_test_matches_exhaustive_enumeration():
    references = [f"a {color} {shape}" for color in COLORS[:3] for shape in ("ring", "star")]
    predictions = ["a red ring", "a blue star", "a green star", "a star", "a red ring", "a blue"]
    scorer = CaptionScorer([[text] for text in references], ["rouge"])
    pair_scores = np.array(
        [scorer.measure([text] * 6).compute_example_scores()["ROUGE-L"] for text in predictions]
    )
    null_scores = np.array([pair_scores[p, range(6)].mean() for p in permutations(range(6))])
    result = capcli.score(predictions, references, metrics=["rouge"])
    expected_p_value = (null_scores >= result.scores["ROUGE-L"] - 1e-9).mean()
    assert 0.02 < expected_p_value < 0.5
    assert result.permutation.p_value == pytest.approx(expected_p_value, abs=0.03)
    expected_score = pair_scores[~np.eye(6, dtype=bool)].mean()
    assert result.permutation.scores["ROUGE-L"] == pytest.approx(expected_score)


def test_permutation_test_controls_type_i_error_on_repeated_patients():
    generator, groups = np.random.default_rng(0), np.repeat(np.arange(16), 6)
    rejection_count = 0
    for _ in range(40):
        references, predictions = generator.choice(COLORS[:3], (2, 16))[:, groups].tolist()
        scorer = CaptionScorer([[text] for text in references], ["rouge"], groups=groups)
        rejection_count += scorer.evaluate_texts(predictions, [])[0].permutation.uses_image
    assert rejection_count <= 4


def test_varied_outputs_that_ignore_the_image_do_not_beat_the_blind_baseline():
    generator = np.random.default_rng(0)
    references, random_texts = (
        [f"the slide shows a {color} tumor" for color in generator.choice(COLORS, 200)]
        for _ in range(2)
    )
    scorer = CaptionScorer([[text] for text in references])
    for predictions, expected in ((random_texts, False), (references, True)):
        evaluation, measurement = scorer.evaluate_texts(predictions, [])
        uses_image = evaluation.permutation.uses_image
        blind = compare_with_blind_baseline(scorer, measurement, "the slide", uses_image, SILENT)
        assert all(gain.p_value < 0.01 for gain in blind.differences.values())
        assert uses_image is blind.beaten is expected
        assert format_summary(evaluation)["Uses the image"].startswith("yes") is expected


def test_constant_output_has_p_value_one():
    result = capcli.score(["a red ring"] * 8, [f"a {color} ring" for color in COLORS])
    assert result.permutation.p_value == 1
    assert result.permutation.scores == pytest.approx(result.scores)


@pytest.mark.parametrize("reads_image", [False, True])
def test_answers_are_permuted_within_a_question(tmp_path, reads_image):
    rows = []
    for i in range(24):
        color, count = COLORS[i % 4], str(i % 3)
        rows.append((f"{i}.jpg", "Which color?", color, color if reads_image else "red"))
        rows.append((f"{i}.jpg", "How many?", count, count if reads_image else "2"))
        rows.append((f"{i}.jpg", f"Is this image {i}?", "yes", "yes"))
    result = score_table(tmp_path, ("image", "question", "answer", "prediction"), rows)
    assert (result.permutation.uses_image, result.permutation.example_count) == (reads_image, 48)


def test_permutation_test_controls_type_i_error_on_correlated_questions():
    generator, rejection_count = np.random.default_rng(0), 0
    for _ in range(60):
        references, predictions = generator.choice(COLORS[:3], (2, 40)).tolist()
        records = [
            Record(
                0, (View(Path(), str(image)),), None, (references[image],), question=str(question)
            )
            for image in range(40)
            for question in generator.choice(14, 10, replace=False)
        ]
        evaluation, _ = AnswerScorer(records).evaluate_texts(
            np.repeat(predictions, 10).tolist(), []
        )
        rejection_count += evaluation.permutation.uses_image
    assert rejection_count <= 6


def test_terminal_report_json_and_python_agree(cli, tmp_path):
    rows = [(f"{color}.jpg", f"a {color} ring", f"a {color} ring") for color in COLORS]
    expected = score_table(tmp_path, ("image", "reference", "prediction"), rows).permutation
    command = "evaluate", "--predictions", "table.csv"
    result = cli(*command, "--json").json()
    assert "against" not in result
    assert result["permutation"]["scores"] == expected.scores
    assert result["permutation"]["p_value"] == expected.p_value == 0.001
    verdict = "yes, by the permutation test (p = 0.001)"
    assert verdict in cli(*command, "--report", "report.html").out
    assert verdict in (tmp_path / "report.html").read_text()


def test_one_group_has_no_interval_and_no_test(cli, tmp_path):
    rows = [(f"{color}.jpg", "P1", f"a {color} ring", f"a {color} ring") for color in COLORS]
    write_table(tmp_path / "table.csv", [("image", "patient_id", "reference", "prediction"), *rows])
    command = "evaluate", "--predictions", "table.csv", "--json"
    result = cli(*command)
    assert (result.json()["intervals"], result.json()["permutation"]) == ({}, None)
    assert "at least two groups" in result.err
