"""Helpers for reading annotations whose images are empty files."""

from capcli.annotations import read_records
from capcli.annotations.source import Source


def write_files(root, files):
    for name, contents in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())


def read_files(root, files, images, reader_name="custom", path=None, **options):
    """Write `files` and empty `images`, then read `path`, which defaults to the first file."""
    write_files(root, dict.fromkeys(images, "") | files)
    source = Source(path=root / (next(iter(files)) if path is None else path), **options)
    return read_records(reader_name, source)
