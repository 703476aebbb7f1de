"""JSON annotation layouts: lists, mappings, the COCO format and the Karpathy format."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from capcli.annotations.rows import Row
from capcli.annotations.schema.cell_parsing import SPLIT_NAMES, normalize_id, parse_captions
from capcli.annotations.schema.entries import Entries
from capcli.annotations.schema.headerless import build_positional_rows
from capcli.annotations.schema.roles import match_known_names, normalize_name
from capcli.annotations.schema.row_extraction import extract_rows
from capcli.annotations.schema.split_names import infer_split
from capcli.annotations.source import Source
from capcli.config.preprocessing import TableColumnOptions
from capcli.errors import CapcliError, format_truncated_list


def extract_json_rows(values: list[tuple[int, Any]], path: Path, source: Source) -> list[Row]:
    document = values[0][1] if len(values) == 1 else None
    if isinstance(document, list):
        if source.may_pair_by_position and _is_text_list(document):
            locations = [f"{path}, entry {number}" for number in range(1, len(document) + 1)]
            return build_positional_rows(zip(locations, document, strict=True))
        return _extract_object_rows(_build_entries(document, path, "entry"), path, source)
    if isinstance(document, dict) and (split_entries := _extract_split_entries(document, path)):
        return _extract_object_rows(split_entries, path, source)
    if isinstance(document, dict) and source.has_questions:
        if (
            len(tables := list(filter(_is_object_list, document.values()))) == 1
            and "question" not in document
        ):
            return _extract_object_rows(_build_entries(tables[0], path, "entry"), path, source)
        if source.content_type == "answers" and not any(
            match_known_names(document, role, True)[1] for role in source.roles
        ):
            entries = [
                (f"{path}, key {key!r}", {"id": key, "answer": answer})
                for key, answer in document.items()
            ]
            return _extract_object_rows(entries, path, source)
    elif isinstance(document, dict):
        fields = {normalize_name(name): value for name, value in document.items()}
        lists = {name: value for name, value in fields.items() if _is_object_list(value)}
        if "images" in lists or "annotations" in lists:
            images = _build_entries(fields.get("images") or [], path, "image")
            if any("sentences" in image for _, image in images):
                return _extract_karpathy_rows(images, path, source)
            annotations = _build_entries(fields.get("annotations") or [], path, "annotation")
            return _extract_coco_rows(images, annotations, path, source)
        if not set(fields) & {
            "image",
            "filename",
            "imageid",
            "id",
            normalize_name(source.image_column or ""),
        }:
            if len(lists) == 1 and len(fields) < 5 and "." not in "".join(document):
                return _extract_object_rows(
                    _build_entries(next(iter(lists.values())), path, "entry"), path, source
                )
            return _extract_mapping_rows(document, path, source)
    return _extract_object_rows(
        [_build_entry(value, f"{path}, line {line}") for line, value in values], path, source
    )


def _extract_split_entries(document: dict[str, Any], path: Path) -> Entries:
    """Read lists that are keyed by split, as in R2Gen. An entry's `split` overrides its key."""
    lists = {name: value for name, value in document.items() if _is_object_list(value)}
    if not any(name.strip().lower() in SPLIT_NAMES for name in lists):
        return []
    entries = []
    for name, values in lists.items():
        split = infer_split(name)
        for location, entry in _build_entries(
            values, path, f"{name if split else repr(name)} entry"
        ):
            has_split = "split" in map(normalize_name, entry)
            if not (has_split or split):
                raise CapcliError(
                    f"{path}: the key {name!r} names no split. Rename it to train, val or test."
                )
            entries.append((location, entry if has_split else entry | {"split": split}))
    return entries


def _is_text_list(values: list[Any]) -> bool:
    return all(value is None or isinstance(value, str) for value in values)


def _is_object_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _build_entry(value: Any, location: str) -> tuple[str, dict[str, Any]]:
    if not isinstance(value, dict):
        raise CapcliError(f"{location}: expected a JSON object, found {str(value)[:60]!r}.")
    return location, value


def _build_entries(values: Any, path: Path, noun: str) -> Entries:
    if not isinstance(values, list):
        raise CapcliError(f"{path}: expected a list of {noun} objects.")
    return [
        _build_entry(value, f"{path}, {noun} {number}") for number, value in enumerate(values, 1)
    ]


