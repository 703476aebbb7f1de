"""Decoding of DICOM files and tiling of whole slides."""

from pathlib import Path

import numpy as np
import pytest
from medical import PATIENT_NAME, PINK, PURPLE, get_sample_path, write_dicom, write_slide
from PIL import Image

from capcli.errors import ImageError
from capcli.media.images import decode_image, read_image_bytes
from capcli.media.slide_formats import is_slide
from capcli.media.slides import open_slide
from capcli.media.views import list_view_paths


def read_pixels(path):
    return np.asarray(decode_image(read_image_bytes(Path(path)), path, 224))


@pytest.mark.parametrize("interpretation", ["MONOCHROME2", "MONOCHROME1"])
def test_rescale_and_first_window_are_applied(tmp_path, interpretation):
    tags = {
        "RescaleSlope": 2,
        "RescaleIntercept": -1000,
        "WindowCenter": [40, 900],
        "WindowWidth": [400, 9],
    }
    path = write_dicom(
        tmp_path / "a.dcm", [[0, 470, 520, 2000]], PhotometricInterpretation=interpretation, **tags
    )
    # DICOM section C.11.2.1.2, at -1000, -60, 40 and 3000 Hounsfield units.
    expected = np.array([0, 64, 128, 255])
    assert read_pixels(path)[0, :, 0].tolist() == list(
        expected if interpretation[-1] == "2" else 255 - expected
    )


@pytest.mark.parametrize(
    "name",
    [
        "CT_small.dcm",
        "MR_small_RLE.dcm",
        "MR_small_jp2klossless.dcm",
        "SC_rgb_jpeg_dcmtk.dcm",
        "examples_palette.dcm",
        "image_dfl.dcm",
    ],
)
def test_pydicom_samples_decode_with_contrast(name):
    assert read_pixels(get_sample_path(name)).std() > 15


def test_compressed_slice_equals_uncompressed_slice():
    np.testing.assert_array_equal(
        read_pixels(get_sample_path("MR_small_RLE.dcm")),
        read_pixels(get_sample_path("MR_small.dcm")),
    )


def test_frames_are_views_and_slices_are_sorted_by_instance_number(tmp_path):
    frames = np.arange(3)[:, None, None] * np.full((2, 2), 100)
    stack = write_dicom(tmp_path / "stack.dcm", frames, WindowCenter=128, WindowWidth=256)
    assert [read_pixels(path)[0, 0, 0] for path in list_view_paths([stack])] == [0, 100, 200]
    (directory := tmp_path / "series").mkdir()
    for name, instance_number in (("IM1", 3), ("IM2", 1), ("1.2.840.7", 2)):
        write_dicom(directory / name, frames[0], InstanceNumber=instance_number)
    assert [path.name for path in list_view_paths([directory])] == ["IM2", "1.2.840.7", "IM1"]


def test_damaged_file_error_omits_header_text(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", np.ones((64, 64)))
    path.write_bytes(path.read_bytes()[:-4000])
    with pytest.raises(ImageError, match=r"a\.dcm: damaged") as error_info:
        read_pixels(path)
    assert PATIENT_NAME not in str(error_info.value)


def test_only_tissue_is_tiled_at_the_requested_magnification(tmp_path):
    regions = {(448, 0, 1344, 448): PINK, (2688, 896, 3136, 1344): PURPLE}
    with open_slide(write_slide(tmp_path / "a.svs", regions)) as slide:
        assert (span := slide.compute_tile_span(224, 20)) == 448
        assert slide.find_tissue_tiles(span).tolist() == [[448, 0], [896, 0], [2688, 896]]
        tile = slide.render_region((2688, 896, 3136, 1344), 224)
        assert tile.size == (224, 224) and tile.getpixel((100, 100)) == PURPLE
    with (
        open_slide(write_slide(tmp_path / "blank.svs", {})) as slide,
        pytest.raises(ImageError, match="no stained tissue"),
    ):
        slide.find_tissue_tiles(448)


def test_pyramidal_tiff_is_a_slide_and_plain_tiff_is_not(tmp_path):
    Image.new("RGB", (600, 600)).save(tmp_path / "plain.tif")
    assert is_slide(write_slide(tmp_path / "a.tif", {})) and not is_slide(tmp_path / "plain.tif")
