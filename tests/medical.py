"""Writers of whole slides and DICOM files with known contents."""

import shutil

import numpy as np
import pydicom
import tifffile
from pydicom.data import get_testdata_file

PINK, PURPLE = (230, 150, 190), (110, 60, 150)
PATIENT_NAME = "Hidden^Patient"


def write_slide(path, regions, size=(3584, 1792), magnification=40, microns_per_pixel=None):
    """Write a slide in Aperio's layout. `regions` maps boxes to tissue colors."""
    pixels = np.full((size[1], size[0], 3), 244, np.uint8)
    for (left, top, right, bottom), color in regions.items():
        pixels[top:bottom, left:right] = color
    aperio_description = f"Aperio Image Library\n{size[0]}x{size[1]} |AppMag = {magnification}"
    aperio_description += f"|MPP = {microns_per_pixel}" if microns_per_pixel else ""
    with tifffile.TiffWriter(path) as file:
        for step in (1, 4):
            description = aperio_description if path.suffix == ".svs" else None
            file.write(
                pixels[::step, ::step],
                tile=(256, 256),
                compression="zlib",
                photometric="rgb",
                description=description,
                metadata=None,
            )
    return path


def write_structured_report(path):
    shutil.copy(get_sample_path("test-SR.dcm"), path)
    return path


def get_sample_path(name):
    return get_testdata_file(name, download=False)


def write_dicom(path, pixels, **tags):
    """Write pydicom's sample CT slice with `pixels` and `tags` replaced."""
    header = pydicom.dcmread(get_sample_path("CT_small.dcm"))
    header.set_pixel_data(np.asarray(pixels, np.int16), "MONOCHROME2", 16)
    header.update({"PatientName": PATIENT_NAME, "PatientID": "", "RescaleIntercept": 0} | tags)
    header.save_as(path)
    return path
