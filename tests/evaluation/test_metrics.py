import json
import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.bleu_score import corpus_bleu
from oracle import compute_coco_scores, needs_java, tokenize_with_coco
from pycocoevalcap.meteor.meteor import Meteor

from capcli.errors import CapcliError
from capcli.evaluation.captions import CaptionScorer
from capcli.evaluation.metrics import CiderD
from capcli.evaluation.metrics.corpus import Candidates, References
from capcli.evaluation.metrics.diversity import compute_diversity

words = st.sampled_from(["a", "dog", "cat", "runs", "on"])
sentences = st.lists(words, min_size=1, max_size=12).map(" ".join)
images = st.tuples(sentences | st.just(""), st.lists(sentences, min_size=1, max_size=4))

CAPTIONS = ["a dog is running on the grass", "two kids play at the beach", "a red car"]
REFERENCES = [
    ["a brown dog runs on the green grass", "the puppy is running through a field"],
    ["two children are playing at the beach today", "some kids play in the sand"],
    ["a red car", "an automobile parked by the road"],
]


@given(st.lists(images, min_size=2, max_size=8))
def test_corpus_and_per_image_scores_match_pycocoevalcap(corpus):
    captions, references = zip(*corpus, strict=True)
    measurement = CaptionScorer(references).measure(captions)
    for name, (expected_total, expected_per_image) in compute_coco_scores(
        captions, references
    ).items():
        assert measurement.compute_scores()[name] / 100 == pytest.approx(expected_total, abs=1e-9)
        assert measurement.compute_example_scores()[name] / 100 == pytest.approx(
            expected_per_image, abs=1e-9
        )


@needs_java
def test_scores_match_pycocoevalcap_on_real_captions(real_data):
    captions_by_image = defaultdict(list)
    for entry in json.loads((real_data / "text/coco_captions_val2017.json").read_bytes())[
        "annotations"
    ]:
        captions_by_image[entry["image_id"]].append(entry["caption"])
    texts = list(captions_by_image.values())[:1000]
    scores = (
        CaptionScorer([image_texts[1:] for image_texts in texts])
        .measure([image_texts[0] for image_texts in texts])
        .compute_scores()
    )
    tokens = tokenize_with_coco(texts)
    expected = compute_coco_scores(
        [image_texts[0] for image_texts in tokens], [image_texts[1:] for image_texts in tokens]
    )
    assert scores == pytest.approx(
        {name: 100 * score for name, (score, _) in expected.items()}, abs=0.01
    )


def test_bleu_matches_nltk():
    references = [[text.split() for text in texts] for texts in REFERENCES[:2]]
    expected = corpus_bleu(references, [text.split() for text in CAPTIONS[:2]], (0.5, 0.5))
    assert CaptionScorer(REFERENCES[:2]).measure(CAPTIONS[:2]).compute_scores()[
        "BLEU-2"
    ] == pytest.approx(100 * expected)


def test_bleu_nobp_omits_brevity_penalty():
    scores = (
        CaptionScorer([["a dog runs on grass"]], ["bleu", "bleu-nobp"])
        .measure(["a dog"])
        .compute_scores()
    )
    assert scores["BLEU-2-noBP"] == pytest.approx(100)
    assert scores["BLEU-2"] == pytest.approx(100 * math.exp(1 - 5 / 2))


@needs_java
def test_meteor_matches_pycocoevalcap():
    measurement = CaptionScorer(REFERENCES, ["meteor"]).measure(CAPTIONS)
    expected_total, expected_per_image = Meteor().compute_score(
        dict(enumerate(REFERENCES)), {i: [c] for i, c in enumerate(CAPTIONS)}
    )
    assert measurement.compute_scores()["METEOR"] == pytest.approx(100 * expected_total)
    assert measurement.compute_example_scores()["METEOR"] / 100 == pytest.approx(expected_per_image)


