"""WebDataset shards: tar files whose members are named KEY.FIELD, with one key per sample.

As in the webdataset library, the key ends at the first dot of the file name and keeps its case,
and the field is lowercased.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from capcli.annotations.formats.sidecar_directory import detect_caption_per_line
from capcli.annotations.formats.tar_members import read_tar_members
from capcli.annotations.schema.entries import Entries
from capcli.annotations.source import Source, parse_json
from capcli.dataset.records import Skipped
from capcli.errors import CapcliError
from capcli.media.archive import ImageCell, build_embedded_path
from capcli.media.images import is_image_name

_MEMBER_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
# Hidden files, and the library's own metadata.
_METADATA_NAME = re.compile(r"__[^/]*__(/.*)?|(.*/)?\.[^/]*", re.DOTALL)
_MASK_FIELD = re.compile(r"(mask|seg|segmentation)s?[-_]?\d*")
_CAPTION_EXTENSIONS = ("txt", "text", "caption", "captions", "cap", "transcript")
_JSON_EXTENSIONS = ("json", "jsn")
_TEXT_EXTENSIONS = (*_CAPTION_EXTENSIONS, *_JSON_EXTENSIONS, "cls")


@dataclass(slots=True)
class _Sample:
    """Embedded image paths and decoded texts, by field."""

    images: dict[str, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


def read_webdataset_entries(path: Path, source: Source) -> Entries:
    """Return one entry for each sample that has an image."""
    samples = _split_dotted_keys(_read_samples(path, source), path, source)
    if source.content_type != "sources" and not any(s.images and s.texts for s in samples.values()):
        raise CapcliError(
            f"{path} has no text or JSON file named like an image, as WebDataset's shards have. "
            "Unpack it, and give the table or the directory."
        )
    multiline_texts = [
        text
        for sample in samples.values()
        for name, text in sample.texts.items()
        if "\n" in text and _get_extension(name) in _CAPTION_EXTENSIONS
    ]
    split_lines = source.content_type in ("captions", "references") and detect_caption_per_line(
        multiline_texts, source
    )
    entries = []
    for key, sample in samples.items():
        if sample.images:
            cells = _build_cells(sample, f"{path}/{key}", split_lines)
            entries.append((f"{path}, sample {key}", cells))
        else:
            source.skipped.append(Skipped(f"{path}/{key}", "holds no image"))
    return entries


def _read_samples(path: Path, source: Source) -> dict[str, _Sample]:
    samples: dict[str, _Sample] = defaultdict(_Sample)
    for member, content in read_tar_members(path, _is_text_name):
        name, is_text = member.name.removeprefix("./"), _is_text_name(member.name)
        if member.isdir() or _METADATA_NAME.fullmatch(name):
            continue
        location, match = f"{path}/{name}", _MEMBER_NAME.fullmatch(name)
        if not member.isfile():
            source.skipped.append(Skipped(location, "a link, which a shard cannot hold"))
        elif not match or not (is_text or is_image_name(name)):
            source.skipped.append(Skipped(location, "neither an image nor the text of one"))
        else:
            sample, field_name = samples[match[1]], match[2].lower()
            if field_name in sample.images or field_name in sample.texts:
                raise CapcliError(f"{path} holds {name} twice. Give each sample its own name.")
            if is_text:
                sample.texts[field_name] = source.decode_text(content, Path(location)).strip()
            else:
                position = member.offset_data, member.size
                sample.images[field_name] = build_embedded_path(path, position, name)
    return samples


def _split_dotted_keys(
    samples: dict[str, _Sample], path: Path, source: Source
) -> dict[str, _Sample]:
    """Separate the images of a sample if each has its own text, as `a.1.jpg` has `a.1.txt`."""
    separated: dict[str, _Sample] = {}
    for key, sample in samples.items():
        stems = {_get_stem(name) for name in sample.images} if len(sample.images) > 1 else set()
        text_stems = {_get_stem(name) for name in sample.texts}
        if len(stems) < 2 or "" in stems or "" in text_stems or not stems & text_stems:
            separated[key] = sample
            continue
        for name, image in sample.images.items():
            part = separated.setdefault(f"{key}.{_get_stem(name)}", _Sample())
            part.images[_get_extension(name)] = image
        for name, text in sample.texts.items():
            part = separated.setdefault(f"{key}.{_get_stem(name)}", _Sample())
            part.texts[_get_extension(name)] = text
    if len(separated) > len(samples):
        source.reporter.note(
            f"{path.name}: images that share a key have separate texts, so each is a sample."
        )
    return separated


def _build_cells(sample: _Sample, location: str, split_lines: bool) -> dict[str, Any]:
    """Map fields to columns: `question.txt` becomes `question`, and `txt` becomes `caption`."""
    image_stems = {_get_stem(name) for name in sample.images}
    cells: dict[str, Any] = {"image": ImageCell()}
    for name, image in sample.images.items():
        is_mask = len(sample.images) > 1 and _MASK_FIELD.fullmatch(_get_stem(name))
        cells.setdefault(_get_stem(name) if is_mask else "image", ImageCell()).append(image)
    json_columns: list[tuple[str, str, Any]] = []
    for name, text in sample.texts.items():
        stem, extension = _get_stem(name), _get_extension(name)
        column = "caption" if not stem or stem in image_stems or stem in sample.images else stem
        column = f"caption_{stem}" if column.isdecimal() else column
        if extension in _CAPTION_EXTENSIONS:
            cells.setdefault(column, []).extend(text.split("\n") if split_lines else [text])
        elif extension in _JSON_EXTENSIONS:
            for _, value in parse_json(text, Path(f"{location}.{name}")):
                fields = (
                    value if isinstance(value, dict) else {_infer_column_name(value, column): value}
                )
                json_columns += [(name, *item) for item in fields.items()]
        else:
            cells[name] = text
    for name, column, value in json_columns:
        if column not in cells:
            cells[column] = value
        elif cells[column] not in (value, [value]):
            cells[f"{name}.{column}"] = value
    return cells


def _infer_column_name(value: Any, column: str) -> str:
    """Return the column for a JSON value that is not an object: chat messages, or captions."""
    items = value if isinstance(value, list) else []
    is_chat = any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items)
    return "messages" if is_chat else column


def _is_text_name(name: str) -> bool:
    """Return whether `name` is a text member, and not a binary `._NAME` file from macOS."""
    return _get_extension(name) in _TEXT_EXTENSIONS and not name.rpartition("/")[2].startswith(".")


def _get_stem(field_name: str) -> str:
    return field_name.rpartition(".")[0]


def _get_extension(name: str) -> str:
    return name.rpartition(".")[2].lower()
