"""Model-free caption baselines: leave-one-out references and nearest-neighbor retrieval."""

from collections.abc import Callable, Sequence

import numpy as np

from capcli.dataset.records import Record
from capcli.evaluation.bootstrap import Scores
from capcli.evaluation.captions import CaptionScorer
from capcli.media.bags import Features
from capcli.progress import Reporter

_MAX_NEIGHBORS = 20
_QUERY_BATCH_SIZE = 256


def score_leave_one_out(
    scorer: CaptionScorer, captions: Sequence[str], reporter: Reporter
) -> dict[str, Scores]:
    """Score each held-out reference, and `captions`, against the remaining references."""
    eligible_indices = [i for i, texts in enumerate(scorer.references) if len(texts) > 1]
    if len(eligible_indices) < 2:
        reporter.note(
            "The leave-one-out baseline needs at least two images with two or more references."
        )
        return {}
    references = [list(scorer.references[i]) for i in eligible_indices]
    reference_scores, system_scores = [], []
    for fold in range(min(5, max(map(len, references)))):
        remaining_references = [texts.copy() for texts in references]
        held_out = [texts.pop(fold % len(texts)) for texts in remaining_references]
        fold_scorer = CaptionScorer(remaining_references, scorer.metrics, scorer.tokenizer)
        reference_scores.append(fold_scorer.measure(held_out).compute_scores())
        system_scores.append(
            fold_scorer.measure([captions[i] for i in eligible_indices]).compute_scores()
        )
    return {
        "reference vs others": _average_scores(reference_scores),
        "system vs same others": _average_scores(system_scores),
    }


def retrieve_nearest_neighbor_captions(
    queries: Sequence[Record],
    training: Sequence[Record],
    read_features: Callable[[Record], list[Features]],
    tokenize: Callable[[str], list[str]],
) -> list[str]:
    """Return the consensus caption of each query's nearest training images.

    Similarity is the cosine of mean-pooled features, centered on the training mean.
    """
    train_vectors, query_vectors = (
        _pool_features(training, read_features),
        _pool_features(queries, read_features),
    )
    center = train_vectors.mean(0)
    train_vectors -= center
    train_vectors /= np.linalg.norm(train_vectors, axis=1, keepdims=True).clip(1e-9)
    neighbor_count = min(_MAX_NEIGHBORS, max(1, len(training) // 50))
    captions = []
    for start in range(0, len(query_vectors), _QUERY_BATCH_SIZE):
        distances = (center - query_vectors[start : start + _QUERY_BATCH_SIZE]) @ train_vectors.T
        for neighbor_indices in np.argpartition(distances, neighbor_count - 1)[:, :neighbor_count]:
            texts = [
                text for index in sorted(neighbor_indices) for text in training[index].captions
            ]
            captions.append(_select_consensus_caption(texts, tokenize))
    return captions


def _average_scores(fold_scores: Sequence[Scores]) -> Scores:
    return {
        name: float(np.mean([scores[name] or 0 for scores in fold_scores]))
        for name in fold_scores[0]
    }


def _pool_features(
    records: Sequence[Record], read_features: Callable[[Record], list[Features]]
) -> np.ndarray:
    """Return the mean feature row of each record over all its views, as (records, D)."""
    cases = (np.concatenate([view.rows for view in read_features(record)]) for record in records)
    return np.stack([rows.mean(0, dtype=np.float32) for rows in cases])


def _select_consensus_caption(texts: list[str], tokenize: Callable[[str], list[str]]) -> str:
    """Return the text with the largest total word overlap with all of `texts`."""
    word_sets = [set(tokenize(text)) for text in texts]
    vocabulary = sorted(set().union(*word_sets))
    incidence = np.array(
        [[word in word_set for word in vocabulary] for word_set in word_sets], np.float32
    )
    sizes = incidence.sum(1)
    # The overlap is half of Dice's coefficient.
    overlap = incidence @ incidence.T / (sizes[:, None] + sizes).clip(1)
    return texts[int(overlap.sum(1).argmax())]
