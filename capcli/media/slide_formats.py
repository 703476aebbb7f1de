"""Detection of whole-slide formats, and of the files that make up each slide."""

from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, ImageSequence, TiffImagePlugin

from capcli.errors import ImageError
from capcli.limits import MAX_PIXELS
from capcli.media import dicom

SLIDE_SUFFIXES = (
    *(".svs", ".ndpi", ".scn", ".bif", ".svslide", ".mrxs", ".vms", ".vmu"),
    *(".avs", ".czi", ".qptiff"),
)
TIFF_SUFFIXES = (".tif", ".tiff")

_GENERIC_TIFF = "generic-tiff"  # OpenSlide's name for any tiled TIFF, even an ordinary image
_GEO_KEY_DIRECTORY_TAG = 34735  # a GeoTIFF has overviews, but is not a slide
_MAX_INSPECTED_PAGES = 4  # a label, a macro image and a thumbnail may precede the first level
_HAS_OPENSLIDE = find_spec("openslide") is not None


class _TiffPage(NamedTuple):
    width: int
    is_tiled: bool
    is_pyramid_base: bool  # too large to decode whole, or with reduced levels in SubIFDs


def is_slide(path: Path) -> bool:
    """Return whether `path` is in a scanner's format, or is a pyramidal or huge tiled TIFF."""
    if path.suffix.lower() in SLIDE_SUFFIXES:
        return True
    slide_format = _detect_format(path)
    if slide_format not in (None, _GENERIC_TIFF):
        return True
    if not slide_format and path.suffix.lower() not in TIFF_SUFFIXES:
        return False
    pages = _read_tiff_pages(path)
    return any(
        page.is_tiled and (page.is_pyramid_base or page.width > min(p.width for p in pages))
        for page in pages
    )


def may_start_with_label(path: Path) -> bool:
    """Return whether decoding the TIFF file as an ordinary image could give a slide's label."""
    if _detect_format(path) not in (None, _GENERIC_TIFF):
        return True
    pages = _read_tiff_pages(path)
    return any(page.is_tiled and page.width > pages[0].width for page in pages)


def list_slide_files(path: Path) -> list[Path]:
    """Return the files that hold the pixels of the slide at `path`, in name order."""
    match _detect_format(path):
        case "dicom":
            series_hash = dicom.read_summary(path).series_hash
            siblings = sorted(path.parent.iterdir())
            return [file for file in siblings if _get_series_hash(file) == series_hash]
        case "mirax":
            return [path, *sorted(filter(Path.is_file, path.with_suffix("").iterdir()))]
    return [path]


def _get_series_hash(path: Path) -> str | None:
    with suppress(ImageError):
        return dicom.read_summary(path).series_hash if dicom.is_dicom(path) else None
    return None


def _detect_format(path: Path) -> str | None:
    """Return the format that OpenSlide detects, if it is installed and detects one."""
    if not _HAS_OPENSLIDE or not path.is_file():
        return None
    from openslide import OpenSlide

    return OpenSlide.detect_format(path)


def _read_tiff_pages(path: Path) -> list[_TiffPage]:
    """Describe the first pages. The list is empty for a GeoTIFF or an unreadable file."""
    if not path.is_file():
        return []
    pages = []
    with suppress(Exception), TiffImagePlugin.TiffImageFile(path) as image:
        if _GEO_KEY_DIRECTORY_TAG in image.tag_v2:
            return []
        for page in islice(ImageSequence.Iterator(image), _MAX_INSPECTED_PAGES):
            is_base = page.width * page.height > MAX_PIXELS or ExifTags.Base.SubIFDs in image.tag_v2
            pages.append(_TiffPage(page.width, ExifTags.Base.TileWidth in image.tag_v2, is_base))
    return pages
