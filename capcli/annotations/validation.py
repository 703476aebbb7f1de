"""Validation of the records of every reader. Everything that is excluded is reported."""

from collections.abc import Sequence
from dataclasses import replace

from capcli.annotations.rows import get_unique_id_advice
from capcli.annotations.schema.cell_parsing import normalize_id
from capcli.annotations.source import Source
from capcli.config.task import QUESTIONS, Task
from capcli.dataset.records import VQA_ANNOTATORS, Record, Skipped, is_caption, is_missing
from capcli.errors import CapcliError, format_truncated_list
from capcli.limits import MAX_CAPTION_TOKENS
from capcli.text.vocabulary import UNKNOWN, Vocabulary


def filter_usable_labels(records: list[Record], source: Source, task: Task) -> list[Record]:
    """Remove unusable labels, and skip the records that are left with none.

    Unlabeled records in the test split or with no split are kept, since they can be captioned for a
    submission.
    """
    kept, dropped_labels = [], []
    noun, get_labels = (
        task.output_noun,
        _get_usable_answers if task is QUESTIONS else _get_usable_captions,
    )
    for record in records:
        labels = get_labels(record)
        dropped_labels += [
            f"{text!r} ({record.image.name})" for text in record.captions if text not in labels
        ]
        if labels or record.split in (None, "test"):
            kept.append(replace(record, captions=labels))
        else:
            source.skipped.extend(Skipped(str(path), f"no {noun}") for path in record.paths)
    if dropped_labels:
        source.reporter.note(
            f"Skipped {len(dropped_labels):,} {noun}s that have no word or denote a missing value: "
            f"{format_truncated_list(dropped_labels, 3)}."
        )
    if not any(record.captions for record in kept):
        message = f"{source.path} has no {noun}s." + source.get_advice(
            f"{noun}_column", f" If a column contains them, use --{noun}-column."
        )
        # A challenge's unlabeled test file is valid: only a dataset keeps its ids or questions.
        is_submission = task is QUESTIONS or source.columns.get("id")
        if dropped_labels or len(kept) < len(records) or not (kept and is_submission):
            raise CapcliError(f"{message} To caption images, use `capcli caption`.")
        source.reporter.note(f"{message} It is usable only with `capcli evaluate --output`.")
    return kept


def check_unique_ids(records: Sequence[Record], source: Source) -> None:
    """Raise `CapcliError` if an id repeats within a split, since results are matched by id."""
    records_by_id: dict[tuple[str | None, bool, str], Record] = {}
    for record in records:
        for record_id in (record.id, *record.other_ids):
            is_unlabeled = record.split is None and not record.captions
            first_record = records_by_id.setdefault(
                (record.split, is_unlabeled, normalize_id(record_id)), record
            )
            if first_record is not record:
                raise CapcliError(
                    f"The id {record_id!r} is assigned to both {first_record.image} and "
                    f"{record.image}. " + get_unique_id_advice(source)
                )


def check_caption_lengths(train_records: Sequence[Record], vocabulary: Vocabulary) -> float:
    """Reject captions over `MAX_CAPTION_TOKENS`, and return the fraction of unknown tokens."""
    token_count = unknown_count = 0
    for record in train_records:
        for token_ids in map(vocabulary.encode, record.captions):
            if len(token_ids) > MAX_CAPTION_TOKENS:
                raise CapcliError(
                    f"A caption of {record.image} has {len(token_ids):,} tokens, "
                    f"and the limit is {MAX_CAPTION_TOKENS:,}. Shorten it."
                )
            token_count += len(token_ids)
            unknown_count += token_ids.count(UNKNOWN)
    return unknown_count / max(token_count, 1)


def _get_usable_captions(record: Record) -> tuple[str, ...]:
    return tuple(filter(is_caption, record.captions))


def _get_usable_answers(record: Record) -> tuple[str, ...]:
    """Return the non-blank answers, or all `VQA_ANNOTATORS` answers if any of those is not blank.

    `+` is a valid answer, and an annotator's `?` counts as one of the ten votes.
    """
    blank_mask = [
        answer == "?" or (is_missing(answer) and answer not in record.choices)
        for answer in record.captions
    ]
    if len(blank_mask) == VQA_ANNOTATORS and not all(blank_mask):
        return record.captions
    return tuple(
        answer for answer, is_blank in zip(record.captions, blank_mask, strict=True) if not is_blank
    )
