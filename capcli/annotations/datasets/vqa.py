"""VQA datasets: a table, Visual7W's "telling" file, or VQA v2's question and annotation files."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from capcli.annotations.formats.detection import read_rows
from capcli.annotations.path_resolver import ImageLocator
from capcli.annotations.rows import Row, check_missing_groups_and_splits, get_unique_id_advice
from capcli.annotations.schema.cell_parsing import (
    normalize_id,
    parse_captions,
    parse_scalar,
    parse_split,
)
from capcli.annotations.schema.choices import resolve_choice_answers
from capcli.annotations.schema.groups import assign_groups
from capcli.annotations.schema.split_directories import assign_path_splits
from capcli.annotations.source import Source
from capcli.annotations.source_files import read_rows_from_files, select_tables
from capcli.dataset.records import Fields, Record, View
from capcli.errors import CapcliError, format_truncated_list
from capcli.limits import MAX_CHOICES, MAX_QUESTION_CHARACTERS
from capcli.media.images import find_files

_OFFICIAL_KEYS = re.compile(r'"(questions|annotations|qa_pairs)"\s*:\s*\[')


def read_questions(source: Source) -> list[Record]:
    """Read one record per question."""
    source = source.copy_with(content_type="questions")
    locator = ImageLocator(source.get_image_directory())
    rows = read_question_rows(source, locator)
    records = [
        Record(
            row.name,
            tuple(map(View, row.resolve_paths(locator))),
            row.split,
            row.captions,
            row.group,
            question=row.question,
            choices=row.choices,
            fields=row.fields,
        )
        for row in rows
    ]
    check_missing_groups_and_splits(records, [row.location for row in rows], source)
    return records


def read_question_rows(source: Source, locator: ImageLocator) -> list[Row]:
    """Read one row per question, with the id that identifies it in results."""
    files = []
    for path in source.paths:
        if not path.is_dir():
            files.append(path)
        elif tables := [
            file for file in _list_json_files(path) if "questions" in file.name.lower()
        ] or select_tables(list(find_files(path)), path, source):
            files += tables
        else:
            raise CapcliError(f"{path} contains no table of questions. Specify the file to read.")
    official_rows = [rows for file in files if (rows := _read_official_rows(file, source, locator))]
    if len(official_rows) == len(files):  # official files define their own splits
        rows = list(
            {row.location: row for file_rows in official_rows for row in file_rows}.values()
        )
    else:
        rows = assign_groups(read_rows_from_files(files, source, read_rows), source)
        if not source.columns.get("split"):
            # Scoring needs no images, and other callers resolve the paths again.
            with suppress(CapcliError):
                rows = assign_path_splits(rows, locator, source)
    return _assign_question_ids(
        resolve_choice_answers(list(map(_validate_question_row, rows))), source
    )


def _assign_question_ids(rows: list[Row], source: Source) -> list[Row]:
    """Keep explicit ids that identify questions, and generate the others.

    Rows with the same id and question are merged.
    """
    rows_by_id: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in rows:
        if row.id is not None:
            rows_by_id[row.id, row.split, bool(row.captions)].append(row)
    conflicts = [
        id_rows
        for id_rows in rows_by_id.values()
        if len({(r.images, r.question) for r in id_rows}) > 1
    ]
    for first, *others in conflicts:
        if other := next((row for row in others if row.images != first.images), None):
            raise CapcliError(
                f"{other.location}: the id {other.id!r} is also at {first.location}. "
                + get_unique_id_advice(source)
            )
    if conflicts:
        source.reporter.note("The ids identify images, so results number the questions from 1.")
    if conflicts or not rows_by_id:
        return [replace(row, id=number) for number, row in enumerate(rows, 1)]

    merged = []
    for number, row in enumerate(rows, 1):
        if row.id is None:
            merged.append(replace(row, id=f"row-{number}"))
        elif row is (id_rows := rows_by_id[row.id, row.split, bool(row.captions)])[0]:
            merged.append(
                replace(row, captions=tuple(text for r in id_rows for text in r.captions))
            )
    if duplicate_count := len(rows) - len(merged):
        source.reporter.note(
            f"Merged {duplicate_count:,} rows that repeat a question under its id."
        )
    if locations := [row.location for row in rows if row.id is None]:
        source.reporter.note(
            f"Questions with no id get the id `row-N`: {format_truncated_list(locations, 3)}."
        )
    return merged


def _read_official_rows(path: Path, source: Source, locator: ImageLocator) -> list[Row]:
    try:
        if path.suffix.lower() == ".json" and _OFFICIAL_KEYS.search(source.read_text(path)):
            document = source.read_json(path)
            if "images" in document and "qa_pairs" in document["images"][0]:
                source.reject_column_options("a Visual7W file")
                return _parse_visual7w_rows(document["images"], path)
            if "annotations" in document:
                path = _find_paired_file(path, document, "questions") or path
                document = source.read_json(path)
            if "questions" in document and "answer" not in document["questions"][0]:
                source.reject_column_options("a VQA file")
                return _read_vqa_rows(document, path, source, locator)
    except (KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
        raise CapcliError(f"{path} is not in VQA's or Visual7W's format: see {error}.") from error
    return []


def _parse_visual7w_rows(images: list[dict[str, Any]], path: Path) -> list[Row]:
    rows = []
    for image in images:
        for pair in image["qa_pairs"]:
            location = f"{path}, question {pair['qa_id']}"
            answer = parse_captions(pair["answer"], location)
            distractors = parse_captions(pair.get("multiple_choices"), location)
            rows.append(
                Row(
                    location,
                    image["filename"],
                    parse_scalar(pair["qa_id"], location),
                    answer,
                    parse_split(image.get("split"), location),
                    question=" ".join(parse_captions(pair["question"], location)),
                    choices=distractors and distractors + answer,
                    fields=_extract_category_fields(pair),
                )
            )
    return rows


def _read_vqa_rows(
    document: dict[str, Any], path: Path, source: Source, locator: ImageLocator
) -> list[Row]:
    """Read a VQA v2 questions file with its annotations file.

    As with COCO captions, the validation subset becomes the test split. A single file argument gets
    a random split, like any table.
    """
    subset = str(document.get("data_subtype") or path.name)
    answers, fields, split = {}, {}, None
    if annotations_path := _find_paired_file(path, document, "annotations"):
        for entry in source.read_json(annotations_path)["annotations"]:
            answers[entry["question_id"]] = [answer["answer"] for answer in entry["answers"]]
            fields[entry["question_id"]] = _extract_category_fields(entry)
        if source.path.is_dir() or source.additional_paths:
            split = "train" if "train" in subset else "test"
    elif "test" not in subset:
        raise CapcliError(f"{path} has no annotations file next to it, so it has no answers.")
    rows = []
    for entry in document["questions"]:
        location = f"{path}, question {entry['question_id']}"
        rows.append(
            Row(
                location,
                _resolve_coco_image_name(
                    entry["image_id"], subset.replace("-dev", ""), locator, location
                ),
                parse_scalar(entry["question_id"], location),
                parse_captions(answers.get(entry["question_id"]), location),
                split if entry["question_id"] in answers else None,
                question=" ".join(parse_captions(entry["question"], location)),
                choices=parse_captions(entry.get("multiple_choices"), location),
                fields=fields.get(entry["question_id"], ()),
            )
        )
    return rows


def _extract_category_fields(entry: dict[str, Any]) -> Fields:
    names = ("answer_type", "question_type", "type")
    return tuple((name, str(entry[name])) for name in names if name in entry)


def _resolve_coco_image_name(
    image_id: Any, subset: str, locator: ImageLocator, location: str
) -> str:
    """Return the name of a COCO image. 2014 file names include the subset; 2017 names do not."""
    number = normalize_id(image_id)
    names = [f"COCO_{subset}_{number:0>12}.jpg", f"{number:0>12}", number]
    return next((name for name in names if locator.find_path(name, location).exists()), names[0])


def _find_paired_file(path: Path, document: dict[str, Any], keyword: str) -> Path | None:
    """Find the sibling of `path` with `keyword` in its name and the same data subset."""
    candidates = [
        file
        for file in _list_json_files(path.parent)
        if keyword in file.name.lower() and file != path
    ]
    subset = str(document.get("data_subtype", ""))
    same_subset = [file for file in candidates if subset in file.name]
    without_subset = [file for file in candidates if not re.search("train|val|test", file.name)]
    if len(matches := same_subset or without_subset) > 1:
        raise CapcliError(
            f"The {keyword} of {path} could be {format_truncated_list(matches)}. Move all but one."
        )
    return next(iter(matches), None)


def _list_json_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!.]*.json"))


def _validate_question_row(row: Row) -> Row:
    if not row.question:
        raise CapcliError(f"{row.location}: the question is empty.")
    if (length := max(map(len, (row.question, *row.choices)))) > MAX_QUESTION_CHARACTERS:
        raise CapcliError(
            f"{row.location}: a question or a choice has {length:,} characters, and the limit is "
            f"{MAX_QUESTION_CHARACTERS:,}. Shorten it."
        )
    if len(row.choices) > MAX_CHOICES:
        raise CapcliError(
            f"{row.location}: the question has {len(row.choices):,} choices, and the limit is "
            f"{MAX_CHOICES}. Remove some."
        )
    return row
