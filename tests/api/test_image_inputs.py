"""The forms in which `Captioner` and `Answerer` accept images."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from medical import write_dicom
from PIL import Image
from scenes import render_scenes

from capcli import Answerer, CapcliError, Captioner
from capcli.inference import predictor as predictor_module
from capcli.media.images import read_image_bytes
from capcli.media.in_memory import convert_raw_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.fixture(scope="module")
def captioner(trained):
    return Captioner.load(trained.result.model)


@pytest.fixture
def scenes(tmp_path):
    return render_scenes(tmp_path / "new", 4, seed=5)


def test_images_in_memory_match_the_file(captioner, scenes, tmp_path):
    path, expected = tmp_path / "new" / scenes[0].name, scenes[0].caption
    data, array = path.read_bytes(), np.asarray(Image.open(path))
    Image.open(path).save(unrewound_buffer := io.BytesIO(), "PNG")
    with path.open("rb") as file:
        images = [
            data,
            bytearray(data),
            memoryview(data),
            unrewound_buffer,
            file,
            array,
            array / 255,
        ]
        assert [captioner.caption(image) for image in images] == [expected] * len(images)
        assert captioner.caption(images) == [expected] * len(images)
    assert captioner.caption(np.stack([array, array])) == [expected] * 2
    assert [prediction.best.text for prediction in captioner.stream(data)] == [expected]


def test_stream_reports_errors_per_input(captioner, scenes, tmp_path):
    path = tmp_path / "new" / scenes[0].name
    with path.open() as text_file:
        inputs = [b"junk", path, PIXELS.transpose(2, 0, 1), text_file]
        errors = [str(prediction.error) for prediction in captioner.stream(inputs)]
    assert "not an image" in errors[0] and errors[1] == "None"
    assert "(3, 6, 8)" in errors[2] and '"rb"' in errors[3]
    with pytest.raises(CapcliError, match="not int"):
        captioner.caption(3)


def test_directory_gives_one_caption_per_image_unless_it_is_a_case(captioner, scenes, tmp_path):
    directory, expected = tmp_path / "new", [scene.caption for scene in scenes]
    paths = [directory / scene.name for scene in scenes]
    assert captioner.caption(str(directory)) == expected
    assert captioner.caption([paths[3], directory]) == [expected[3], *expected]
    assert [prediction.image for prediction in captioner.stream(directory)] == paths
    (case_text,) = captioner.caption([paths])
    assert captioner.caption(directory, case=True) == case_text
    assert captioner.caption(paths, case=True) == captioner.caption([[directory]]) == [case_text]


def test_case_over_the_view_limit_is_skipped(cli, trained, monkeypatch):
    monkeypatch.setattr(predictor_module, "MAX_VIEWS", 2)
    for name, view_count in (("c1", 1), ("c2", 3), ("c3", 2)):
        render_scenes(Path(name), view_count)
    command = "caption", "--case", "c1", "c2", "c3", "-m", trained.result.model, "-o", "o.csv"
    assert "c2: more than 2 views" in cli(*command, status=1).err
    assert [line[:2] for line in Path("o.csv").read_text().splitlines()[1:]] == ["c1", "c3"]


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (PIXELS[:, ::-1], PIXELS[:, ::-1]),
        (PIXELS.astype(np.int64) // 8, PIXELS // 8),
        (PIXELS.astype(np.float32), PIXELS),
        (PIXELS // 8 / 255, PIXELS // 8),
        (PIXELS.astype(np.uint16) * 257, PIXELS),
        (PIXELS[..., :1], PIXELS[..., 0]),
        (PIXELS[..., 0] > 99, (PIXELS[..., 0] > 99) * 255),
    ],
)
def test_array_dtypes_convert_to_the_same_pixels(array, expected):
    (image,) = convert_raw_image(array)
    np.testing.assert_array_equal(np.asarray(image), expected)


def test_dicom_bytes_give_the_pixels_of_the_file(tmp_path):
    write_dicom(path := tmp_path / "slice.dcm", PIXELS[..., 0])
    (view,) = convert_raw_image(path.read_bytes())
    assert view.data == read_image_bytes(path)


def test_answerer_accepts_images_in_memory(tiny_vlm, scenes, tmp_path):
    answerer, path = Answerer.load(f"hf:{tiny_vlm}"), tmp_path / "new" / scenes[0].name
    images = [Image.open(path), path.read_bytes(), np.asarray(Image.open(path))]
    answers = [answerer.ask(image, "what is it", max_length=3) for image in images]
    assert answers[0] == answers[1] == answers[2]


def test_long_question_is_rejected_before_torch_is_imported(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "capcli", "ask", "x.jpg", "w" * 2001]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert result.returncode == 2 and "2,001 characters, and the limit is 2,000" in result.stderr
    assert " torch\n" not in result.stderr and " pydantic\n" in result.stderr
