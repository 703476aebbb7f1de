"""COCO in its 2014 and 2017 layouts."""

from dataclasses import replace
from pathlib import Path

from capcli.annotations.formats.detection import read_rows
from capcli.annotations.path_resolver import ImageLocator
from capcli.annotations.rows import Row, build_records
from capcli.annotations.source import Source
from capcli.dataset.records import Record
from capcli.errors import CapcliError

_EXPECTED_LAYOUT = """\
    annotations/captions_train2017.json
    annotations/captions_val2017.json
    train2017/*.jpg
    val2017/*.jpg"""


def read_coco(source: Source) -> list[Record]:
    root = source.path
    if source.karpathy:
        rows = [
            _resolve_karpathy_image(row, root) for row in read_rows(Path(source.karpathy), source)
        ]
        return build_records(rows, ImageLocator(root, accepts_images_option=False), source)
    year = find_year(root)
    if year is None:
        raise CapcliError(
            f"No COCO captions in {root}. Expected this layout, or the same for 2014:\n"
            f"{_EXPECTED_LAYOUT}\n"
            "Pass the directory as `capcli preprocess coco ROOT`, or add --download (about 20 GB)."
        )
    rows = []
    # COCO's test captions are not public, so its val is the test split here.
    for subset, split in ((f"train{year}", "train"), (f"val{year}", "test")):
        directory = _find_image_directory(root, subset) or subset
        subset_rows = read_rows(root / "annotations" / f"captions_{subset}.json", source)
        rows += [replace(row, image=f"{directory}/{row.image}", split=split) for row in subset_rows]
    return build_records(rows, ImageLocator(root, accepts_images_option=False), source)


def find_year(root: Path) -> int | None:
    """Return the latest year with captions, preferring years that also have images."""
    years = [y for y in (2017, 2014) if (root / f"annotations/captions_train{y}.json").is_file()]
    return max(
        years, key=lambda year: bool(_find_image_directory(root, f"train{year}")), default=None
    )


def _find_image_directory(root: Path, subset: str) -> str | None:
    return next((name for name in (subset, f"images/{subset}") if (root / name).is_dir()), None)


def _resolve_karpathy_image(row: Row, root: Path) -> Row:
    """Resolve a 2014 file name from Karpathy's splits, falling back to the 2017 layout by id."""
    original_name = str(row.image)
    candidates = [original_name, f"images/{original_name}"]
    if isinstance(row.id, int):
        candidates += [
            f"{prefix}{subset}2017/{row.id:012}.jpg"
            for prefix in ("", "images/")
            for subset in ("train", "val")
        ]
    return replace(
        row, image=next((name for name in candidates if (root / name).is_file()), original_name)
    )
