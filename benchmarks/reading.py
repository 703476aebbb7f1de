"""Times the reading of each form of table beside pandas, with five captions per image.

    python benchmarks/reading.py FLICKR8K_DIR [ROWS ...]

The hashing is that of 2,000 Flickr8k images, scaled to the table's number.
"""

import gc
import io
import json
import sys
import tarfile
import tempfile
import time
import zipfile
from functools import partial
from itertools import cycle
from pathlib import Path
from xml.sax.saxutils import escape

import pandas
from timing import print_header, print_row

from capcli.annotations import read_records
from capcli.annotations.source import Source
from capcli.media.identity import identify_images
from capcli.progress import SILENT

HASHED_IMAGE_COUNT = 2000


def measure_seconds(work, *arguments) -> float:
    start_time = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start_time


def write_ods(table: pandas.DataFrame, path: Path) -> None:
    """Write the XML directly, because pandas takes many minutes."""
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = (
        "".join(cell.format(escape(value)) for value in row)
        for row in [table.columns, *table.values]
    )
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    sheet = f'<table:table table:name="a">{body}</table:table>'
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<a {namespaces}>{sheet}</a>")


def write_tar(table: pandas.DataFrame, path: Path) -> None:
    with tarfile.open(path, "w") as archive:
        for start in range(0, len(table), 5):
            fields = json.dumps({"caption": table.caption.values[start : start + 5].tolist()})
            for end, text in (("jpg", str(start)), ("json", fields)):
                member = tarfile.TarInfo(f"{start}.{end}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))


def write_chats(table: pandas.DataFrame, path: Path) -> None:
    user_turn = {"from": "human", "value": "<image>\nDescribe it."}
    chats = [
        {"image": a, "conversations": [user_turn, {"from": "gpt", "value": b}]}
        for a, b in table.values
    ]
    path.write_text(json.dumps(chats))


def write_hub(table: pandas.DataFrame, path: Path) -> None:
    images = [{"bytes": name.encode(), "path": name} for name in table.image]
    table.assign(image=images).to_parquet(path, row_group_size=1000)


read_sheet = partial(pandas.read_excel, engine="calamine")
FORMS = {  # how each is written, and how pandas reads it
    "a.csv": (lambda table, path: table.to_csv(path, index=False), pandas.read_csv),
    "no-header.txt": (
        lambda table, path: path.write_text("".join(f"{a} {b}\n" for a, b in table.values)),
        partial(pandas.read_csv, sep="\t", quoting=3),
    ),
    "a.jsonl": (
        lambda table, path: table.to_json(path, orient="records", lines=True),
        partial(pandas.read_json, lines=True),
    ),
    "chats.json": (write_chats, pandas.read_json),
    "a.xlsx": (lambda table, path: table.to_excel(path, index=False), read_sheet),
    "a.ods": (write_ods, read_sheet),
    "hub.parquet": (write_hub, pandas.read_parquet),
    "a.tar": (write_tar, None),
}


def main(data: str, *sizes: str) -> None:
    gc.set_threshold(100_000)  # as the command does
    records = read_records("flickr8k", Source(path=Path(data)))
    texts = [text for record in records for text in record.captions]
    print_header("File", "Rows", "capcli", "pandas", "Hashing")
    with tempfile.TemporaryDirectory() as name:
        directory, paths = Path(name), [record.image for record in records[:HASHED_IMAGE_COUNT]]
        seconds_per_image = (
            measure_seconds(identify_images, directory / "store", paths, SILENT)
            / HASHED_IMAGE_COUNT
        )
        for size in map(int, sizes or (60_000, 600_000)):
            rows = zip((f"{i // 5}.jpg" for i in range(size)), cycle(texts))
            table = pandas.DataFrame(rows, columns=["image", "caption"])
            for image in table.image[::5]:
                (directory / image).touch()
            for form, (write, read) in FORMS.items():
                write(table, path := directory / form)
                capcli_result = measure_seconds(read_records, "custom", Source(path=path))
                baseline_result = f"{measure_seconds(read, path):.1f} s" if read else ""
                print_row(
                    form,
                    f"{size:,}",
                    f"{capcli_result:.1f} s",
                    baseline_result,
                    f"{seconds_per_image * size / 5:.0f} s",
                )


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
