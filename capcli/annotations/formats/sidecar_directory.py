"""A directory with a sidecar text file for each image, or for each case's subdirectory."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from capcli.annotations.rows import Row
from capcli.annotations.schema.cell_parsing import parse_captions
from capcli.annotations.source import Source
from capcli.dataset.records import Skipped, clean_text
from capcli.errors import format_truncated_list
from capcli.media.feature_files import is_feature_file
from capcli.media.images import find_files
from capcli.media.masks import MASK_REASON, find_masks
from capcli.media.views import is_source_file
from capcli.outputs.sidecars import SidecarIndex

# A blank line inside, a heading, a line of several sentences, or a sentence wrapped over lines.
_PROSE = re.compile(r"\S\n\s*\n\s*\S|^[^\W\d][\w ]{0,30}:|[.。] +\w|\A[A-Z].*[^.\n]\n[a-z]", re.M)


def read_sidecar_rows(files: list[Path], source: Source) -> list[Row]:
    """Return a row for each image or case directory. `files` are all those below `source.path`."""
    root = source.get_image_directory()
    images = list(filter(is_source_file, find_files(root) if source.images else files))
    images = [path for path in images if not is_feature_file(path)] or images
    masks = set(find_masks(images))
    mirrored = [path for path in images if path not in masks]
    if source.images:  # the text files mirror the image tree below source.path
        mirrored = [source.path / path.relative_to(root) for path in mirrored]
    sidecars = SidecarIndex().match_directory(mirrored, source.path)
    used = {*images, *(path for paths in sidecars.values() for path in paths)}
    source.skipped.extend(Skipped(str(path), MASK_REASON) for path in sorted(masks))
    source.skipped.extend(
        Skipped(str(path), "neither an image nor the text file of one")
        for path in files
        if path not in used
    )
    texts = read_sidecar_texts(sidecars, source)
    rows, root_depth = [], len(source.path.parts)
    for path, captions in split_captions(texts, source).items():
        name = "/".join(path.parts[root_depth:])
        rows.append(Row(str(root / name if source.images else path), name, captions=captions))
    return rows


def read_sidecar_texts(sidecars: Mapping[Path, Sequence[Path]], source: Source) -> dict[Path, str]:
    """Return the text of each image's first non-empty sidecar, and report those that disagree."""
    texts, conflicts = {}, []
    for image, paths in sidecars.items():
        candidates = [(path, text) for path in paths if (text := source.read_text(path).strip())]
        texts[image] = candidates[0][1] if candidates else ""
        for path, text in candidates[1:]:
            if clean_text(text) != clean_text(texts[image]):
                conflicts.append(f"{candidates[0][0]} and {path.name}")
                source.skipped.append(Skipped(str(path), "another sidecar takes precedence"))
    if conflicts:
        source.reporter.note(
            "Sidecars of one image disagree, and the first is used: "
            f"{format_truncated_list(conflicts, 3)}."
        )
    return texts


def split_captions(texts: Mapping[Path, str], source: Source) -> dict[Path, tuple[str, ...]]:
    """Split each text into one caption per line, or keep it whole, as `--text-files` decides."""
    by_line = detect_caption_per_line([text for text in texts.values() if "\n" in text], source)
    return {
        image: parse_captions(text.split("\n") if by_line else text, str(image))
        for image, text in texts.items()
    }


def detect_caption_per_line(texts: list[str], source: Source) -> bool:
    if source.text_files or not texts:
        return source.text_files == "lines"
    by_line = sum(bool(_PROSE.search(text)) for text in texts) < 0.3 * len(texts)
    source.reporter.note(
        "Reading each line of a text file as a caption. --text-files whole joins them."
        if by_line
        else "Reading each text file as one caption. --text-files lines reads one per line."
    )
    return by_line
