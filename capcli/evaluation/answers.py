"""Answer accuracy, overall and by question type."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from capcli.config.evaluation import CaptionMetricOptions
from capcli.dataset.duplicates import label_connected_records
from capcli.dataset.records import Record
from capcli.evaluation.bootstrap import Measurement
from capcli.evaluation.metrics.accuracy import normalize_answer, score_answer
from capcli.evaluation.result import QuestionSubset
from capcli.evaluation.scorer import Scorer
from capcli.progress import Reporter

_QUESTION_WORDS = re.compile(
    r"\b(how many|what colou?r|what|which|where|who|whose|when|why|how)\b", re.IGNORECASE
)
_YES_NO_QUESTION = re.compile(
    r"(is|are|was|were|do|does|did|can|could|has|have|will|would)\b", re.I
)


class AnswerScorer(Scorer):
    """Scores answers. Each statistics row is (accuracy of the answer, 1).

    Questions about the same image belong to the same group.
    """

    max_score = 1.0

    def __init__(self, records: Sequence[Record]) -> None:
        self._records, self._groups = records, label_connected_records(records)
        self.image_count = len({record.key for record in records})

    @classmethod
    def from_records(cls, records: Sequence[Record], options: CaptionMetricOptions) -> Self:
        return cls(records)

    def measure(self, texts: Sequence[str], indices: np.ndarray | None = None) -> Measurement:
        if indices is None:
            indices = np.arange(len(self._records))
        records = [self._records[index] for index in indices.tolist()]
        accuracies = list(map(score_answer, texts, records, strict=True))
        statistics = np.column_stack([accuracies, np.ones(len(accuracies))])
        return Measurement({self: statistics}, self._groups[indices])

    def get_strata(self) -> Sequence[Hashable]:
        """Stratify by question, so that a model that ignores the image cannot pass the test."""
        return [
            (record.question.casefold().rstrip("?？. "), frozenset(record.choices))
            for record in self._records
        ]

    def compute_scores(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        return {"accuracy": totals[..., 0] / totals[..., 1]}

    def get_signature_parts(self) -> list[str]:
        return [f"questions:{len(self._records)}"]

    def compute_task_fields(
        self,
        texts: Sequence[str],
        reporter: Reporter,
        training: Sequence[Record],
        is_training_dataset: bool,
    ) -> dict[str, Any]:
        baseline = self.measure(
            predict_most_frequent_answers(training or self._records, self._records)
        )
        accuracies, baseline_accuracies = (
            measurement.compute_example_scores()["accuracy"]
            for measurement in (self.measure(texts), baseline)
        )
        return {
            "questions": len(self._records),
            "baselines": {"most frequent answer": baseline.compute_scores()},
            "subsets": {
                name: QuestionSubset(
                    len(indices),
                    float(accuracies[indices].mean()),
                    float(baseline_accuracies[indices].mean()),
                )
                for name, indices in _group_into_subsets(self._records).items()
            },
        }


def classify_question(question: str) -> str:
    if _YES_NO_QUESTION.match(question):
        return "yes or no"
    match = _QUESTION_WORDS.search(question)
    return match[1].lower().replace("colour", "color") if match else "other"


def predict_most_frequent_answers(
    training: Iterable[Record], records: Iterable[Record]
) -> list[str]:
    """Predict the most frequent training answer, restricted to a record's choices if it has any."""
    answers = [answer for record in training for answer in record.captions]
    counts = Counter(map(normalize_answer, answers))

    def select_most_frequent(texts: Iterable[str]) -> str:
        return max(texts, key=lambda text: counts[normalize_answer(text)])

    most_frequent_answer = select_most_frequent(dict.fromkeys(answers))
    return [
        select_most_frequent(record.choices) if record.choices else most_frequent_answer
        for record in records
    ]


def _group_into_subsets(records: Sequence[Record]) -> dict[str, list[int]]:
    """Return record indices by question type, largest first, then those with a non-list answer."""
    indices_by_type = defaultdict(list)
    for i, record in enumerate(records):
        indices_by_type[classify_question(record.question)].append(i)
    subsets = dict(sorted(indices_by_type.items(), key=lambda entry: -len(entry[1])))
    single_answer_indices = [
        i for i, record in enumerate(records) if len(normalize_answer(record.captions[0])) == 1
    ]
    return subsets | (
        {"single answer": single_answer_indices}
        if 0 < len(single_answer_indices) < len(records)
        else {}
    )
