"""The `--output` file of a caption job: resumable, and never replaced by an incomplete file."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from capcli.annotations.schema.cell_parsing import normalize_id
from capcli.dataset.records import ImageId, Record
from capcli.errors import CapcliError, format_truncated_list
from capcli.inference.predictions import Caption, Prediction
from capcli.media.archive import find_container
from capcli.media.views import list_view_paths
from capcli.outputs.journal import (
    JournalEntry,
    JournalWriter,
    compute_source_key,
    create_unfinished_job_error,
    read_journal,
)
from capcli.outputs.overwrite_guard import Outputs, is_written_by_capcli
from capcli.outputs.receipts import load_row_index, load_row_sources, save_row_index
from capcli.outputs.results_file import map_coco_ids, write_results
from capcli.outputs.results_reader import read_results
from capcli.progress import Reporter

_MIN_WRITE_INTERVAL_SECONDS = 5
_MAX_WRITE_TIME_FRACTION = 0.02


class JobOutput:
    """Collects one text per case. Cases are addressed by their index.

    Each prediction is appended to the journal at once. The file is also written while the job
    runs, but only if it is absent or contains only this job's partial results.
    """

    def __init__(
        self,
        path: Path,
        cases: Sequence[Record],
        settings: Mapping[str, Any],
        outputs: Outputs,
        reporter: Reporter,
        has_file_ids: bool,
    ) -> None:
        """`settings` determine the captions. `has_file_ids` is false for a table's own ids."""
        self._path, self._cases, self._outputs, self._reporter = path, cases, outputs, reporter
        self._job = json.dumps(settings, default=str)
        self._keys = [compute_source_key(list_view_paths(case.paths)) for case in cases]
        self._coco_ids = map_coco_ids([case.id for case in cases], path) if has_file_ids else {}
        self._previous_rows = read_results(path) if is_written_by_capcli(path) else []
        self._sources = [os.path.abspath(case.image) for case in cases]  # noqa: PTH100
        if self._previous_rows and not outputs.overwrite:
            self._check_previous_sources_included()
        self._journal = JournalWriter(path, self._job)
        self._predictions: dict[int, Prediction] = {}
        self._texts: dict[int, str] = {}
        self._resume_from_journal()
        resumed_rows = {(normalize_id(row_id), text) for row_id, text in self._list_rows()}
        self._writes_partial_results = not path.exists() or (
            bool(self._previous_rows)
            and all(
                (normalize_id(row_id), text) in resumed_rows for row_id, text in self._previous_rows
            )
        )
        self._next_write_time = time.monotonic()

    def reuse_finished_rows(self) -> None:
        """Reuse the rows that a finished job with the same settings wrote for unchanged files."""
        row_index = load_row_index(self._path, self._job) if self._previous_rows else {}
        reused_count = 0
        for index, key in enumerate(self._keys):
            if key in row_index and index not in self._predictions:
                row_number, unfamiliar, log_prob, is_cut = row_index[key]
                result = [unfamiliar, [self._previous_rows[row_number][1], log_prob, is_cut]]
                self._store_prediction(index, _deserialize_prediction(result))
                reused_count += 1
        if reused_count:
            self._reporter.note(
                f"Reusing {reused_count:,} of {len(self._cases):,} captions from {self._path}: "
                "their images, the model and the settings are unchanged."
            )

    def get_prediction(self, index: int) -> Prediction | None:
        """Return the prediction from an earlier run, if there is one."""
        return self._predictions.get(index)

    def add_row(self, index: int, text: str, prediction: Prediction | None) -> None:
        """Set a case's text. `prediction` is None if the text is from a sidecar."""
        self._texts[index] = text
        if prediction is None:
            self._predictions.pop(index, None)
        elif index not in self._predictions:
            result = _serialize_prediction(prediction)
            self._journal.add_result(self._keys[index], result, self._sources[index])
            self._predictions[index] = _deserialize_prediction(result)  # frees attention maps
            if (start_time := time.monotonic()) > self._next_write_time:
                self.write_partial_results()
                interval = (time.monotonic() - start_time) / _MAX_WRITE_TIME_FRACTION
                self._next_write_time = start_time + max(_MIN_WRITE_INTERVAL_SECONDS, interval)

    def remove_row(self, index: int) -> None:
        """Mark a case as failed, even if an earlier run has a prediction for it."""
        self._texts.pop(index, None)

    def write_partial_results(self) -> None:
        if self._writes_partial_results and self._texts:
            write_results(self._outputs, self._path, self._list_rows())

    def write_final_results(self) -> None:
        """Write the file after the last case, unless a failed case would drop an existing row."""
        rows, has_failures = self._list_rows(), len(self._texts) < len(self._cases)
        current_ids = {normalize_id(row_id) for row_id, _ in rows}
        previous_ids = (normalize_id(row_id) for row_id, _ in self._previous_rows)
        dropped_ids = [row_id for row_id in previous_ids if row_id not in current_ids]
        if dropped_ids and has_failures:
            raise CapcliError(
                f"{self._path} is unchanged, because some inputs failed and it would lose its rows "
                f"for {format_truncated_list(dropped_ids, 3)}. Fix those inputs or rename "
                f"{self._path}, and run the command again."
            )
        if not rows:
            return
        write_results(self._outputs, self._path, rows)
        sources = [self._sources[index] for index in sorted(self._texts)]
        save_row_index(self._path, self._job, self._build_row_index(), sources)
        if has_failures:
            self._journal.mark_saved()
        else:
            self._journal.delete_file()
        if dropped_ids:
            self._reporter.note(
                f"{self._path} no longer has rows for {format_truncated_list(dropped_ids, 3)}, "
                "which are not among this command's ids."
            )
        if self._coco_ids:
            self._reporter.note(
                f"The images have COCO file names, so {self._path} uses their numbers as ids."
            )

    def _check_previous_sources_included(self) -> None:
        """Raise `CapcliError` if this job would replace a job's results with a subset of them."""
        previous_sources, sources = load_row_sources(self._path), set(self._sources)
        if sources.isdisjoint(previous_sources):
            return
        omitted = [
            source
            for source in previous_sources
            if source not in sources and not _is_source_deleted(source)
        ]
        if omitted:
            raise CapcliError(
                f"{self._path} would lose its rows for {format_truncated_list(omitted, 3)}, which "
                "are not inputs of this command. Choose another --output, or add --overwrite."
            )

    def _resume_from_journal(self) -> None:
        journal = read_journal(self._path)
        unsaved_entries = journal.list_unsaved_entries()
        if not self._outputs.overwrite and (foreign := self._find_foreign_entries(unsaved_entries)):
            raise create_unfinished_job_error(self._path, foreign)
        results = {entry.key: entry.result for entry in journal.entries if entry.job == self._job}
        for index, key in enumerate(self._keys):
            if key in results:
                self._store_prediction(index, _deserialize_prediction(results[key]))
        if self._predictions:
            self._reporter.note(
                f"Resuming {self._path}: "
                f"{len(self._predictions):,} of {len(self._cases):,} cases are finished."
            )
        elif unsaved_entries and not results:
            self._reporter.note(
                f"{self._path} was started with another model, other settings or another version "
                "of capcli, so the job restarts. The file is replaced when this job finishes."
            )

    def _find_foreign_entries(self, entries: list[JournalEntry]) -> list[JournalEntry]:
        """Return the entries whose sources are not inputs of this job, except deleted files."""
        if not entries:
            return []
        keys, sources = set(self._keys), set(self._sources)
        foreign = [
            entry for entry in entries if entry.key not in keys and entry.source not in sources
        ]
        if len(foreign) == len(entries):  # another job, whose disk may be unmounted
            return foreign
        return [entry for entry in foreign if not _is_source_deleted(entry.source)]

    def _store_prediction(self, index: int, prediction: Prediction) -> None:
        self._predictions[index], self._texts[index] = prediction, prediction.best.text

    def _list_rows(self) -> list[tuple[ImageId, str]]:
        return [
            (self._coco_ids.get(row_id, row_id), self._texts[index])
            for index in sorted(self._texts)
            for row_id in (self._cases[index].id, *self._cases[index].other_ids)
        ]

    def _build_row_index(self) -> dict[str, list[Any]]:
        """Map each source key to its row number and its prediction's fields other than the text."""
        row_index, row_number = {}, 0
        for index in sorted(self._texts):
            if prediction := self._predictions.get(index):
                best = prediction.best
                fields = [row_number, prediction.unfamiliar, best.log_prob, best.is_cut]
                row_index[self._keys[index]] = fields
            row_number += 1 + len(self._cases[index].other_ids)
        return row_index


def _is_source_deleted(source: str | None) -> bool:
    if source is None:
        return False
    return not os.path.exists(find_container(Path(source)) or source)  # noqa: PTH110


def _serialize_prediction(prediction: Prediction) -> list[Any]:
    return [
        prediction.unfamiliar,
        *([caption.text, caption.log_prob, caption.is_cut] for caption in prediction.captions),
    ]


def _deserialize_prediction(result: list[Any]) -> Prediction:
    unfamiliar, *fields = result
    captions = [Caption(text, log_prob, is_cut=is_cut) for text, log_prob, is_cut in fields]
    return Prediction((), captions, unfamiliar=unfamiliar)
