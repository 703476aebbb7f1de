"""DICOM files. Only pixels, numbers and hashes leave this module, never header text."""

import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from capcli.errors import ImageError, check_extra
from capcli.limits import MAX_PIXELS
from capcli.media.dicom_display import to_display_pixels
from capcli.media.file_checks import check_is_file

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")

# Directories hold many files of these types, so they are not opened to look for a signature.
_TEXT_SUFFIXES = (".txt", ".caption", ".json", ".jsonl", ".csv", ".tsv", ".xml")
# A file with no preamble starts with a tag of group 0002 or 0008, in either byte order.
_FIRST_TAG_PREFIXES = (b"\x02\x00", b"\x08\x00", b"\x00\x08\x00")
_WHOLE_SLIDE_SOP_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
# The header of a one-component JPEG scan, up to its spectral selection.
_JPEG_SCAN_HEADER = re.compile(rb"(\xff\xda\x00\x08\x01..)...", re.DOTALL)
_MAX_EAGER_ELEMENT_BYTES = 2**20  # pydicom reads longer elements on first access


class DicomSummary(NamedTuple):
    """The header values that grouping and ordering need."""

    frame_count: int  # 0 for a non-image object, such as a structured report
    sort_key: tuple[float, ...]  # by study, series and slice
    patient_hash: str  # empty if PatientID is blank
    series_hash: str
    is_slide: bool


def is_dicom(path: Path) -> bool:
    """Detect DICOM by suffix or else by content, since scanners use any suffix or none."""
    suffix = path.suffix.lower()
    if suffix in DICOM_SUFFIXES:
        return True
    if suffix in _TEXT_SUFFIXES or path.name.upper() == "DICOMDIR":
        return False
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                prefix = file.read(132)
            return prefix[128:] == b"DICM" or (
                prefix.startswith(_FIRST_TAG_PREFIXES) and _has_sop_class(path)
            )
    return False


def read_summary(path: Path) -> DicomSummary:
    """Summarize the header of `path`, or raise `ImageError`."""
    check_is_file(path)
    status = path.stat()
    return _read_cached_summary(path, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


def render_frame(path: Path, frame_index: int) -> bytes:
    """Return one frame, as a viewer displays it, as an 8-bit PGM or PPM file."""
    with _open_header(path) as dataset:
        if dataset.get("SOPClassUID") == _WHOLE_SLIDE_SOP_CLASS:
            raise ImageError(path, "a whole slide, but this model reads ordinary images")
        if _is_non_image(dataset) or ("SOPClassUID" in dataset and "Rows" not in dataset):
            raise ImageError(path, "a DICOM object with no pixel data")
        if dataset.Rows * dataset.Columns > MAX_PIXELS:
            raise ImageError(path, f"a DICOM frame of more than {MAX_PIXELS:,} pixels")
        pixels = to_display_pixels(_decode_frame(path, dataset, frame_index), dataset, frame_index)
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PPM")
    return buffer.getvalue()


@lru_cache(maxsize=2**16)
def _read_cached_summary(path: Path, file_version: object) -> DicomSummary:
    with _open_header(path) as dataset:
        study_hash, series_hash = (
            _hash_element(dataset, f"{level}InstanceUID") for level in ("Study", "Series")
        )
        # A hash separates studies or series whose dates or numbers are equal or absent.
        sort_key = (
            _get_number(dataset, "StudyDate"),
            _get_number(dataset, "StudyTime"),
            int(study_hash or "0", 16),
            _get_number(dataset, "SeriesNumber"),
            int(series_hash or "0", 16),
            _get_number(dataset, "InstanceNumber"),
        )
        return DicomSummary(
            0 if _is_non_image(dataset) else _get_frame_count(dataset),
            sort_key,
            _hash_element(dataset, "PatientID"),
            series_hash,
            dataset.get("SOPClassUID") == _WHOLE_SLIDE_SOP_CLASS,
        )


def _decode_frame(path: Path, header: Any, frame_index: int) -> Any:
    from pydicom import dcmread, uid
    from pydicom.pixels import pixel_array

    syntax = header.file_meta.TransferSyntaxUID
    if syntax not in uid.AllTransferSyntaxes:
        raise ImageError(path, "a DICOM file in a transfer syntax that pydicom cannot decode")
    if syntax.is_compressed:
        check_extra("medical", "pylibjpeg", path)
    # Pillow decodes baseline JPEG several times faster than pylibjpeg does.
    plugin = "pillow" if syntax == uid.JPEGBaseline8Bit else ""
    frame_count = _get_frame_count(header)
    if frame_count > 1 and header.preamble and not syntax.is_deflated:
        return pixel_array(path, index=frame_index, decoding_plugin=plugin)  # reads one frame only
    dataset = dcmread(path, force=True)
    dataset.file_meta, dataset.NumberOfFrames = header.file_meta, frame_count
    if syntax == uid.JPEGExtended12Bit:
        # Some encoders write an invalid spectral selection. It is constant in sequential JPEG.
        dataset.PixelData = _JPEG_SCAN_HEADER.sub(b"\\1\x00\x3f\x00", dataset.PixelData)
    return pixel_array(dataset, index=frame_index, decoding_plugin=plugin)


def _is_non_image(dataset: Any) -> bool:
    """Return whether this is a report, plan or waveform. A damaged image is still an image."""
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    if not sop_class or "Image Storage" in sop_class.name:
        return False
    return "Rows" not in dataset or "SpectroscopyData" in dataset


def _get_frame_count(dataset: Any) -> int:
    return max(1, int(_get_number(dataset, "NumberOfFrames")))


def _has_sop_class(path: Path) -> bool:
    with suppress(ImageError), _open_header(path) as dataset:
        return "SOPClassUID" in dataset
    return False


def _get_number(dataset: Any, keyword: str) -> float:
    """Return 0 for an absent or malformed element."""
    with suppress(TypeError, ValueError):
        return float(dataset.get(keyword))
    return 0


def _hash_element(dataset: Any, keyword: str) -> str:
    text = str(dataset.get(keyword) or "").strip(" \0")
    return text and hashlib.sha256(f"{keyword}:{text}".encode(errors="replace")).hexdigest()[:32]


@contextmanager
def _open_header(path: Path) -> Iterator[Any]:
    """Yield the header. pydicom's errors can quote the header, so only their type is kept."""
    check_is_file(path)
    check_extra("medical", "pydicom", path)
    from pydicom import dcmread, uid

    try:
        dataset = dcmread(path, _MAX_EAGER_ELEMENT_BYTES, stop_before_pixels=True, force=True)
        if not dataset.file_meta.get("TransferSyntaxUID"):
            is_implicit_vr, is_little_endian = dataset.original_encoding
            explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
            syntax = uid.ImplicitVRLittleEndian if is_implicit_vr else explicit
            dataset.file_meta.TransferSyntaxUID = syntax
        yield dataset
    except ImageError, MemoryError:
        raise
    except Exception as error:
        raise ImageError(path, f"damaged or unsupported DICOM ({type(error).__name__})") from error
