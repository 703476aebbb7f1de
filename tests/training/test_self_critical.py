import itertools
import json
from collections import Counter

import pytest
import torch
from oracle import compute_coco_scores
from toy_models import build_toy_decoder, make_inputs

from capcli import Reporter, train
from capcli.config.model import DECODERS
from capcli.inference.search.sampling import sample_sequences
from capcli.models.inputs import PaddedCaptions
from capcli.models.tensor_file import read_tensors
from capcli.progress import SILENT
from capcli.text.vocabulary import WordVocabulary
from capcli.text.vocabulary_builder import learn_vocabulary
from capcli.training.loader import Batch
from capcli.training.objectives.self_critical import TEMPERATURE, SelfCritical

VOCABULARY = WordVocabulary(tokens=("a", "b", "c"))
REFERENCES = [["a b", "a b c"], ["c c", "c a"], ["b"]]


def create_objective(decoder, max_length):
    return SelfCritical(decoder, VOCABULARY, REFERENCES, max_length)


@pytest.mark.parametrize("subwords", [False, True])
def test_reward_matches_coco_caption_cider_with_end_token(subwords):
    references = [["Red kites fly.", "A red kite"], ["Grey cats nap", "cats"], ["A blue van."]]
    samples = ["red kites", "Cats.", "a van"]
    vocabulary = learn_vocabulary(samples, "subword" if subwords else "word", None, SILENT)

    def append_end_token(texts):
        return [f"{text.lower().rstrip('.')} END" for text in texts]

    _, expected = compute_coco_scores(
        append_end_token(samples), list(map(append_end_token, references))
    )["CIDEr-D"]
    objective = SelfCritical(build_toy_decoder("soft"), vocabulary, references, 3)
    rewards = objective.compute_rewards([[vocabulary.encode(samples[i])] for i in (2, 0)], [2, 0])
    assert rewards[:, 0].tolist() == pytest.approx(expected[[2, 0]])


def test_log_probs_match_the_sampling_distribution():
    objective = create_objective(build_toy_decoder("soft"), 2)
    inputs = make_inputs(objective.decoder, 1)
    all_captions = [c for n in (1, 2) for c in itertools.product((4, 5, 6), repeat=n)]
    probabilities = (
        objective.compute_log_probs(inputs, PaddedCaptions.from_tokens([all_captions], "cpu"))[0]
        .exp()
        .tolist()
    )
    with torch.no_grad():
        sample_counts = Counter(
            hypothesis.tokens
            for hypothesis in sample_sequences(
                objective.decoder, inputs, objective.constraints, 8000, TEMPERATURE
            )[0]
        )
    assert sum(probabilities) == pytest.approx(1)
    assert [sample_counts[caption] / 8000 for caption in all_captions] == pytest.approx(
        probabilities, abs=0.02
    )


@pytest.mark.parametrize("name", DECODERS)
def test_training_increases_the_reward_for_every_decoder(name):
    objective = create_objective(build_toy_decoder(name, weight_scale=1), 3)
    batch = Batch(make_inputs(objective.decoder, 3), None, 3, [0, 1, 2])
    optimizer, rewards = torch.optim.Adam(objective.parameters(), 0.003), []
    for _ in range(40):
        loss, reward = objective(batch, 0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rewards.append(reward)
    assert sum(rewards[-5:]) > 1.5 * sum(rewards[:5])


def test_resumed_scst_warm_start_matches_uninterrupted_run(cli, workspace):
    class InterruptAfterFirstEpoch(Reporter):
        def epoch(self, entry):
            raise KeyboardInterrupt

    uninterrupted = cli(
        "train", "--from", "soft", "--objective", "scst", "--epochs", 2, "--json"
    ).json()
    assert uninterrupted["run"] == "scenes-scst" and uninterrupted["best"]["BLEU-1"] > 90
    with pytest.raises(KeyboardInterrupt):
        train(
            name="interrupted",
            start_from="soft",
            objective="scst",
            epochs=2,
            reporter=InterruptAfterFirstEpoch(),
        )
    resumed = cli("train", "--resume", "--json").json()
    weights = (
        read_tensors(workspace / f"runs/{result['run']}/state.safetensors", "state")[1]
        for result in (uninterrupted, resumed)
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (
        json.loads((workspace / "runs/interrupted/history.jsonl").read_text().splitlines()[-1])[
            "reward"
        ]
        > 100
    )


def test_resume_at_the_scst_phase_boundary_matches_uninterrupted_run(cli, workspace):
    class InterruptAtPhaseBoundary(Reporter):
        def epoch(self, entry):
            if entry["epoch"] == 2:
                raise KeyboardInterrupt

    settings = {"width": 16, "epochs": 3, "scst_epochs": 1, "word_loss": 1}
    train(name="uninterrupted", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(name="interrupted", reporter=InterruptAtPhaseBoundary(), **settings)
    cli("train", "--resume")
    weights = (
        read_tensors(workspace / f"runs/{name}/state.safetensors", "state")[1]
        for name in ("uninterrupted", "interrupted")
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    lines = (workspace / "runs/interrupted/history.jsonl").read_text().splitlines()
    assert [json.loads(line).keys() & {"loss", "reward"} for line in lines] == [
        {"loss"},
        {"loss"},
        {"reward"},
    ]
    assert "must be less than" in cli("train", "--epochs", 2, "--scst-epochs", 2, status=2).err


def test_invalid_warm_start_options_are_rejected(cli, workspace):
    assert "--from" in cli("train", "--objective", "scst", status=2).err
    assert "--width (64, not 32)" in cli("train", "--from", "soft", "--width", 32, status=1).err
    cli("train", "--from", "soft", "--name", "soft", "--overwrite", status=2)
    assert (workspace / "runs/soft/model.safetensors").exists()
