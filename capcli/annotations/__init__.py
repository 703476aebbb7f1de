"""Readers that convert annotation files to records, listed in `config.preprocessing.READERS`.

Readers neither tokenize texts nor open images.
"""

from pkgutil import resolve_name

from capcli.annotations.source import Source
from capcli.config.preprocessing import READERS
from capcli.dataset.records import Record


def read_records(reader_name: str, source: Source) -> list[Record]:
    """Read `source` with the reader that is registered as `reader_name`."""
    return resolve_name(READERS[reader_name].function)(source)
