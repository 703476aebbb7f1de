"""METEOR 1.5 for English (Denkowski and Lavie 2014). Its authors' Java program aligns the words."""

import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from capcli.errors import CapcliError
from capcli.evaluation.metrics.base import Metric
from capcli.evaluation.metrics.corpus import Candidates, References
from capcli.evaluation.metrics.english import check_english

_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])  # exact, stem, synonym, paraphrase

# Columns of the Java program's statistics. Each pair is (candidate, reference).
_LENGTHS, _FUNCTION_WORDS, _STAGES = slice(0, 2), slice(2, 4), slice(4, 20)
_CHUNKS, _MATCHED = 20, slice(21, 23)


class Meteor(Metric):
    def __init__(self, references: References) -> None:
        super().__init__(references)
        package, java = find_spec("pycocoevalcap"), shutil.which("java")
        if not (package and package.submodule_search_locations and java):
            raise CapcliError('METEOR needs Java and the meteor extra: pip install ".[meteor]"')
        jar = Path(next(iter(package.submodule_search_locations)), "meteor", "meteor-1.5.jar")
        check_english(references, jar)
        self._command = [java, "-Xmx2G", "-Dfile.encoding=UTF-8", "-jar", str(jar)]
        self._command += ["-", "-", "-stdio", "-l", "en", "-norm"]

    def compute_statistics(self, candidates: Candidates) -> np.ndarray:
        references = self.references
        words_by_id = {i: word.replace("|||", "") for word, i in references.ids.items()}
        lines = []
        for index, image in enumerate(candidates.images):
            reference_indices = references.first_indices[image] + np.arange(
                references.counts[image]
            )
            sentences = [*(references[i] for i in reference_indices), candidates[index]]
            texts = (" ".join(words_by_id[token] for token in tokens) for tokens in sentences)
            lines.append(f"SCORE ||| {' ||| '.join(texts)}\n")
        result = subprocess.run(
            self._command, input="".join(lines), capture_output=True, encoding="utf-8", check=False
        )
        if result.returncode or len(result.stdout.splitlines()) != len(lines):
            raise CapcliError(f"METEOR's Java program failed: {result.stderr.strip()[:300]}")
        rows = np.loadtxt(result.stdout.splitlines(), ndmin=2)
        # A perfect match is not fragmented, although it is one chunk.
        is_perfect = (rows[:, _MATCHED] == rows[:, _LENGTHS]).all(1) & (rows[:, _CHUNKS] == 1)
        rows[is_perfect, _CHUNKS] = 0
        return rows

    def compute_scores(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        # (..., stage, content or function word, candidate or reference)
        stages = totals[..., _STAGES].reshape(*totals.shape[:-1], 4, 2, 2)
        matched = np.einsum("...swc,s,w->...c", stages, _STAGE_WEIGHTS, [_DELTA, 1 - _DELTA])
        function_word_counts = totals[..., _FUNCTION_WORDS]
        lengths = (
            _DELTA * (totals[..., _LENGTHS] - function_word_counts)
            + (1 - _DELTA) * function_word_counts
        )
        precision, recall = np.moveaxis(matched / lengths.clip(1e-12), -1, 0)
        f_mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall).clip(1e-12)
        fragmentation = totals[..., _CHUNKS] / totals[..., _MATCHED].mean(-1).clip(1e-12)
        return {"METEOR": f_mean * (1 - _GAMMA * fragmentation**_BETA)}
