"""Slide detection, scale and keys, on small files in each scanner's layout."""

import io
import struct

import numpy as np
import pytest
import tifffile
from medical import PINK, PURPLE, write_slide
from PIL import Image
from pydicom import Dataset, uid

from capcli.dataset.records import View
from capcli.errors import ImageError
from capcli.media import slide_formats
from capcli.media.identity import identify_images
from capcli.media.images import compute_content_key, read_image_bytes
from capcli.media.slides import open_slide
from capcli.media.view_keys import compute_slide_key, verify_slide
from capcli.media.views import detect_input_type, find_sources, list_view_paths
from capcli.progress import SILENT

TISSUE = np.full((256, 256, 3), PINK, np.uint8)
LABEL = np.full((64, 64, 3), PURPLE, np.uint8)
TILED = {"tile": (128, 128), "photometric": "rgb", "compression": "zlib"}


def write_ventana(directory):
    xml = b'<Metadata><iScan Magnification="40" ScanRes="0.25"/></Metadata>'
    xml_tag = [(700, "B", len(xml), xml)]
    with tifffile.TiffWriter(directory / "a.tif") as file:
        file.write(LABEL, description="Label Image", metadata=None, extratags=xml_tag)
        for level, pixels in enumerate([TISSUE, TISSUE[::2, ::2]]):
            description = f"level={level} mag={40 >> level} quality=90"
            file.write(pixels, description=description, metadata=None, **TILED)
    return directory / "a.tif"


def write_mirax(directory, pixels=TISSUE):
    """The .mrxs file is a preview in JPEG. The tiles are in the directory of the same name."""
    Image.fromarray(LABEL).save(directory / "a.mrxs", "JPEG")
    Image.fromarray(pixels).save(tile := io.BytesIO(), "PNG")
    (directory / "a").mkdir(exist_ok=True)
    (directory / "a/Data0000.dat").write_bytes(tile.getvalue())
    # After the version and slide ID: root pointers, the level's record, and a page of one tile.
    index = struct.pack("<11i", 16, 0, 20, 0, 28, 1, 0, 0, 0, tile.tell(), 0)
    (directory / "a/Index.dat").write_bytes(b"01.02abc" + index)
    settings = """
        [GENERAL] SLIDE_VERSION=1.9 SLIDE_ID=abc IMAGENUMBER_X=1 IMAGENUMBER_Y=1
        OBJECTIVE_MAGNIFICATION=20 [DATAFILE] FILE_COUNT=1 FILE_0=Data0000.dat
        [LEVEL] OVERLAP_X=0 OVERLAP_Y=0 MICROMETER_PER_PIXEL_X=0.25 MICROMETER_PER_PIXEL_Y=0.25
        IMAGE_FORMAT=PNG IMAGE_FILL_COLOR_BGR=0 DIGITIZER_WIDTH=256 DIGITIZER_HEIGHT=256
        IMAGE_CONCAT_FACTOR=0 [HIERARCHICAL] HIER_COUNT=1 NONHIER_COUNT=0 INDEXFILE=Index.dat
        HIER_0_COUNT=1 HIER_0_VAL_0_SECTION=LEVEL
    """
    lines = [*settings.split(), "HIER_0_NAME=Slide zoom level"]
    (directory / "a/Slidedat.ini").write_text("\n".join(lines))
    return directory / "a.mrxs"


def write_dicom_slide(directory, pixels=TISSUE):
    """Write one file per image of a series, and return the label's."""
    for index, (image_type, image) in enumerate({"LABEL": LABEL, "VOLUME": pixels}.items()):
        dataset, group, measures = Dataset(), Dataset(), Dataset()
        dataset.SOPClassUID = uid.VLWholeSlideMicroscopyImageStorage
        dataset.SeriesInstanceUID, dataset.PatientID = "1.2.3", "MRN-1"
        dataset.ImageType = ["ORIGINAL", "PRIMARY", image_type, "NONE"]
        dataset.set_pixel_data(image, "RGB", 8)
        dataset.NumberOfFrames, dataset.DimensionOrganizationType = 1, "TILED_FULL"
        dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns = image.shape[:2]
        measures.PixelSpacing = [0.00025, 0.00025]
        group.PixelMeasuresSequence, dataset.SharedFunctionalGroupsSequence = [measures], [group]
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    return directory / "0.dcm"


