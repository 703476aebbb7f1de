"""Conflicts between a table and sidecars. Human-written text has priority over generated text."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from capcli.annotations.formats.detection import read_rows
from capcli.annotations.formats.sidecar_directory import read_sidecar_texts, split_captions
from capcli.annotations.path_resolver import ImageLocator
from capcli.annotations.rows import Row
from capcli.annotations.source import Source
from capcli.annotations.source_files import TABLE_SUFFIXES, select_tables
from capcli.dataset.records import Skipped, clean_text
from capcli.errors import CapcliError, format_truncated_list
from capcli.outputs.overwrite_guard import is_written_by_capcli
from capcli.outputs.receipts import GeneratedTexts
from capcli.outputs.sidecars import SidecarIndex, is_text_file
from capcli.progress import SILENT


def has_table_over_sidecars(files: Sequence[Path], source: Source) -> bool:
    """Return whether a directory with generated sidecars also has a human-written caption table."""
    if not any(path.suffix.lower() in TABLE_SUFFIXES for path in files):
        return False
    directories = {path.parent for path in files if is_text_file(path)}
    if not any(map(GeneratedTexts().has_directory, directories)):
        return False
    probe_source = source.copy_with(skipped=[], columns={}, embedded={}, reporter=SILENT)
    with suppress(CapcliError):  # the table may be unrelated to captions
        return any(
            row.is_labeled
            for table in select_tables(files, source.path, probe_source)
            if not (is_text_file(table) or is_written_by_capcli(table))
            for row in read_rows(table, probe_source)
        )
    return False


def reconcile_sidecars(
    rows: list[Row], tables: Sequence[Path], files: Sequence[Path], source: Source
) -> list[Row]:
    """Compare the rows of `tables` with the sidecars among `files`, and report each conflict.

    The table is used, unless its text is known to be generated and the sidecar's is not.
    """
    if not tables or not any(map(is_text_file, files)):
        return rows
    locator, row_indices = ImageLocator(source.get_image_directory()), defaultdict(list)
    for index, row in enumerate(rows):
        if len(paths := row.resolve_paths(locator)) == 1:
            row_indices[paths[0]].append(index)
    sidecar_index, generated = SidecarIndex(), GeneratedTexts()
    sidecars = {image: sidecar_index.find_sidecars(image) for image in row_indices}
    is_table_unedited = all(map(is_written_by_capcli, tables))

    preferred, multiline, ignored = {}, {}, []
    for image, text in _read_decodable_texts(sidecars, source).items():
        captions = [caption for index in row_indices[image] for caption in rows[index].captions]
        table_text = " ".join(captions)
        if not text or clean_text(text) in (table_text, *captions):
            if is_table_unedited and "\n" in text:  # the table joins the lines into one caption
                multiline[image] = text
            continue
        is_table_generated = is_table_unedited or generated.has_text(image, table_text)
        if is_table_generated and not generated.has_text(image, clean_text(text)):
            preferred[image] = text
        else:
            ignored.append(image)

    for images, outcome in (
        (preferred, "capcli generated the table's text, so the sidecars are used"),
        (ignored, "The table is used"),
    ):
        if images:
            names = format_truncated_list([locator.get_display_name(image) for image in images], 3)
            source.reporter.note(
                f"{format_truncated_list(tables, 2)} and the sidecars disagree for {names}. "
                f"{outcome}."
            )
    reason = "its text differs from the table's"
    source.skipped.extend(Skipped(str(sidecars[image][0]), reason) for image in ignored)

    rows = list(rows)
    for image, texts in split_captions(preferred | multiline, source).items():
        for index in row_indices[image]:
            rows[index] = replace(rows[index], captions=texts)
    return rows


def _read_decodable_texts(sidecars: dict[Path, list[Path]], source: Source) -> dict[Path, str]:
    """Read the sidecars, recording unreadable ones as skipped, since the table has their texts."""
    texts: dict[Path, str] = {}
    silent_source = source.copy_with(reporter=SILENT)
    for image, paths in sidecars.items():
        try:
            texts |= read_sidecar_texts({image: paths}, silent_source)
        except CapcliError, OSError:
            source.skipped.append(Skipped(str(paths[0]), "an unreadable sidecar"))
    return texts
