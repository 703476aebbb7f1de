"""Karpathy's split files, such as dataset_coco.json."""

from capcli.annotations.formats.detection import read_rows
from capcli.annotations.path_resolver import ImageLocator
from capcli.annotations.rows import build_records
from capcli.annotations.schema.groups import assign_groups
from capcli.annotations.source import Source
from capcli.dataset.records import Record


def read_karpathy(source: Source) -> list[Record]:
    rows = assign_groups(read_rows(source.path, source), source)
    return build_records(rows, ImageLocator(source.get_image_directory()), source)