def _extract_mapping_rows(document: dict[str, Any], path: Path, source: Source) -> list[Row]:
    """Extract rows from a mapping of image names to captions or to objects of fields."""
    locations = {name: f"{path}, key {name!r}" for name in document}
    if document and all(isinstance(value, dict) for value in document.values()):
        fields = {field for value in document.values() for field in value}
        role = (
            "id" if source.image_column or match_known_names(fields, "image", False)[1] else "image"
        )
        entries = [(locations[name], {role: name} | value) for name, value in document.items()]
        return _extract_object_rows(entries, path, source)
    source.reject_column_options("a mapping from names to captions")
    return [
        Row(locations[name], name, captions=parse_captions(value, locations[name]))
        for name, value in document.items()
    ]


def _extract_object_rows(
    entries: Entries, path: Path, source: Source, captions_elsewhere: bool = False
) -> list[Row]:
    # The first spelling of each field name is the canonical one.
    spellings = dict.fromkeys(name for _, entry in entries for name in entry)
    first_spellings: dict[str, str] = {}
    canonical_names = {
        name: first_spellings.setdefault(normalize_name(name), name) for name in spellings
    }
    if len(first_spellings) < len(canonical_names):
        renamed_entries = [
            (location, {canonical_names[n]: v for n, v in fields.items()})
            for location, fields in entries
        ]
        for (location, original), (_, renamed) in zip(entries, renamed_entries, strict=True):
            if len(renamed) < len(original):
                duplicate_names = [name for name in original if canonical_names[name] != name]
                raise CapcliError(
                    f"{location}: {duplicate_names[0]!r} is given in two spellings. Rename one."
                )
        entries = renamed_entries
    return extract_rows(entries, source, str(path), captions_elsewhere)


def _extract_karpathy_rows(images: Entries, path: Path, source: Source) -> list[Row]:
    """Extract rows in the Karpathy format. Sentences come from `raw`: `tokens` may have typos."""
    for location, image in images:
        if not image.get("filename"):
            raise CapcliError(f"{location}: no `filename` field.")
        if directory := image.pop("filepath", None):
            image["filename"] = f"{directory}/{image['filename']}"
    first_image = images[0][1]
    default_id_column = next((name for name in ("cocoid", "imgid") if name in first_image), None)
    source = source.copy_with(
        image_column=source.image_column or "filename",
        id_column=source.id_column or default_id_column,
    )
    if source.content_type != "predictions":
        source = source.copy_with(caption_column=source.caption_column or "sentences")
    return _extract_object_rows(images, path, source)


def _extract_coco_rows(
    images: Entries,
    annotations: Entries,
    path: Path,
    source: Source,
) -> list[Row]:
    if annotations and "category_id" in annotations[0][1] and "caption" not in annotations[0][1]:
        raise CapcliError(
            f"{path} contains object annotations and no captions. Use captions_*.json."
        )
    valid_annotations = [
        (location, annotation)
        for location, annotation in annotations
        if not (annotation.get("is_rejected") or annotation.get("is_precanned"))
    ]
    if len(valid_annotations) < len(annotations):
        source.reporter.note(
            f"Left out {len(annotations) - len(valid_annotations):,} captions that are marked "
            "is_rejected or is_precanned."
        )
    for _, annotation in valid_annotations:
        annotation.pop("id", None)  # it identifies the annotation, not an image
    caption_source = (
        source.copy_with(
            group_by=None,
            **dict.fromkeys(TableColumnOptions.model_fields.keys() - {"encoding", "sheet"}),
        )
        if images
        else source
    )
    caption_rows = _extract_object_rows(valid_annotations, path, caption_source)
    if (
        caption_rows
        and source.content_type != "sources"
        and not any(row.captions for row in caption_rows)
    ):
        raise CapcliError(
            f"{path}: no {source.text_role} field among "
            f"{format_truncated_list(annotations[0][1], 20)}. "
            + source.get_column_advice(source.text_role)
        )
    if not images:
        return caption_rows
    captions_by_id: dict[str, list[str]] = {}
    for row in caption_rows:
        captions_by_id.setdefault(normalize_id(row.name), []).extend(row.captions)
    rows = []
    image_source = source.copy_with(caption_column=None) if caption_rows else source
    # Join captions on COCO's `id`, even if `id_column` selects another id for the results.
    coco_ids = {location: image.get("id") for location, image in images}
    for row in _extract_object_rows(
        images, path, image_source, captions_elsewhere=bool(annotations)
    ):
        coco_id = coco_ids[row.location] if source.id_column else None
        texts = captions_by_id.pop(normalize_id(row.name if coco_id is None else coco_id), [])
        rows.append(replace(row, captions=tuple(texts)) if caption_rows else row)
    if captions_by_id:
        raise CapcliError(
            f"{path}: `images` has no file for the captioned ids "
            f"{format_truncated_list(captions_by_id)}."
        )
    return rows
