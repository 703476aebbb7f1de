"""Alignment of predictions with references, for captions and answers alike."""

from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice

from capcli.annotations.rows import Row
from capcli.annotations.schema.cell_parsing import normalize_id
from capcli.config.task import QUESTIONS, Task
from capcli.dataset.records import ImageId
from capcli.errors import CapcliError, format_truncated_list
from capcli.evaluation.items import Item
from capcli.evaluation.name_index import NameIndex, is_same_file
from capcli.media.archive import EmbeddedPath
from capcli.media.views import is_source_name
from capcli.progress import SILENT, Reporter

_MAX_CANDIDATES = 100  # a name that matches more items is ambiguous; this bounds the time per row


def align_predictions(
    rows: Sequence[Row],
    items: Sequence[Item],
    task: Task,
    name: str,
    *,
    allow_missing: bool = False,
    allow_extra: bool = False,
    reporter: Reporter = SILENT,
) -> dict[int, str]:
    """Return the prediction of each item that has references, by item index in ascending order.

    Raises CapcliError, naming the predictions as `name`, for duplicate and ambiguous rows, for
    items with no row unless `allow_missing`, and for rows with no item unless `allow_extra`.
    """
    texts: dict[int, str] = {}
    extra, duplicate, ambiguous = [], [], []
    has_split_conflict = False
    for row, indices in zip(rows, _match_rows(rows, items, task), strict=True):
        text = row.captions[0] if row.captions else ""
        if not indices:
            extra.append(_describe_row(row))
        elif len(indices) > 1:
            ambiguous.append(_describe_row(row))
            has_split_conflict |= len({items[index].split for index in indices}) > 1
        elif len(row.captions) > 1 or (
            indices[0] in texts
            and not (_allows_repeated_rows(items[indices[0]]) and texts[indices[0]] == text)
        ):
            duplicate.append(row.name)
        else:
            texts[indices[0]] = text
    texts = {index: text for index, text in sorted(texts.items()) if items[index].captions}
    missing = [item.id for index, item in enumerate(items) if item.captions and index not in texts]

    problems = {
        "more than one prediction for": list(dict.fromkeys(duplicate)),
        "more than one reference matches": ambiguous,
    }
    if not allow_missing or not texts:
        problems["no prediction for"] = [i for i in missing if i not in duplicate[:100]]
    if not allow_extra or not texts:
        problems["no references for"] = extra
    if details := [
        f"{problem} {format_truncated_list(ids)}" for problem, ids in problems.items() if ids
    ]:
        advice = ""
        if has_split_conflict:
            advice = " Their splits share names, so choose one with --split."
        elif ambiguous:
            advice = " Give each prediction the id or the whole path that the references use."
        elif sorted(map(str, missing + extra)) == ["0", str(len(items))]:
            advice = " One file numbers its rows from 0 and the other from 1. Use the same ids."
        elif texts and not duplicate:
            advice = (
                " A paired test needs a prediction for every example."
                if allow_extra
                else " --subset scores only the examples that both files have."
            )
        raise CapcliError(
            f"{name} does not pair with the references: {'; '.join(details)}.{advice}"
        )
    if not any(texts.values()):
        raise CapcliError(
            f"{name} contains no {task.output_noun}s. "
            f"Put them in a column named `{task.output_noun}`."
        )
    if extra:
        reporter.note(
            f"Predictions in {name} that are not scored: {format_truncated_list(extra, 3)}."
        )
    return texts


def infer_split(rows: Sequence[Row], items: Sequence[Item], task: Task) -> str | None:
    """Return the split of the references that all rows belong to, if there is exactly one."""
    if not any(item.split for item in items):
        return None
    matches = _match_rows(rows, items, task)
    splits = {items[indices[0]].split for indices in matches if len(indices) == 1}
    return splits.pop() if len(splits) == 1 else None


def _match_rows(rows: Sequence[Row], items: Sequence[Item], task: Task) -> Iterator[list[int]]:
    """Yield each row's matching item indices. More than one means that the row is ambiguous."""
    matcher = _QuestionMatcher(items) if task is QUESTIONS else _Matcher(items)
    return map(matcher.match_row, rows)