def get_key(path):
    with open_slide(path) as slide:
        return compute_slide_key(slide)


@pytest.mark.parametrize("write", [write_ventana, write_mirax, write_dicom_slide])
def test_tissue_is_read_and_label_image_is_not(tmp_path, write):
    path = write(tmp_path)
    assert path in find_sources(tmp_path) and list_view_paths([tmp_path]) == [path]
    assert detect_input_type(path) == "slides"
    with open_slide(path) as slide:
        assert slide.render_region(slide.box, 8).getcolors() == [(64, PINK)]
        assert slide.compute_tile_span(224, 20) == 448
    with pytest.raises(ImageError, match="this model reads"):
        read_image_bytes(path)


def test_label_is_not_read_without_openslide(tmp_path, monkeypatch):
    monkeypatch.setattr(slide_formats, "_HAS_OPENSLIDE", False)
    path = write_ventana(tmp_path)
    assert detect_input_type(path) == "slides"
    with pytest.raises(ImageError, match="a whole slide"):
        read_image_bytes(path)


def test_tiled_tiff_of_one_level_is_an_image(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", TISSUE, **TILED)
    assert detect_input_type(tmp_path / "a.tif") == "images"


def test_mirax_data_directory_resolves_to_its_slide(tmp_path):
    assert [write_mirax(tmp_path)] == list_view_paths([tmp_path / "a"])


@pytest.mark.parametrize("write", [write_mirax, write_dicom_slide])
def test_key_covers_every_file_of_a_slide(tmp_path, write):
    key = get_key(write(tmp_path))
    assert key != get_key(write(tmp_path, TISSUE // 2))


def test_files_of_a_dicom_slide_share_a_key_and_a_patient_hash(tmp_path):
    paths = [write_dicom_slide(tmp_path), tmp_path / "1.dcm"]
    label, level = identify_images(tmp_path / "store", paths, SILENT).values()
    assert label == level and level.patient_hash


@pytest.mark.parametrize(
    ("power", "microns", "expected_span", "keeps_file_key"),
    [(20, 0.25, 448, False), (40, 0.5, 224, False), (40, 0.2525, 448, True), (20, None, 224, True)],
)
def test_microns_per_pixel_set_the_scale(tmp_path, power, microns, expected_span, keeps_file_key):
    path = write_slide(tmp_path / "a.svs", {}, (512, 512), power, microns)
    file_key = compute_content_key(path.read_bytes())
    with open_slide(path) as slide:
        assert slide.compute_tile_span(224, 20) == expected_span
        assert (compute_slide_key(slide) == file_key) == keeps_file_key
        verify_slide(View(path, file_key), slide)
        with pytest.raises(ImageError, match="has changed"):
            verify_slide(View(path, compute_content_key(b"")), slide)


@pytest.mark.parametrize(
    "metadata", [{"PhysicalSizeX": 0.25}, {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}]
)
def test_ome_physical_size_sets_the_scale(tmp_path, metadata):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        file.write(TISSUE, subifds=1, metadata=metadata, **TILED)
        file.write(TISSUE[::2, ::2], subfiletype=1, **TILED)
    with open_slide(path) as slide:
        assert slide.compute_tile_span(224, 20) == 448


@pytest.mark.parametrize("size", [(16, 16), (4096, 4), (4, 600)])
def test_slide_smaller_than_a_tile_yields_tiles(tmp_path, size):
    with open_slide(write_slide(tmp_path / "a.svs", {(0, 0, *size): PINK}, size)) as slide:
        assert slide.find_tissue_tiles(448)[0].tolist() == [0, 0]
        assert slide.render_region((0, 0, 448, 448), 448).getpixel((1, 1)) == PINK
