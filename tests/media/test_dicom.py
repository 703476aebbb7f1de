"""DICOM display against DCMTK, and the order and grouping of DICOM files."""

import io
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pydicom
import pytest
from medical import PATIENT_NAME, get_sample_path, write_dicom, write_structured_report
from PIL import Image
from pydicom import Dataset, uid
from recording_reporter import RecordingReporter

from capcli.errors import ImageError
from capcli.media import identity
from capcli.media.dicom import is_dicom
from capcli.media.images import read_image_bytes
from capcli.media.views import exclude_non_views, find_sources, list_view_paths
from capcli.progress import SILENT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

RAMP = np.arange(256).reshape(16, 16)
WINDOW = {"WindowCenter": 100, "WindowWidth": 120}
CURVE = np.sqrt(np.linspace(0, 1, 256))


def read_pixels(path):
    return np.asarray(Image.open(io.BytesIO(read_image_bytes(Path(path))))).astype(int)


def render_with_dcmtk(path):
    """Return the first frame under the first VOI LUT or window, or None if DCMTK fails."""
    if not shutil.which("dcmj2pnm"):
        pytest.skip("needs DCMTK on PATH")
    header = pydicom.dcmread(path, force=True)
    voi_options = ["+Wi", "1"] if header.get("WindowWidth") else ["+Wm"]
    if header.get("VOILUTSequence"):
        voi_options = ["+Wl", "1"]
    for program in ("dcmj2pnm", "dcml2pnm"):
        command = [program, "--quiet", "--no-overlays", *voi_options, path]
        if output := subprocess.run(command, capture_output=True).stdout:
            return np.asarray(Image.open(io.BytesIO(output))).astype(int)
    return None


def assert_matches_dcmtk(path):
    expected = render_with_dcmtk(path)
    assert expected.std() > 20
    np.testing.assert_allclose(read_pixels(path), expected, atol=2)


def make_lut(entries, first_value=0, bit_count=16, dtype="<u2"):
    item = Dataset()
    item.add_new("LUTDescriptor", "SS", [len(entries), first_value, bit_count])
    item.add_new("LUTData", "OW", np.asarray(entries).astype(dtype).tobytes())
    return [item]


def write_unsigned(path, pixel_bytes, bit_count, syntax=uid.ExplicitVRLittleEndian, **elements):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    dataset.set_pixel_data(RAMP.astype(np.uint8), "MONOCHROME2", 8)
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit = bit_count, bit_count, bit_count - 1
    dataset.add_new("PixelData", "OW" if bit_count > 8 else "OB", pixel_bytes)
    dataset.update(elements)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)
    return path