class _Matcher:
    """Matches a row by file name and then by id, since ids may be mere row numbers."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._items = items
        self._ids = NameIndex(
            (item_id, index)
            for index, item in enumerate(items)
            for item_id in (item.id, *item.other_ids)
        )

    def match_row(self, row: Row) -> list[int]:
        """Return the first unique match, or else the first ambiguous one."""
        ambiguous: list[int] = []
        for candidates in self._iterate_candidates(row):
            if len(candidates) > _MAX_CANDIDATES:
                matches = candidates[:_MAX_CANDIDATES]
            else:
                matches = [i for i in dict.fromkeys(candidates) if self._is_compatible(row, i)]
            if len(matches) == 1:
                return matches
            ambiguous = ambiguous or matches
        return ambiguous

    def _iterate_candidates(self, row: Row) -> Iterator[list[int]]:
        """Yield lists of item indices, from the strictest comparison to the loosest."""
        for name in (row.image, row.id, row.name if row.additional_images else None):
            if name is not None:
                yield self._ids.find_exact(name)
                yield self._files.find_exact(name)
                yield self._files.find_relative(name)
                loose_matches = self._ids.find_by_suffix(name), self._files.find_by_suffix(name)
                yield list(islice(chain(*loose_matches), _MAX_CANDIDATES + 1))

    def _is_compatible(self, row: Row, index: int) -> bool:
        """Return whether the splits and files that both the row and the item state agree."""
        item = self._items[index]
        if row.split and item.split and row.split != item.split:
            return False
        row_files, item_files = _get_files(row.images, row.id), _get_files(item.files, item.id)
        if not (row_files and item_files):
            return True
        if normalize_id(row.name) == normalize_id(item.id) and isinstance(
            item_files[0], EmbeddedPath
        ):
            return True
        if len(item_files) > 1:  # a case: the row names it by its id, or by any of its views
            return (normalize_id(row.name) == normalize_id(item.id) and not item.question) or all(
                any(is_same_file(row_file, item_file) for item_file in item_files)
                for row_file in row_files
            )
        has_id_as_file = normalize_id(row_files[0]) == normalize_id(item.id) and not item.question
        return (has_id_as_file and not is_source_name(row_files[0])) or is_same_file(
            row_files[0], item_files[0]
        )

    @cached_property
    def _files(self) -> NameIndex:
        return NameIndex((file, i) for i, item in enumerate(self._items) for file in item.files)


class _QuestionMatcher(_Matcher):
    """Matches a row by image and question text, and then by id. Ids never identify images."""

    def __init__(self, items: Sequence[Item]) -> None:
        super().__init__(items)
        self._matched_indices: set[int] = set()

    def match_row(self, row: Row) -> list[int]:
        matches = super().match_row(row)
        images = {(tuple(self._items[i].files), self._items[i].split) for i in matches}
        if len(matches) > 1 and len(images) == 1 and row.question:
            # The references repeat this question, so its answers are assigned in order.
            matches = [next((i for i in matches if i not in self._matched_indices), matches[0])]
        self._matched_indices.update(matches if len(matches) == 1 else ())
        return matches

    def _iterate_candidates(self, row: Row) -> Iterator[list[int]]:
        if row.image is not None and row.question:
            indices = (
                self._files.find_exact(row.image)
                or self._files.find_relative(row.image)
                or self._files.find_by_suffix(row.image)
            )
            yield _intersect(indices, self._get_question_indices(row))
        if row.id is not None:
            yield self._ids.find_exact(row.id)
            yield self._ids.find_by_suffix(row.id)

    def _is_compatible(self, row: Row, index: int) -> bool:
        # A prompt that equals no question of the references may be a rewording of this one.
        question_indices = self._get_question_indices(row)
        is_other_question = bool(question_indices) and index not in question_indices
        return not is_other_question and (row.image is None or super()._is_compatible(row, index))

    def _get_question_indices(self, row: Row) -> set[int]:
        if not row.question:
            return set()
        return self._indices_by_question.get(row.question.casefold(), set())

    @cached_property
    def _indices_by_question(self) -> dict[str, set[int]]:
        indices = defaultdict(set)
        for index, item in enumerate(self._items):
            indices[item.question.casefold()].add(index)
        return indices


def _intersect(sorted_indices: list[int], index_set: set[int]) -> list[int]:
    """Return the common indices in ascending order, iterating over the smaller collection."""
    if len(sorted_indices) <= len(index_set):
        return [index for index in sorted_indices if index in index_set]
    return sorted(
        i for i in index_set if bisect_left(sorted_indices, i) < bisect(sorted_indices, i)
    )


def _get_files(files: Sequence[str], item_id: ImageId | None) -> Sequence[str]:
    """Return `files`, or else the id if it is a file name."""
    return files or ([item_id] if isinstance(item_id, str) and is_source_name(item_id) else [])


def _allows_repeated_rows(item: Item) -> bool:
    """Return whether results may have a row for each of the item's ids or views."""
    return bool(item.other_ids) or len(item.files) > 1


def _describe_row(row: Row) -> ImageId:
    name = row.name if row.id is None or row.image in (None, row.id) else f"{row.id} ({row.image})"
    return f"{name} {row.question[:60]!r}" if row.question else name
