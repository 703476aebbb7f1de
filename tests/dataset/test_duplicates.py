"""Duplicate images and groups do not leak from training into evaluation."""

import io
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scenes import ENCODER, write_table

from capcli.dataset.dataset_file import Dataset
from capcli.dataset.duplicates import DECODE_SIZE, compute_perceptual_hash, label_connected_records
from capcli.dataset.records import Record, View
from capcli.media.images import compute_content_key, decode_image
from capcli.media.views import find_sources


def generate_photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    return Image.fromarray(coarse).resize((320, 240), Image.Resampling.BICUBIC)


def encode_image(image, file_format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def label_duplicates(files):
    hashes = (compute_perceptual_hash(decode_image(data, "x", DECODE_SIZE)) for data in files)
    return label_connected_records(
        [
            Record(0, (View(Path(), compute_content_key(d), h),), None)
            for d, h in zip(files, hashes, strict=True)
        ]
    )


DUPLICATE_TRANSFORMS = {
    "PNG": lambda image: encode_image(image, "PNG"),
    "comment": lambda image: encode_image(image, quality=90, comment=b"new"),
    "low-quality JPEG": lambda image: encode_image(image, quality=40),
    "WebP": lambda image: encode_image(image, "WEBP"),
    "downscaled": lambda image: encode_image(image.reduce(2)),
    "upscaled": lambda image: encode_image(image.resize((999, 750))),
    "aspect ratio": lambda image: encode_image(image.resize((224, 224))),
}


@pytest.mark.parametrize("transform", DUPLICATE_TRANSFORMS)
def test_transformed_image_is_detected_as_duplicate(transform):
    originals = [encode_image(generate_photo(seed), quality=90) for seed in range(20)]
    duplicates = [DUPLICATE_TRANSFORMS[transform](generate_photo(seed)) for seed in range(20)]
    assert label_duplicates(originals + duplicates).tolist() == [*range(20)] * 2


def test_different_colors_and_shared_templates_are_not_duplicates():
    def render_form(color, text):
        image = Image.new("RGB", (320, 240), "white")
        ImageDraw.Draw(image).rectangle((20, 20, 300, 220), outline=color, width=12)
        ImageDraw.Draw(image).text((100, 100), text, "black")
        return encode_image(image, "PNG")

    assert len(set(label_duplicates([render_form("red", ""), render_form("green", "")]))) == 2
    files = [render_form("black", f"x = {index}") for index in range(100)]
    assert max(Counter(label_duplicates(files)).values()) < 25  # not a single component


@pytest.mark.parametrize(("name", "max_duplicates"), [("flickr8k", 1), ("ucm", 1), ("medpix", 25)])
def test_real_images_are_distinct_and_their_duplicates_are_detected(
    real_data, name, max_duplicates
):
    paths = list(find_sources(real_data / name))
    downscaled = [encode_image(Image.open(path).reduce(2)) for path in paths[::20]]
    labels = label_duplicates([path.read_bytes() for path in paths] + downscaled)
    original_labels = labels[: len(paths)]
    assert len(paths) - len(set(original_labels)) <= max_duplicates
    assert (labels[len(paths) :] == original_labels[::20]).mean() > 0.98
    if name == "medpix":  # it repeats images, and has thin slices, but only within a case
        assert all(
            path.name[:7] == paths[i].name[:7]
            for path, i in zip(paths, original_labels, strict=True)
        )


@pytest.fixture
def preprocess_table(cli, tmp_path):
    for seed in range(40):
        generate_photo(seed).save(tmp_path / f"{seed}.png")
        generate_photo(seed).resize((200, 150)).save(tmp_path / f"{seed}.jpg")

    def run_preprocess(name, header, rows):
        write_table(tmp_path / f"{name}.csv", [("caption", *header), *(("a b", *r) for r in rows)])
        options = "--encoder", ENCODER, "--image-size", 32, "--name", name
        result = cli("preprocess", "custom", f"{name}.csv", *options)
        return result.err, Dataset.load(tmp_path / f"capcli-work/datasets/{name}/dataset.jsonl")

    return run_preprocess


def train_model(cli):
    return cli("train", "--width", 8, "--epochs", 1, "--json").json()["model"]


def test_random_splits_keep_duplicates_and_groups_together(preprocess_table):
    rows = [
        (f"{i}.{extension}", f"{extension}{i // 2}")
        for i in range(40)
        for extension in ("png", "jpg")
    ]
    records = preprocess_table("both", ("image", "case_id"), rows)[1].records
    assert len({(int(r.image.stem) // 2, r.split) for r in records}) == 20
    assert {record.split for record in records} == {"train", "val", "test"}


def test_model_file_detects_training_duplicates_without_its_dataset(
    cli, preprocess_table, tmp_path
):
    _, first = preprocess_table("first", ("image",), [(f"{i}.png",) for i in range(20)])
    model = train_model(cli)
    (tmp_path / "capcli-work/datasets/first/dataset.jsonl").unlink()
    preprocess_table("second", ("image", "split"), [(f"{i}.jpg", "test") for i in range(30)])
    result = cli("evaluate", "second", "-m", model, "--json").json()
    training_count = first.header.images["train"]
    assert (result["seen_in_training"], result["images"]) == (training_count, 30 - training_count)


def test_new_images_of_a_training_group_are_excluded(cli, preprocess_table):
    header = "image", "patient", "split"
    preprocess_table(
        "first", header, [(f"{i}.png", f"P{i}", "train" if i else "val") for i in range(6)]
    )
    train_model(cli)
    preprocess_table("second", header, [(f"{i + 20}.png", f"P{i}", "test") for i in range(3, 10)])
    assert cli("evaluate", "second", "--json").json()["seen_in_training"] == 3


def test_explicit_splits_are_kept_and_their_duplicates_are_counted(cli, preprocess_table, tmp_path):
    rows = [(f"{i}.png", "train" if i else "val") for i in range(8)]
    rows += [(f"{i}.jpg", "test") for i in range(6, 12)]
    notes, dataset = preprocess_table("own", ("image", "split"), rows)
    assert dataset.header.images == {"train": 7, "val": 1, "test": 6}
    assert "2 test images are in training too" in notes
    train_model(cli)
    custom = cli("evaluate", "--json").json()
    assert (custom["images"], custom["seen_in_training"]) == (4, 2)
    cli("preprocess", "karpathy", "own.csv", "--encoder", ENCODER, "--image-size", 32)
    benchmark = cli("evaluate", "karpathy", "--json").json()
    assert (benchmark["images"], benchmark["kept_though_seen"]) == (6, 2)
