"""Ids for a table that names its images in one column and has no `id` or `image_id`."""

from collections.abc import Sequence
from dataclasses import replace

from capcli.annotations.rows import Row
from capcli.annotations.schema import roles
from capcli.annotations.schema.cell_parsing import normalize_id, parse_scalar
from capcli.annotations.schema.identifiers import has_identifier_name
from capcli.annotations.source import Source
from capcli.dataset.records import ImageId


def assign_image_ids(
    rows: list[Row], names: Sequence[str], source: Source
) -> tuple[list[Row], list[str]]:
    """Take the ids from a column of `names` like `slide_id`, if it has one value per image.

    Returns the rows, and a list of that column or an empty list.
    """
    for name in (
        name for tier in roles.IMAGE_ID_TIERS for name in names if roles.matches_pattern(name, tier)
    ):
        if ids := _read_unique_ids(rows, name):
            return [replace(row, id=value) for row, value in zip(rows, ids, strict=True)], [name]
    if source.content_type == "sources" and (
        candidates := list(filter(has_identifier_name, names))
    ):
        unique = [name.strip() for name in candidates if _read_unique_ids(rows, name)]
        advice = f" --id-column {unique[0]!r} selects that column instead." if unique else ""
        source.reporter.note(f"The ids of the results are the cells of the image column.{advice}")
    return rows, []


def _read_unique_ids(rows: Sequence[Row], name: str) -> list[ImageId]:
    """Return each row's cell if the column is one-to-one with the images, else an empty list."""
    ids = []
    for row in rows:
        cell = row.cells.get(name)
        if isinstance(cell, list | dict) or (value := parse_scalar(cell, row.location)) is None:
            return []
        ids.append(value)
    keys, images = list(map(normalize_id, ids)), [row.images for row in rows]
    pair_count = len(set(zip(keys, images, strict=True)))
    return ids if len(set(keys)) == len(set(images)) == pair_count else []