GRAYSCALE_CASES = {
    "VOI LUT from 0": {"VOILUTSequence": make_lut(CURVE * 65535)},
    "12-bit VOI LUT": {"VOILUTSequence": make_lut(CURVE[:100] * 4095, 50, 12)},
    "descending VOI LUT": {"VOILUTSequence": make_lut(CURVE[::-1] * 65535)},
    "packed 8-bit VOI LUT": {"VOILUTSequence": make_lut(CURVE * 255, 0, 8, "u1")},
    "long 8-bit VOI LUT": {
        "VOILUTSequence": make_lut(np.arange(1024) // 4, 0, 8),
        "RescaleSlope": 4,
    },
    "signed VOI LUT": {"VOILUTSequence": make_lut(CURVE * 65535, -100), "RescaleIntercept": -100},
    "12-bit modality LUT": {
        "ModalityLUTSequence": make_lut(CURVE * 4095, 0, 12),
        "WindowCenter": 2000,
        "WindowWidth": 3000,
    },
    "negative slope": {"RescaleSlope": -1, "RescaleIntercept": 255, **WINDOW},
    "empty slope": {"RescaleSlope": None, "RescaleIntercept": None, **WINDOW},
    "empty function": {"VOILUTFunction": "", **WINDOW},
    "sigmoid": {"VOILUTFunction": "SIGMOID", **WINDOW},
    "presentation LUT": {"PresentationLUTSequence": make_lut(CURVE * 4095, 0, 12), **WINDOW},
    **{
        f"{interpretation} {shape}": {
            "PhotometricInterpretation": interpretation,
            "PresentationLUTShape": shape,
            **WINDOW,
        }
        for interpretation in ("MONOCHROME1", "MONOCHROME2")
        for shape in ("IDENTITY", "INVERSE", "")
    },
}


@pytest.mark.parametrize("case", GRAYSCALE_CASES)
def test_grayscale_pipeline_matches_dcmtk(tmp_path, case):
    assert_matches_dcmtk(write_dicom(tmp_path / "a.dcm", RAMP, **GRAYSCALE_CASES[case]))


def test_voi_lut_of_unsigned_pixels_matches_dcmtk(tmp_path):
    (lut,) = make_lut(CURVE * 65535)
    lut["LUTDescriptor"].VR = "US"
    pixel_bytes = RAMP.astype("u1").tobytes()
    assert_matches_dcmtk(write_unsigned(tmp_path / "a.dcm", pixel_bytes, 8, VOILUTSequence=[lut]))


def test_1_bit_image_matches_dcmtk(tmp_path):
    pixel_bytes = np.packbits(RAMP % 3 == 0, bitorder="little").tobytes()
    assert_matches_dcmtk(write_unsigned(tmp_path / "a.dcm", pixel_bytes, 1))


@pytest.mark.parametrize(
    ("dtype", "bit_count"), [("<u2", 16), (">u2", 16), ("<u2", 8), (">u2", 8), ("u1", 8)]
)
def test_palette_matches_dcmtk(tmp_path, dtype, bit_count):
    elements = {"PhotometricInterpretation": "PALETTE COLOR"}
    for channel, entries in {"Red": CURVE, "Green": CURVE[::-1], "Blue": CURVE**4}.items():
        data = (entries * (2**bit_count - 1)).astype(dtype).tobytes()
        elements[f"{channel}PaletteColorLookupTableDescriptor"] = [256, 0, bit_count]
        elements[f"{channel}PaletteColorLookupTableData"] = data
    syntax = uid.ExplicitVRBigEndian if dtype == ">u2" else uid.ExplicitVRLittleEndian
    pixel_bytes = RAMP.astype("u1").tobytes()
    assert_matches_dcmtk(write_unsigned(tmp_path / "a.dcm", pixel_bytes, 8, syntax, **elements))


@pytest.mark.parametrize("command", ["dcmcjpeg +e1", "dcmcjpeg +el", "dcmcjpls", "dcmcrle"])
def test_lossless_compression_matches_dcmtk(tmp_path, command):
    source = write_dicom(tmp_path / "a.dcm", RAMP, **WINDOW)
    expected = render_with_dcmtk(source)
    subprocess.run([*command.split(), source, tmp_path / "b.dcm"], check=True)
    np.testing.assert_allclose(read_pixels(tmp_path / "b.dcm"), expected, atol=1)


def test_pydicom_samples_match_dcmtk():
    compared_count = 0
    for path in sorted(Path(get_sample_path("CT_small.dcm")).parent.glob("*.dcm")):
        # DCMTK swaps these 32-bit values as 16-bit words, which scrambles them.
        reference_path = path.with_name(path.name.replace("rtdose_expb", "rtdose"))
        if (expected := render_with_dcmtk(reference_path)) is None:
            continue
        actual = read_pixels(path)
        if np.abs(actual - expected).mean() > 1.5:  # only the contrast of an image with no window
            assert "WindowWidth" not in pydicom.dcmread(path, force=True), path.name
            assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.99, path.name
        compared_count += 1
    assert compared_count > 40


@pytest.mark.parametrize("name", ["a.dcm", "a.img", "IM0001"])
@pytest.mark.parametrize("is_implicit_vr", [True, False])
def test_file_without_preamble_is_read(tmp_path, name, is_implicit_vr):
    source = write_dicom(tmp_path / "source.dcm", RAMP, **WINDOW)
    dataset = Dataset(pydicom.dcmread(source))
    dataset.save_as(tmp_path / name, implicit_vr=is_implicit_vr, little_endian=True)
    assert b"DICM" not in (tmp_path / name).read_bytes()
    assert tmp_path / name in find_sources(tmp_path)
    np.testing.assert_array_equal(read_pixels(tmp_path / name), read_pixels(source))


def test_img_file_is_dicom_only_by_its_content(tmp_path):
    (tmp_path / "volume.img").write_bytes(b"\x08\x00" + bytes(range(256)))
    assert not is_dicom(tmp_path / "volume.img")
    assert is_dicom(write_dicom(tmp_path / "scan.img", RAMP))


@pytest.mark.parametrize("window", [{}, {"WindowCenter": 0.5, "WindowWidth": 1}])
def test_float_pixels_are_read(tmp_path, window):
    dataset = pydicom.dcmread(write_unsigned(tmp_path / "a.dcm", b"00", 32, **window))
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    dataset.FloatPixelData = (RAMP / 255).astype("<f4").tobytes()
    dataset.save_as(tmp_path / "a.dcm")
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.dcm"), RAMP)


def test_study_directory_is_ordered_by_study_series_and_slice(tmp_path):
    slices = [(study, series, index) for study in (1, 2) for series in (1, 2) for index in (2, 10)]
    expected = [tmp_path / f"IM{(5 * index) % 8}" for index in range(8)]
    for path, (study, series, index) in zip(expected, slices, strict=True):
        study_elements = {"StudyInstanceUID": f"1.{study}", "StudyDate": f"2020010{study}"}
        write_dicom(path, RAMP, SeriesNumber=series, InstanceNumber=index, **study_elements)
    write_structured_report(tmp_path / "report.dcm")
    Image.new("L", (4, 4)).save(tmp_path / "0-preview.jpg")
    notes = RecordingReporter()
    assert list_view_paths([tmp_path], notes) == [*expected, tmp_path / "0-preview.jpg"]
    assert len(notes) == 1 and "report.dcm" in notes[0]


def test_studies_with_equal_dates_and_numbers_do_not_interleave(tmp_path):
    for index in range(6):
        elements = {"StudyInstanceUID": f"1.{index % 2}", "InstanceNumber": index // 2}
        write_dicom(tmp_path / f"{index}.dcm", RAMP, **elements)
    assert "".join(path.stem for path in list_view_paths([tmp_path])) in ("024135", "135024")


def test_damaged_image_is_not_excluded_like_a_report(tmp_path):
    truncated = write_dicom(tmp_path / "truncated.dcm", RAMP)
    truncated.write_bytes(truncated.read_bytes()[:700])
    (empty := tmp_path / "empty.dcm").touch()
    report = write_structured_report(tmp_path / "report.dcm")
    assert exclude_non_views([truncated, empty, report], SILENT) == [truncated, empty]
    for path in (truncated, empty, report):
        with pytest.raises(ImageError, match=path.name):
            read_pixels(path)


def test_patient_hash_follows_patient_id_and_stores_no_text(tmp_path, monkeypatch):
    def get_hashes():
        identities = identity.identify_images(tmp_path / "store", paths, SILENT)
        return [identities[path].patient_hash for path in paths]

    monkeypatch.setattr(identity, "_MIN_FILE_AGE_SECONDS", -1)
    files = [
        write_dicom(tmp_path / "a.dcm", RAMP, PatientID="MRN-1"),
        write_dicom(tmp_path / "frames", np.stack([RAMP, RAMP.T]), PatientID="MRN-1"),
        write_dicom(tmp_path / "b.dcm", RAMP, PatientID="MRN-2"),
        write_dicom(tmp_path / "c.dcm", RAMP, PatientID=" "),
    ]
    paths = list_view_paths(files)
    first, *frames, other, blank = get_hashes()
    assert frames == [first, first] and first and other not in (first, "") and blank == ""
    write_dicom(files[2], RAMP, PatientID="MRN-1")  # the same pixels, and so the same key
    assert get_hashes() == [first] * 4 + [""]
    (cache_text,) = {
        path.read_text() for path in tmp_path.glob("store/keys/*") if "b.dcm" in path.read_text()
    }
    assert "MRN" not in cache_text and PATIENT_NAME not in cache_text