def test_meteor_without_java_raises_with_install_hint(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CapcliError, match=r"Java and the meteor extra"):
        CaptionScorer(REFERENCES, ["meteor"])


def test_cider_is_undefined_on_one_image():
    assert CaptionScorer(REFERENCES[:1]).measure(CAPTIONS[:1]).compute_scores()["CIDEr-D"] is None


def test_cider_statistics_are_batch_invariant():
    references = References([[[1, 2, 3], [1, 4]], [[5, 6], [1, 6, 7]], [[8]]])
    samples, image_indices = [[1, 2], [1, 2], [6, 7], [4], []], np.array([0, 0, 1, 0, 2])
    metric = CiderD(references)
    individual_statistics = [
        metric.compute_statistics(Candidates([sample], image_indices[[i]], references))[0]
        for i, sample in enumerate(samples)
    ]
    assert metric.compute_statistics(
        Candidates(samples, image_indices, references)
    ) == pytest.approx(np.array(individual_statistics))
    assert individual_statistics[0][0] > 0


def test_unspaced_text_is_scored_by_characters():
    scorer = CaptionScorer([["一只狗在跑。"], ["两只猫"]])
    assert scorer.tokenizer == "mixed"
    assert scorer.measure(["一只猫在跑", "两只猫!"]).compute_scores()["BLEU-1"] == pytest.approx(
        100 * 7 / 8
    )
    korean_measurement = CaptionScorer([["개가 뛴다."]], tokenizer="char").measure(["개는 뛴다"])
    assert korean_measurement.compute_scores()["BLEU-1"] == pytest.approx(75)


def test_confidence_interval_matches_binomial_interval():
    measurement = CaptionScorer([["yes"]] * 400, ["rouge"]).measure(["yes", "no"] * 200)
    assert measurement.compute_intervals()["ROUGE-L"] == pytest.approx(
        (50 - 4.9, 50 + 4.9), abs=0.6
    )


def test_paired_test_detects_consistent_gain_but_not_noise():
    scorer = CaptionScorer([["yes"]] * 400, ["rouge"])
    baseline = scorer.measure(["yes"] * 200 + ["no"] * 200)
    gain = scorer.measure(["yes"] * 212 + ["no"] * 188).compare(baseline)["ROUGE-L"]
    noise = scorer.measure(["no"] * 188 + ["yes"] * 212).compare(baseline)["ROUGE-L"]
    assert gain.difference == pytest.approx(3) == noise.difference
    assert gain.p_value < 0.01 < 0.3 < noise.p_value
    assert baseline.compare(baseline)["ROUGE-L"].p_value == 1


def test_diversity_statistics_match_expected_values():
    assert compute_diversity(
        ["a dog", "a dog", "a red cat", "cat"], str.split, ["cat", "bird"]
    ) == {
        "distinct_share": 0.75,
        "copied_share": 0.25,
        "words_used": 4,
        "mean_length": 2,
    }


@needs_java
@pytest.mark.parametrize(
    "text",
    [
        "개가 풀밭에서 뛰고 있다.",
        "一只狗在草地上跑。",
        "Собака бежит по траве.",
        "Ein brauner Hund läuft über eine grüne Wiese.",
        "Un perro marrón corre por la playa con una pelota.",
        "Un homme avec un chapeau marche dans la rue.",
        "Seekor anjing berlari di pantai.",
    ],
)
def test_meteor_rejects_non_english_references(text):
    with pytest.raises(CapcliError, match="METEOR supports only English"):
        CaptionScorer([[text]], ["meteor"])


@needs_java
@pytest.mark.parametrize(
    "text",
    [
        "dog, grass, ball, outdoors",
        "Two men are sitting at a café.",
        "No pleural effusion or pneumothorax. The cardiomediastinal silhouette is normal.",
        "Invasive ductal carcinoma, grade 2, with nuclei of 12 µm.",
    ],
)
def test_meteor_accepts_tags_and_medical_english(text):
    assert CaptionScorer([[text]], ["meteor"]).image_count == 1
